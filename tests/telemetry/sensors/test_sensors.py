"""Each machine's total, by hand; and what is said when there is none."""

import os
import shutil
import threading
import time
from types import SimpleNamespace

import pynvml
import pytest

from doubles.nvml import install_nvml
from support import energy as machines
from support import wait_until
from taktd.telemetry import sampling
from taktd.telemetry.accounting.accounts import EnergyAccounts
from taktd.telemetry.monitor import Monitor
from taktd.telemetry.sensors import traces
from taktd.telemetry.sensors.conditions import read_conditions
from taktd.telemetry.sensors.domain import SensorError
from taktd.telemetry.sensors.kernel import find_rails, find_zones
from taktd.telemetry.sensors.nvml import Nvml
from taktd.telemetry.sensors.traces import Traces


def sample(into, channels, now_s):
    for channel in channels:
        try:
            into.add(channel.domain, now_s, channel.read())
        except SensorError as error:
            into.add(channel.domain, now_s, error)


def power_of(channels, between=lambda: None):
    """From two readings a second apart."""
    sample(found := Traces(), channels, 0)
    between()
    sample(found, channels, 1)
    power = EnergyAccounts(found).power(1)
    return power | {"watts": {domain["name"]: domain["watts"] for domain in power["domains"]}}


def reported(sysfs):
    with Monitor(sysfs) as monitor:
        monitor.watch_everything()
        return monitor.report()


@pytest.mark.parametrize(
    ("machine", "watts", "boundary", "domains"),
    [
        (machines.orin_nano, 10, "module", 3),
        (machines.agx_orin, 12 + 4 + 5.5, "module", 4),
        (machines.thor, 58.25, "board", 4),
        (machines.thor_module, 30 + 12 + 8, "module", 3),
        (machines.gb10, 61, "board", 6),
    ],
)
def test_the_total_counts_each_watt_once(tmp_path, machine, watts, boundary, domains):
    power = power_of(find_rails(machine(tmp_path)))
    assert (power["total_w"], power["boundary"], power["origin"]) == (pytest.approx(watts), boundary, "integrated")
    assert len(power["domains"]) == domains


def test_x86_adds_packages_memory_and_the_gpu_across_a_wrap(tmp_path, monkeypatch):
    gpu = install_nvml(monkeypatch, TotalEnergyConsumption=5_000_000)

    def a_second_passes():
        machines.x86(tmp_path, {"package-0": 40, "core": 30, "dram": 4, "package-1": 35, "psys": 120})
        gpu["TotalEnergyConsumption"] += 200_000

    power = power_of(find_zones(machines.x86(tmp_path)) + Nvml().find_gpus(), a_second_passes)
    assert (power["total_w"], power["boundary"], power["origin"]) == (
        pytest.approx(40 + 4 + 35 + 200),
        "cpu+gpu",
        "counter",
    )
    assert power["watts"]["package-0/core"] == pytest.approx(30)


def test_a_counter_wraps_at_its_own_range_and_a_reset_or_a_standstill_is_no_figure(tmp_path):
    chip = machines.gb10(tmp_path) / "class/hwmon/hwmon2"
    machines.write(chip, energy1_input=(2**32 - 5000) * 1000)
    # The GPU's counter falls too, but no GPU draws the megawatts that a wrap would mean.
    power = power_of(
        find_rails(tmp_path / "sys"), lambda: machines.write(chip, energy1_input=40 * 10**6, energy2_input=5)
    )
    assert (power["watts"]["pkg"], power["watts"]["gpu"]) == (pytest.approx(45), None)
    assert power_of(find_zones(machines.x86(tmp_path)))["total_w"] is None


def test_rails_that_are_unknown_or_incomplete_give_no_total(tmp_path):
    machines.ina3221(tmp_path / "new/sys", "1-0040", {"VDD_A": (5000, 100), "VIN_SYS_5V0": (5000, 100)})
    report = reported(tmp_path / "new/sys")
    assert (report["total_w"], len(report["domains"])) == (None, 2)
    assert "no set whose sum" in report["reason"]
    machines.write(machines.agx_orin(tmp_path) / "bus/i2c/devices/1-0040/hwmon/hwmon3", curr2_input="garbage")
    report = reported(tmp_path / "sys")
    assert (report["total_w"], "'garbage'" in report["reason"]) == (None, True)


@pytest.mark.parametrize(
    ("files", "total_w", "phrase"),
    [
        ({"curr1_input": -2000}, None, "VDD_IN: it reads -10"),
        ({"curr1_input": 0}, None, "reads 0"),
        ({"curr2_input": -8}, 10, ""),
    ],
)
def test_an_impossible_reading_is_no_figure(tmp_path, files, total_w, phrase):
    machines.write(machines.orin_nano(tmp_path) / "class/hwmon/hwmon1", **files)
    report = reported(tmp_path / "sys")
    assert (report["total_w"], phrase in (report["reason"] or "")) == (pytest.approx(total_w), True)
    assert all((domain["watts"] or 0) >= 0 for domain in report["domains"])


def test_a_counter_is_read_the_moment_that_work_begins(tmp_path):
    found, wanted, sysfs = Traces(), set(), machines.x86(tmp_path)
    sampler = sampling.PowerSampler(lambda: find_zones(sysfs), 0.1, found, lambda: wanted)
    sampler()
    wanted.add("package-0")
    woken_s = time.monotonic()
    sampler()
    assert found.span_s(wanted)[1] >= woken_s


def test_no_permission_differs_from_absent(tmp_path, monkeypatch):
    def guarded(path, *arguments, real=os.open, **options):
        if str(path).endswith("energy_uj"):  # Root may read anything, so a mode would not do.
            raise PermissionError(13, "Permission denied")
        return real(path, *arguments, **options)

    sysfs = machines.x86(tmp_path)
    monkeypatch.setattr(os, "open", guarded)
    install_nvml(monkeypatch, Init=pynvml.NVMLError_NoPermission)
    report = reported(sysfs)
    assert (report["total_w"], {domain["cause"] for domain in report["domains"]}) == (None, {"no_permission"})
    assert {item["sensor"]: item["cause"] for item in report["missing"]} == {"rails": "absent", "nvml": "no_permission"}
    assert "may not read" in report["reason"]


def test_f25_a_jetson_whose_nvml_has_no_power_gives_20_joules_from_its_input_rail(tmp_path, monkeypatch):
    install_nvml(monkeypatch, Name="Orin")
    channels, found = find_rails(machines.orin_nano(tmp_path)) + Nvml().find_gpus(), Traces()
    for tick in range(51):
        sample(found, channels, tick / 25)
    metered = found.metered(2)
    assert (metered.source, found.joules(metered.parts[0].name, 0, 2)) == ("ina3221 VDD_IN", pytest.approx(20))
    assert {row["name"]: row["cause"] for row in found.describe(2, 1)}["gpu0"] == "unsupported"


def test_f25_no_sensor_is_null_with_a_reason(tmp_path, monkeypatch):
    install_nvml(monkeypatch, Init=pynvml.NVMLError_LibraryNotFound)
    report = reported(tmp_path)
    assert (report["total_w"], report["measured"], report["domains"], report["ledgers"]) == (None, None, [], [])
    assert "no power sensor" in report["reason"]
    assert {item["cause"] for item in report["missing"]} == {"absent"}


@pytest.mark.parametrize(
    ("answers", "origin", "averaging_s", "reading"),
    [
        ({"TotalEnergyConsumption": 7000, "InstantPower": 6000, "PowerUsage": 5000}, "counter", 0.1, 7),
        ({"TotalEnergyConsumption": 0, "InstantPower": 6000, "PowerUsage": 5000}, "integrated", 0.1, 6),
        ({"InstantPower": pynvml.NVMLError_InvalidArgument, "PowerUsage": 5000}, "integrated", 1, 5),
    ],
)
def test_nvml_falls_from_the_counter_to_instant_to_averaged_power(monkeypatch, answers, origin, averaging_s, reading):
    install_nvml(monkeypatch, **answers)
    (channel,) = Nvml().find_gpus()
    assert (channel.domain.origin, channel.domain.averaging_s, channel.read()) == (origin, averaging_s, reading)


def test_a_gb10_without_spbm_has_a_gpu_reading_and_no_total(tmp_path, monkeypatch):
    install_nvml(monkeypatch, InstantPower=31_500)
    report = reported(tmp_path)
    assert (report["total_w"], report["measured"]["watts"], report["measured"]["boundary"]) == (
        None,
        pytest.approx(31.5),
        "gpu",
    )
    assert "taktd energy calibrate" in report["reason"]


def test_nvmls_conditions_come_call_by_call_and_idle_is_no_throttling(monkeypatch):
    old = pynvml.NVMLError_FunctionNotFound
    answers = install_nvml(monkeypatch, TemperatureV=old, Temperature=71, ClockInfo=1500, CurrentClocksEventReasons=old)
    answers["CurrentClocksThrottleReasons"] = pynvml.nvmlClocksEventReasonGpuIdle
    found = Nvml().read_conditions()
    assert (found.temperatures_c, found.clocks_mhz, found.throttling) == ({"gpu0": 71}, {"gpu0": 1500}, [])
    assert (found.gpu_memory_bytes, found.other_gpu_processes) == (None, None)
    answers |= {
        "CurrentClocksEventReasons": pynvml.nvmlClocksEventReasonSwPowerCap
        | pynvml.nvmlClocksEventReasonHwThermalSlowdown,
        "MemoryInfo": pynvml.c_nvmlMemory_t(total=9, used=4),
        "ComputeRunningProcesses": [SimpleNamespace(pid=os.getpid()), SimpleNamespace(pid=1)],
    }
    found = Nvml().read_conditions()
    assert (found.throttling, found.other_gpu_processes) == (["power cap", "hardware thermal"], [1])
    assert found.gpu_memory_bytes == {"gpu0 used": 4, "gpu0 total": 9}


def test_a_jetsons_conditions(tmp_path):
    sysfs = machines.orin_nano(tmp_path)
    machines.write(sysfs / "class/thermal/cooling_device0", type="pwm-fan", cur_state=3)
    machines.write(sysfs / "class/thermal/cooling_device1", type="cpufreq-cpu0", cur_state=2)
    found = read_conditions(sysfs)
    assert (found.power_mode, found.temperatures_c) == ("MAXN", {"cpu": 48.5, "gpu": 51})
    assert (found.clocks_mhz["gpu"], found.throttling) == (1300.5, ["thermal (cpufreq-cpu0)"])


def test_f26_sensors_that_come_late_hang_and_vanish_hold_up_nothing_else(tmp_path, monkeypatch):
    for module, name, seconds in [
        (sampling, "_SEARCH_PERIOD_S", 0.05),
        (sampling, "IDLE_PERIOD_S", 0.05),
        (sampling, "STALE_S", 0.5),
        (traces, "STALE_S", 0.5),
    ]:
        monkeypatch.setattr(module, name, seconds)
    released, gpu = threading.Event(), install_nvml(monkeypatch, PowerUsage=9000)
    with Monitor(tmp_path / "sys") as monitor:
        wait_until(lambda: monitor.report()["measured"])
        gpu["PowerUsage"] = lambda: released.wait(60) and 9000
        wait_until(
            lambda: (
                {"nvml": "hung"}.items()
                <= {item["sensor"]: item["cause"] for item in monitor.report()["missing"]}.items()
            )
        )
        with monitor.busy(("policy",)):
            sysfs = machines.orin_nano(tmp_path)
            wait_until(lambda: monitor.report()["total_w"] == pytest.approx(10))
        shutil.rmtree(sysfs / "bus")
        wait_until(lambda: monitor.report()["measured"] is None)
        assert "the sensor 'nvml' hangs" in monitor.report()["warnings"][0]
        released.set()
        wait_until(lambda: monitor.report()["measured"])


def test_sampling_is_slow_until_there_is_work(tmp_path):
    found, wanted = Traces(), set()
    sampler = sampling.PowerSampler(lambda: find_rails(sysfs), 0.04, found, lambda: wanted)
    sysfs = machines.orin_nano(tmp_path)
    assert sampler() == 1
    wanted.add("VDD_IN")
    pauses_s = [sampler() for _ in range(50)]
    assert max(pauses_s) <= 0.06 and len(set(pauses_s)) == 50
    assert found.span_s(["VDD_SOC"])[1] < found.span_s(["VDD_IN"])[1] <= time.monotonic()
