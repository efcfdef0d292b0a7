"""With several GPUs, reports count them as CUDA does, and stored files as NVML does."""

import json
import sys
import time

import pynvml
import pytest

from doubles.nvml import install_nvml, show_to_cuda
from support import DATA
from taktd.telemetry.accounting.accounts import EnergyAccounts
from taktd.telemetry.bridge import files
from taktd.telemetry.bridge.files import CalibrationRun, EnergyProfile
from taktd.telemetry.bridge.workload import SignalRecorder
from taktd.telemetry.monitor import Monitor
from taktd.telemetry.sensors.domain import CPU_LOAD, SensorError
from taktd.telemetry.sensors.nvml import Nvml
from taktd.telemetry.sensors.traces import Traces

UNKNOWN_TO_NVML = 9


@pytest.fixture(autouse=True)
def three_gpus(monkeypatch):
    """In NVML's order they draw 20, 100 and 300 W. The first is hot, and has another user."""
    cool = {"TemperatureV": 50, "CurrentClocksEventReasons": 0, "ComputeRunningProcesses": []}
    install_nvml(
        monkeypatch,
        cool | {"InstantPower": 100_000},
        cool | {"InstantPower": 300_000},
        InstantPower=20_000,
        TemperatureV=95,
        CurrentClocksEventReasons=pynvml.nvmlClocksEventReasonSwThermalSlowdown,
        ComputeRunningProcesses=[pynvml.c_nvmlProcessInfo_t(pid=1)],
    )


def watts_by_name():
    return {channel.domain.name: channel.read() for channel in Nvml().find_gpus()}


def three_seconds_with_one_busy_core():
    traces, channels = Traces(), Nvml().find_gpus()
    for second in range(4):
        traces.add(CPU_LOAD, second, second)
        for channel in channels:
            traces.add(channel.domain, second, channel.read())
    return traces


@pytest.mark.parametrize(
    ("shown", "watts"),
    [
        ([0, 1, 2], {"gpu0": 20, "gpu1": 100, "gpu2": 300}),
        ([2, 1, 0], {"gpu0": 300, "gpu1": 100, "gpu2": 20}),
        ([1, 2], {"gpu0": 100, "gpu1": 300, "gpu2": 20}),
        ([2], {"gpu0": 300, "gpu1": 20, "gpu2": 100}),
        ([], {"gpu0": 20, "gpu1": 100, "gpu2": 300}),
        ([UNKNOWN_TO_NVML, 2], {"gpu1": 300, "gpu2": 20, "gpu3": 100}),
        pytest.param([1, 1], {"gpu0": 100, "gpu2": 20, "gpu3": 300}, id="two MIG instances"),
    ],
)
def test_gpu0_is_cudas_first_and_each_gpu_counts_once(monkeypatch, shown, watts):
    show_to_cuda(monkeypatch, shown)
    assert watts_by_name() == watts


def test_without_cuda_bindings_nvmls_order_holds(monkeypatch):
    show_to_cuda(monkeypatch, [2])
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    assert watts_by_name() == {"gpu0": 20, "gpu1": 100, "gpu2": 300}


def test_a_hidden_gpu_counts_in_the_power_but_is_no_cause_of_slowness(tmp_path, monkeypatch):
    show_to_cuda(monkeypatch, [2])
    with Monitor(tmp_path) as monitor:
        monitor.watch_everything(patience_s=30)
        assert monitor.traces.metered(time.monotonic()).source == "nvml gpu0 + nvml gpu1 + nvml gpu2"
        found = monitor.conditions
    assert (found.temperatures_c, found.throttling, found.other_gpu_processes) == ({"gpu0": 50}, [], [])
    show_to_cuda(monkeypatch, [2, 0])
    found = Nvml().read_conditions()
    assert (found.temperatures_c, found.throttling) == ({"gpu0": 50, "gpu1": 95}, ["thermal"])


@pytest.mark.parametrize(("shown", "name"), [([0, 1, 2], "gpu0"), ([2, 1, 0], "gpu2"), ([1], "gpu1")])
def test_a_stored_profile_stays_with_the_gpu_that_it_was_fitted_to(monkeypatch, shown, name):
    show_to_cuda(monkeypatch, shown)
    accounts = EnergyAccounts(traces := three_seconds_with_one_busy_core())
    accounts.profile = files.load(EnergyProfile, DATA / "energy_v1/profile.json")
    power = accounts.power(3)
    assert (power["total_w"], accounts.missing_signals(3)) == (pytest.approx(5 + 1.1 * 20 + 2 * 1), [])
    assert power["source"] == f"{name} + cpu_load, fitted to VIN"
    accounts.advance(3, [])
    ledger = accounts.ledgers(3)[0]
    assert ledger["measured_j"] / ledger["seconds"] == pytest.approx(29)

    traces.add(CPU_LOAD, 9, 9)
    for channel in Nvml().find_gpus():
        traces.add(channel.domain, 9, SensorError("failed", "") if channel.read() == 20 else channel.read())
    assert accounts.missing_signals(9) == [name]


def test_a_run_is_stored_in_nvmls_order_and_in_format_version_1(monkeypatch):
    show_to_cuda(monkeypatch, [2, 0])
    recorder = SignalRecorder(three_seconds_with_one_busy_core(), 1)
    recorder.record_until(2)
    released = json.loads((DATA / "energy_v1/run.json").read_text())
    run = CalibrationRun(**released | {"step_ends_s": [0.5, 1], "domains": recorder.domains, "watts": recorder.watts})
    stored = json.loads(run.model_dump_json())
    assert stored["watts"] == {"gpu0": [20] * 4, "gpu1": [100] * 4, "gpu2": [300] * 4, "cpu_load": [1] * 4}
    assert all(domain.keys() == released["domains"][0].keys() for domain in stored["domains"])
