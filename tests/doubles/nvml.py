"""A GPU behind the real pynvml: only its calls into the driver are replaced, and each must exist there."""

import inspect
from types import SimpleNamespace

import pynvml

UNSUPPORTED = pynvml.NVMLError_NotSupported


def install_nvml(patch, **answers):
    """An answer is a value, an error's class, or a function. What is not given is not supported."""
    answers = {"Name": "NVIDIA GB10"} | answers

    def answer(name):
        found = answers.get(name, UNSUPPORTED)
        if inspect.isclass(found):
            raise found
        return found() if callable(found) else found

    def field_values(handle, fieldIds):
        assert fieldIds == [(pynvml.NVML_FI_DEV_POWER_INSTANT, pynvml.NVML_POWER_SCOPE_GPU)]
        entries = (pynvml.c_nvmlFieldValue_t * 1)()
        try:
            entries[0].value.uiVal, entries[0].valueType = answer("InstantPower"), pynvml.NVML_VALUE_TYPE_UNSIGNED_INT
        except pynvml.NVMLError as error:  # The call succeeds, and the entry does not.
            entries[0].nvmlReturn, entries[0].value.uiVal = error.value, 999_999
        return entries

    def replace(name, double):
        signature = inspect.signature(getattr(pynvml, name))

        def call(*arguments):
            signature.bind(*arguments)
            return double(*arguments)

        patch.setattr(pynvml, name, call)

    replace("nvmlInit", lambda: answer("Init") if "Init" in answers else None)
    replace("nvmlDeviceGetCount", lambda: 1)
    replace("nvmlDeviceGetHandleByIndex", lambda index: SimpleNamespace(index=index))
    replace("nvmlDeviceGetFieldValues", field_values)
    for name in (
        *("Name", "TotalEnergyConsumption", "PowerUsage", "Temperature", "TemperatureV", "ClockInfo", "MaxClockInfo"),
        *("CurrentClocksEventReasons", "CurrentClocksThrottleReasons", "MemoryInfo", "ComputeRunningProcesses"),
    ):
        replace(f"nvmlDeviceGet{name}", lambda *_, name=name: answer(name))
    return answers
