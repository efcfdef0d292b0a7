"""NVIDIA's management library. What a GPU answers differs from call to call, so each is tried by itself."""

import contextlib
import importlib
import os
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Any

import pynvml

from taktd.telemetry.sensors.conditions import Conditions
from taktd.telemetry.sensors.domain import Cause, Channel, PowerDomain, SensorError

_UPDATE_PERIOD_S, _AVERAGING_S = 0.1, 1.0
# These watch a quarter of each period (arXiv 2312.02741); their siblings are assumed to do the same.
_PART_TIME = re.compile(r"\b(A100|A800|H100|H200|H800|GH200)\b")
# Being idle, and clocks that someone chose, are no throttling.
_THROTTLING = {
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "thermal",
    0x40: "hardware thermal",
    0x80: "power brake",
}
_CAUSES: dict[int, Cause] = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "absent",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "absent",
    pynvml.NVML_ERROR_NO_PERMISSION: "no_permission",
    pynvml.NVML_ERROR_NOT_SUPPORTED: "unsupported",
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: "unsupported",
}
_VALUE_MEMBERS = {
    pynvml.NVML_VALUE_TYPE_DOUBLE: "dVal",
    pynvml.NVML_VALUE_TYPE_UNSIGNED_INT: "uiVal",
    pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG: "ulVal",
    pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG: "ullVal",
}

_BUS_ID_BYTES = 32


@dataclass(frozen=True)
class _Gpu:
    handle: Any
    name: str
    """As CUDA counts, and so as a model's `device` does."""
    stored_name: str
    """As NVML counts, which no environment variable changes."""
    is_hidden: bool
    """Whether CUDA offers other GPUs, and not this one."""


class Nvml:
    """The power sensors and conditions of the GPUs that NVML shows."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._found: list[_Gpu] = []

    def find_gpus(self) -> list[Channel]:
        return [_best_channel(gpu) for gpu in self._gpus()]

    def read_conditions(self) -> Conditions:
        """A hidden GPU draws the machine's power, but its heat and its users slow no model."""
        return reduce(or_, (_conditions(gpu.name, gpu.handle) for gpu in self._gpus() if not gpu.is_hidden))

    def _gpus(self) -> list[_Gpu]:
        with self._lock, _translated():
            if not self._found:
                pynvml.nvmlInit()
                self._found = _in_cudas_order(pynvml.nvmlDeviceGetCount())
            if not self._found:
                raise SensorError("absent", "NVML shows no GPU")
            return self._found


def _in_cudas_order(count: int) -> list[_Gpu]:
    """Those that CUDA does not show are numbered after those that it does."""
    bus_ids = cuda_bus_ids() if count > 1 else []
    ordinals: dict[int, int] = {}
    for ordinal, bus_id in enumerate(bus_ids):
        with contextlib.suppress(pynvml.NVMLError):  # NVML may not know an integrated GPU.
            ordinals.setdefault(pynvml.nvmlDeviceGetIndex(pynvml.nvmlDeviceGetHandleByPciBusId(bus_id)), ordinal)
    others = [index for index in range(count) if index not in ordinals]
    numbers = ordinals | {index: number for number, index in enumerate(others, len(bus_ids))}
    hidden = others if ordinals else []
    return [
        _Gpu(pynvml.nvmlDeviceGetHandleByIndex(index), f"gpu{number}", f"gpu{index}", index in hidden)
        for index, number in numbers.items()
    ]


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except pynvml.NVMLError as cause:
        raise SensorError(_CAUSES.get(cause.value, "failed"), f"NVML: {cause}") from cause


def _best_channel(gpu: _Gpu) -> Channel:
    """If no call works, the last one stays, to give the reason."""
    model = _first(partial(pynvml.nvmlDeviceGetName, gpu.handle)) or ""
    blind_period_s = _UPDATE_PERIOD_S if _PART_TIME.search(model) else None
    candidates: list[tuple[Any, float, Callable[[Any], float]]] = [
        ("counter", _UPDATE_PERIOD_S, pynvml.nvmlDeviceGetTotalEnergyConsumption),
        ("integrated", _UPDATE_PERIOD_S, _instant_milliwatts),
        ("integrated", _AVERAGING_S, pynvml.nvmlDeviceGetPowerUsage),
    ]
    for origin, averaging_s, call in candidates:
        lag_s = (averaging_s + _UPDATE_PERIOD_S) / 2
        domain = PowerDomain(gpu.name, "nvml", "gpu", origin, lag_s, averaging_s, None, blind_period_s, gpu.stored_name)
        channel = Channel(domain, partial(_thousandths, call, gpu.handle))
        with contextlib.suppress(SensorError):
            channel.read()
            break
    return channel


def _thousandths(call: Callable[[Any], float], handle: Any) -> float:
    with _translated():
        value = call(handle) / 1000
    if not value:  # A GPU that answers is never at zero.
        raise SensorError("unsupported", "NVML: it reports 0")
    return value


def _instant_milliwatts(handle: Any) -> float:
    (entry,) = pynvml.nvmlDeviceGetFieldValues(
        handle, [(pynvml.NVML_FI_DEV_POWER_INSTANT, pynvml.NVML_POWER_SCOPE_GPU)]
    )
    if entry.nvmlReturn != pynvml.NVML_SUCCESS:
        raise pynvml.NVMLError(entry.nvmlReturn)
    return float(getattr(entry.value, _VALUE_MEMBERS.get(entry.valueType, "uiVal")))


def _conditions(name: str, handle: Any) -> Conditions:
    temperature = _first(
        lambda: pynvml.nvmlDeviceGetTemperatureV(handle, pynvml.NVML_TEMPERATURE_GPU),
        lambda: pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU),
    )
    clocks = {
        name: _first(lambda: pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM)),
        f"{name} limit": _first(lambda: pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_SM)),
    }
    reasons = _first(
        lambda: pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle),
        lambda: pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle),
    )
    memory = _first(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle))
    processes = _first(lambda: pynvml.nvmlDeviceGetComputeRunningProcesses(handle))
    return Conditions(
        temperatures_c={} if temperature is None else {name: temperature},
        clocks_mhz={clock: mhz for clock, mhz in clocks.items() if mhz is not None},
        throttling=None if reasons is None else [reason for bit, reason in _THROTTLING.items() if reasons & bit],
        gpu_memory_bytes=None if memory is None else {f"{name} used": memory.used, f"{name} total": memory.total},
        other_gpu_processes=None if processes is None else [item.pid for item in processes if item.pid != os.getpid()],
    )


def _first(*calls: Callable[[], Any]) -> Any:
    """The first answer, or None. An older driver lacks the newer calls, and so does an older pynvml."""
    for call in calls:
        with contextlib.suppress(pynvml.NVMLError, AttributeError):
            return call()
    return None


def cuda_bus_ids() -> list[str]:
    """The GPUs' PCI addresses in CUDA's order, or none if no model could run on a GPU. It makes no context.

    Only CUDA knows that order: its default, the fastest first, is a heuristic of its own.
    """
    try:
        cuda = importlib.import_module("cuda.bindings.driver")
        (status,) = cuda.cuInit(0)
    except (ImportError, RuntimeError):  # The second is for a missing libcuda.
        return []
    if int(status):
        return []
    devices = (cuda.cuDeviceGet(ordinal)[1] for ordinal in range(cuda.cuDeviceGetCount()[1]))
    return [cuda.cuDeviceGetPCIBusId(_BUS_ID_BYTES, device)[1].split(b"\0")[0].decode() for device in devices]
