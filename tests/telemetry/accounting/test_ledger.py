"""Attribution, on simulated devices whose true power is known."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from doubles.powered_device import FLAWED, GPU_IDLE_W, PoweredDevice, Sensor, periodic, robot_at_work
from taktd.telemetry.accounting import ledger as ledgers
from taktd.telemetry.accounting.ledger import Ledger, Span, _sampled_busy_s

SENSORS = {"counter": Sensor("counter"), "averaged": Sensor("power", averaging_s=1), "rail": Sensor("rail")}


def ledger_of(device):
    (ledger,) = device.accounts().ledgers(device.seconds)
    parts_j = ledger["idle_j"] + ledger["unsplit_j"] + sum(account["active_j"] for account in ledger["accounts"])
    assert parts_j == pytest.approx(ledger["measured_j"] + ledger["correction_j"], rel=1e-9)
    return ledger


def assert_true_joules(device, ledger, gain=1):
    assert {account["model"] for account in ledger["accounts"]} == {span.key[0] for span in device.spans}
    for account in ledger["accounts"]:
        assert account["active_j"] == pytest.approx(gain * device.true_joules(account["model"], "gpu"), rel=0.05)


@pytest.mark.parametrize("sensor", [*SENSORS.values(), FLAWED], ids=[*SENSORS, "part-time"])
def test_two_models_of_different_draw_get_their_own_joules(sensor):
    device = robot_at_work(sensor)
    ledger = ledger_of(device)
    assert_true_joules(device, ledger, sensor.gain)
    assert ledger["idle_w"] == pytest.approx(sensor.gain * GPU_IDLE_W, rel=0.01)
    assert sum(account["chunks"] for account in ledger["accounts"]) == len(device.spans)


@pytest.mark.parametrize("sensor", SENSORS.values(), ids=SENSORS)
@pytest.mark.parametrize("phase_s", [0.01, 0.085])
def test_requests_shorter_than_the_sensors_period_and_in_phase_with_it(sensor, phase_s):
    device = PoweredDevice(sensor, 400, periodic("policy", 0.1, 0.02, 5 + phase_s, 395))
    ledger = ledger_of(device)
    assert_true_joules(device, ledger)
    assert (ledger["correction_j"], ledger["notes"]) == (0, [])


@pytest.mark.parametrize("phase_s", [0.01, 0.078])
def test_in_step_with_a_part_time_sensor_the_reading_is_corrected_or_else_distrusted(phase_s):
    """The sensor sees these requests never, or always."""
    sensor, in_step = Sensor("power", duty=0.25, averaging_s=1), periodic("policy", 0.1, 0.02, 20 + phase_s, 195)
    blind = ledger_of(PoweredDevice(sensor, 200, in_step))
    assert "may be far off" in blind["notes"][0]
    device = PoweredDevice(sensor, 200, [("policy", 5, 8), *in_step])
    corrected = ledger_of(device)
    assert_true_joules(device, corrected)
    assert "estimated from their draw" in corrected["notes"][0]


def test_until_there_has_been_idle_time_the_energy_waits_to_be_split():
    flat_out = ledger_of(PoweredDevice(Sensor("counter"), 60, [("policy", 0, 60)]))
    assert (flat_out["idle_w"], flat_out["accounts"], flat_out["unsplit_j"] > 3000) == (None, [], True)
    later = PoweredDevice(Sensor("counter"), 66, [("policy", 0, 60)])
    assert_true_joules(later, ledger_of(later))


def test_chunks_actions_and_episodes_by_arithmetic():
    """10 W idle, and 6 J more for each request."""
    ledger, spans = Ledger(), []
    for second in range(20):
        if 5 <= second < 15:
            spans.append(Span(("arm", "left", str(second // 9)), second + 0.3, second + 0.5, chunks=1, actions=30))
        ledger.book(second, second + 1, 16 if 5 <= second < 15 else 10, spans)
    report = ledger.report(detailed=True)
    accounts = {(account["robot"], account["episode"]): account for account in report["accounts"]}
    joules = {owner: pytest.approx(account["active_j"]) for owner, account in accounts.items()}
    assert joules == {(None, None): 60, ("left", None): 60, ("left", "0"): 24, ("left", "1"): 36}
    assert (accounts["left", None]["j_per_chunk"], accounts["left", None]["j_per_action"]) == pytest.approx((6, 0.2))
    assert (report["idle_j"], sum(row["joules"] for row in report["history"])) == pytest.approx((200, 260))


def test_memory_is_bounded_and_nothing_is_lost_by_it():
    ledger = Ledger()
    ledger.book(0, 5, 50, [])
    for second in range(5, 3000):
        ledger.book(second, second + 1, 12, [Span(("arm", "left", str(second)), second + 0.4, second + 0.5, chunks=1)])
    report = ledger.report(detailed=True)
    assert len(report["accounts"]) == 2 + ledgers.MAX_ACCOUNTS and len(report["history"]) <= ledgers.MAX_HISTORY_ROWS
    assert [account["active_j"] for account in report["accounts"] if not account["episode"]] == pytest.approx(
        [5990] * 2
    )
    assert sum(row["joules"] for row in report["history"]) == pytest.approx(report["measured_j"])


@settings(max_examples=60)
@given(st.lists(st.tuples(st.floats(0.01, 500), st.sampled_from(["", "a", "b", "ab"]), st.floats(0, 3)), max_size=60))
def test_whatever_is_measured_the_parts_add_up_and_never_shrink(windows):
    ledger, spans, before = Ledger(1, 0.1), [], (0, 0)
    for second, (joules, models, busy_s) in enumerate(windows):
        spans += [Span((model,), second + 0.1, second + 0.1 + busy_s, chunks=1) for model in models]
        ledger.book(second, second + 1, joules, spans)
        report = ledger.report()
        attributed_j = sum(account["active_j"] for account in report["accounts"])
        assert attributed_j + report["idle_j"] + report["unsplit_j"] == pytest.approx(
            report["measured_j"] + report["correction_j"]
        )
        assert report["idle_j"] >= before[0] - 1e-9 and attributed_j >= before[1] - 1e-9
        before = report["idle_j"], attributed_j


def test_a_reading_counts_for_every_device_that_was_busy_when_it_was_taken():
    spans = [Span(("gpu model",), 0, 1), *(Span(("cpu model",), tenth / 10, tenth / 10 + 0.01) for tenth in range(10))]
    holds = [(step / 100 + 0.005, 0.01) for step in range(100)]
    assert _sampled_busy_s(spans, holds) == pytest.approx({"gpu model": 1, "cpu model": 0.1})
