"""A Jetson's over-current alarms, in the files that NVIDIA's tegra23x-oc-event driver makes."""

import pytest

from support import energy as machines
from support import wait_until
from taktd.robots import Client
from taktd.runtime.launch import launch_daemon
from taktd.telemetry.metrics import HealthCollector
from taktd.telemetry.sensors import conditions
from taktd.telemetry.sensors.conditions import OverCurrent


@pytest.fixture
def chip(tmp_path):
    """It has counted many alarms since boot."""
    files = {"oc1_event_cnt": 0, "oc2_event_cnt": 4, "oc3_event_cnt": 27_390}
    files |= {f"oc{number}_throt_en": 1 for number in (1, 2, 3)}
    return machines.write(machines.orin_nano(tmp_path) / "class/hwmon/hwmon3", **files, name="soctherm_oc")


def test_only_a_rise_is_throttling_and_it_shows_for_30_s(tmp_path, chip):
    alarms = OverCurrent(tmp_path / "sys")
    for now_s, files, shown in [
        (0, {}, []),
        (2, {"oc3_event_cnt": 27_391}, ["oc3"]),
        (20, {"oc1_event_cnt": 1}, ["oc1", "oc3"]),
        (33, {}, ["oc1"]),
        (51, {"oc3_event_cnt": 0}, []),
        (53, {"oc2_event_cnt": 5, "oc2_throt_en": 0}, []),
        (55, {"oc3_event_cnt": "garbage"}, []),
        (57, {"oc3_event_cnt": 1}, ["oc3"]),
    ]:
        machines.write(chip, **files)
        assert alarms.read_conditions(now_s).throttling == [f"over-current ({alarm})" for alarm in shown], now_s


def test_the_first_reading_already_sees_a_rise(tmp_path, chip, monkeypatch):
    monkeypatch.setattr(conditions.time, "sleep", lambda _: machines.write(chip, oc2_event_cnt=5))
    assert OverCurrent(tmp_path / "sys").read_conditions(0).throttling == ["over-current (oc2)"]


def test_without_the_chip_it_is_unknown_and_a_late_chip_is_no_rise(tmp_path, chip):
    alarms = OverCurrent(tmp_path / "sys")
    machines.write(chip, name="another")
    assert alarms.read_conditions(0).throttling is None
    machines.write(chip, name="soctherm_oc")
    assert alarms.read_conditions(2).throttling == []


def test_an_alarm_reaches_a_daemons_health_and_metrics(fp32_bundle, tmp_path, chip):
    def throttled():
        families = {family.name: family for family in HealthCollector(client.health).collect()}
        return families["taktd_throttled"].samples[0].value

    with (
        launch_daemon([str(fp32_bundle), f"--sysfs-root={tmp_path / 'sys'}"]) as daemon,
        Client(daemon.endpoint, 30) as client,
    ):
        wait_until(lambda: client.health()["energy"]["conditions"]["throttling"] == [])
        assert (client.health()["status"], throttled()) == ("ok", 0)
        machines.write(chip, oc3_event_cnt=27_400)
        wait_until(lambda: client.health()["status"] == "degraded")
        (cause,) = client.health()["causes"]
        assert ("throttled (over-current (oc3))" in cause, throttled()) == (True, 1)
