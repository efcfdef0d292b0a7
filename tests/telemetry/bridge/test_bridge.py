"""The calibration bridge, on a simulated device with a flawed sensor and a meter whose clock is off."""

import json
from dataclasses import replace

import numpy as np
import pytest

from doubles.powered_device import FLAWED, Sensor, calibrated_run, robot_at_work
from support import DATA, wait_until
from support import energy as machines
from taktd.telemetry.accounting.accounts import EnergyAccounts
from taktd.telemetry.bridge import files
from taktd.telemetry.bridge.files import CalibrationRun, EnergyProfile, default_path, load_profiles, this_device
from taktd.telemetry.bridge.fit import fit_to_meter, fit_to_sensor
from taktd.telemetry.errors import CalibrationError
from taktd.telemetry.meter.log import read_meter_log
from taktd.telemetry.monitor import Monitor
from taktd.telemetry.sensors.domain import PowerDomain
from taktd.telemetry.sensors.traces import Traces
from taktd.telemetry.series import Series


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    device, run = calibrated_run(FLAWED)
    return device, run, read_meter_log(device.meter_log(tmp_path_factory.mktemp("meter") / "log.csv"))


@pytest.fixture(scope="module")
def profile(recorded):
    return fit_to_meter(*recorded[1:])


def test_on_another_workload_the_total_is_within_3_and_each_model_within_5_per_cent(profile):
    assert profile.clock_offset_s == pytest.approx(7, abs=0.25)
    device = robot_at_work(FLAWED, 1200, seed=1000)
    accounts = device.accounts(profile)
    bridged, on_board = accounts.ledgers(device.seconds)
    assert (bridged["boundary"], bridged["origin"], on_board["boundary"]) == ("wall", "calibrated estimate", "gpu")
    assert bridged["measured_j"] / bridged["seconds"] == pytest.approx(device.wall_w.mean(), rel=0.03)
    assert on_board["measured_j"] / on_board["seconds"] < 0.5 * device.wall_w.mean()
    for account in bridged["accounts"]:
        assert account["active_j"] == pytest.approx(device.true_joules(account["model"], "wall"), rel=0.05)
    now = accounts.power(device.seconds)["bridged"]
    assert now["interval_w"][0] < device.wall_w[-5000:].mean() < now["interval_w"][1]
    assert now["gpu_w"] + now["cpu_w"] + now["rest_w"] == pytest.approx(now["watts"])
    assert (now["gpu_w"], now["outside"]) == (pytest.approx(1.05 * 8), [])


def test_a_sensors_lag_is_told_from_the_clocks_offset(tmp_path):
    device, run = calibrated_run(Sensor("power", undeclared_lag_s=0.8), seconds=200)
    found = fit_to_meter(run, read_meter_log(device.meter_log(tmp_path / "log.csv", clock_ahead_s=-42.3)))
    assert (found.clock_offset_s, found.lag_s) == pytest.approx((-42.3, 0.8), abs=0.2)


def test_a_log_with_relative_time_or_a_wrong_zone_gives_the_same_fit(recorded, profile):
    _, run, log = recorded
    relative = fit_to_meter(run, replace(log, epoch_s=None))
    assert (relative.clock_offset_s, relative.watts([40, 3])) == (
        None,
        pytest.approx(profile.watts([40, 3]), rel=0.005),
    )
    shifted = replace(log, epoch_s=log.epoch_s + 7200)
    with pytest.raises(CalibrationError, match=r"does not overlap the run.*10:00:07 UTC.*08:00:20 UTC.*--ignore-clock"):
        fit_to_meter(run, shifted)
    assert fit_to_meter(run, shifted, trust_clock=False).clock_offset_s == pytest.approx(7207, abs=0.25)


def changed(log, change):
    return replace(log, series=Series(log.series.times_s, change(log.series.joules.copy())))


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda joules: 0 * joules + 20, "does not follow the workload"),
        (lambda joules: joules[::-1], "does not follow the workload"),
        (
            lambda joules: joules + np.repeat(np.random.default_rng(0).uniform(-9, 9, 99), 50)[: len(joules)],
            "held-out error is",
        ),
        (lambda joules: np.where(np.arange(len(joules)) // 300 == 1, joules, np.nan), "cover only"),
    ],
)
def test_a_poor_fit_is_refused_with_its_cause(recorded, change, phrase):
    with pytest.raises(CalibrationError, match=phrase):
        fit_to_meter(recorded[1], changed(recorded[2], change))


def test_a_short_log_and_another_runs_log_are_refused(recorded, tmp_path):
    _, run, log = recorded
    with pytest.raises(CalibrationError, match="lasts 50 s and the run 601 s"):
        fit_to_meter(run, replace(log, series=Series(log.series.times_s[:101], log.series.joules[:100])))
    with pytest.raises(CalibrationError, match="the fit is poor"):
        fit_to_meter(calibrated_run(FLAWED, seconds=100, seed=1)[1], replace(log, epoch_s=None))


def test_a_fuller_sensor_can_stand_in_for_the_meter(recorded):
    device, run, _ = recorded
    wall_w = device.wall_w[20_000:].reshape(-1, 250).mean(axis=1)[: len(run.watts["gpu0"])].tolist()
    chip = [PowerDomain("dc_input", "spbm", "board", "integrated"), PowerDomain("pkg", "spbm", "package", "counter")]
    run = run.model_copy(
        update={"domains": run.domains + chip, "watts": run.watts | {"dc_input": wall_w, "pkg": wall_w}}
    )
    found = fit_to_sensor(run, "dc_input")
    assert (found.names, found.boundary, found.held_out_error < 0.03) == (["gpu0", "cpu_load"], "board", True)
    with pytest.raises(CalibrationError, match=r"no sensor of the whole device\. Those are: dc_input, pkg"):
        fit_to_sensor(run, "gpu0")


def test_a_profile_yields_to_the_sensor_that_it_was_fitted_to():
    accounts = EnergyAccounts(traces := Traces())
    accounts.profile = files.load(EnergyProfile, DATA / "energy_v1/profile.json")
    gpu, load, rail = files.load(CalibrationRun, DATA / "energy_v1/run.json").domains
    for second in range(6):
        traces.add(gpu, second, 20)
        traces.add(load, second, second)
        if second < 2:
            traces.add(rail, second, 50)
            assert (accounts.power(second)["total_w"], accounts.power(second)["origin"]) == (50, "integrated")
    assert (accounts.power(5)["total_w"], accounts.power(5)["origin"]) == (
        pytest.approx(29, rel=0.01),
        "calibrated estimate",
    )


def test_use_outside_the_calibrated_range_is_flagged(profile):
    assert profile.estimate([140, 4])["outside"] == ["gpu0"]
    slope = profile.watts([40, 8.01]) - profile.watts([40, 8])
    assert profile.watts([40, 30]) - profile.watts([40, 29]) == pytest.approx(100 * slope, rel=0.02)


def test_files_of_format_version_1_still_open():
    stored = files.load(EnergyProfile, DATA / "energy_v1/profile.json")
    refitted = fit_to_sensor(files.load(CalibrationRun, DATA / "energy_v1/run.json"), "VIN")
    for found in (stored, refitted):
        assert found.watts([20, 1]) == pytest.approx(5 + 1.1 * 20 + 2 * 1, rel=0.01)


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ('{"format_version": 2}', "Upgrade taktd"),
        ("[1", "no calibration profile"),
        ('{"format_version": 1}', "device: Field required"),
    ],
)
def test_a_file_that_is_no_profile_is_named(tmp_path, content, phrase):
    (tmp_path / "profile.json").write_text(content)
    with pytest.raises(CalibrationError, match=phrase):
        files.load(EnergyProfile, tmp_path / "profile.json")


def test_a_run_that_would_not_fit_into_memory_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"watts": {"VIN": [' + "1," * 5_000_000 + "1]}}")
    with pytest.raises(CalibrationError, match="over 4,000,000 values"):
        files.load(CalibrationRun, tmp_path / "run.json")


def test_a_save_removes_what_a_killed_one_has_left(tmp_path):
    (tmp_path / ".profile.json.partial").write_text('{"format_ver')
    (profile := files.load(EnergyProfile, DATA / "energy_v1/profile.json")).save(tmp_path / "profile.json")
    assert [files.load(EnergyProfile, path) for path in tmp_path.iterdir()] == [profile]


def test_a_profile_serves_only_its_own_device_and_power_mode(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    sysfs, path = machines.orin_nano(tmp_path), default_path("MAXN")
    document = json.loads((DATA / "energy_v1/profile.json").read_text()) | {"power_mode": "MAXN"}
    document["signals"] = [document["signals"][0] | {"name": "VDD_IN", "boundary": "module", "lowest": 2, "highest": 8}]
    EnergyProfile(**document).save(path)
    with pytest.raises(CalibrationError, match=r"was made on simulated.*calibrate` here"):
        load_profiles([path], sysfs)
    assert "was made on simulated" in load_profiles([], sysfs)[1][0]

    path.write_text(EnergyProfile(**document | {"device": this_device(sysfs)}).model_dump_json(), encoding="utf-16")
    with Monitor(sysfs, load_profiles([], sysfs)[0]) as monitor:
        monitor.watch_everything()
        report = monitor.report()
        assert (report["total_w"], report["origin"]) == (pytest.approx(5 + 1.1 * 10, rel=0.01), "calibrated estimate")
        assert report["warnings"] == ["VDD_IN is outside the calibrated range, so the total is a guess"]
        machines.write(tmp_path / "var/lib/nvpmodel", status="pmode:0002")
        wait_until(lambda: monitor.report()["origin"] == "integrated")
        assert "for the power mode MAXN, not MODE_30W" in monitor.report()["warnings"][0]
