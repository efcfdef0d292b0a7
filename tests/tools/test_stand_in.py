"""The stand-in engine on CPU tensors. The device code is the real one, and the driver under it is the double."""

import re
import time

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from stand_in import model_checks  # noqa: E402
from stand_in.checks import CHECKS, FOR_EVERY_DEVICE  # noqa: E402
from stand_in.operators import OPERATORS  # noqa: E402
from stand_in.rig import NotRun, Rig  # noqa: E402
from stand_in.torch_stream import device_bytes  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

import doubles  # noqa: E402
from doubles.gpu import GPU  # noqa: E402
from doubles.nvml import install_nvml  # noqa: E402
from taktd.engines.backends.cuda.driver import CudaCallError  # noqa: E402


class AsInACapture(TorchDispatchMode):
    """Refuses what would wait for a GPU: reading a value, and making a tensor from the host's."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags}
        assert not waits and function is not torch.ops.aten.lift_fresh.default, f"{function} cannot be captured"
        return function(*arguments, **options or {})


class HostStream:
    """As on a GPU, the work is done only when something waits for it, and a capture records it."""

    def __init__(self, device, index):
        self._stream = GPU.stream(device.stream_handle)

    def keep(self, tensor):
        GPU.outside_capture("an upload of weights")
        return tensor

    def bytes_at(self, address, size_bytes):
        return torch.from_numpy(GPU.view(address, size_bytes))

    def enqueue(self, compute):
        def run():
            with AsInACapture():
                compute()

        self._stream.submit("execute", lambda: run)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("bundles")


@pytest.fixture
def rig(monkeypatch, folder):
    GPU.reset()
    doubles.install(monkeypatch)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # The tensors are tiny, and on a busy machine threads only wait for each other.
    yield Rig("DriverDevice", folder, HostStream)
    torch.set_num_threads(threads)
    assert not GPU.problems()


def findings(name, rig):
    return list(CHECKS[name](rig, **{"block_bytes": 1024, "rounds": 2} if name == "wait" else {}))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", [name for name in CHECKS if name != "energy"])
def test_each_check_passes(rig, name):
    assert findings(name, rig)
    assert GPU.calls["wait"] and not GPU.calls["spinning wait"]
    assert bool(GPU.calls["graph_launch"]) == (name not in ("copies", "wait", "plain"))


@pytest.mark.parametrize("name", FOR_EVERY_DEVICE)
def test_so_it_does_through_pycuda(rig, folder, name):
    assert findings(name, Rig("PyCudaDevice", folder, HostStream))


def test_a_request_is_one_graph(rig):
    findings("graphs", rig)
    assert (GPU.calls["graph_instantiate"], GPU.calls["graph_launch"], GPU.calls["replayed upload"]) == (1, 7, 7)


def test_a_wrong_answer_fails_the_check(rig, monkeypatch):
    monkeypatch.setitem(OPERATORS, "Softmax", lambda x, *, axis: torch.softmax(2 * x, axis))
    with pytest.raises(AssertionError, match="largest error against LeRobot"):
        findings("graphs", rig)


def test_so_does_a_failed_capture_although_the_answers_are_right(rig, folder):
    class Uncapturable(HostStream):
        def enqueue(self, compute):
            if self._stream.captured is not None:
                raise CudaCallError("not permitted when stream is capturing")
            super().enqueue(compute)

    with pytest.raises(AssertionError, match="CUDA graphs: failed: not permitted"):
        findings("graphs", Rig("DriverDevice", folder, Uncapturable))


def test_a_users_bundle_is_verified_unless_the_stand_in_lacks_its_format(rig):
    assert "passes its own verification in fp32" in next(model_checks.given(rig, rig.bundle()))
    with pytest.raises(NotRun, match="lacks the type FLOAT8E4M3FN"):
        next(model_checks.given(rig, rig.bundle(precision="fp8")))


def test_joules_per_chunk_are_what_the_counter_adds_for_each(rig, monkeypatch):
    def millijoules():
        return 1e3 * (20 * time.monotonic() + 5 * GPU.calls["graph_launch"])

    install_nvml(monkeypatch, TotalEnergyConsumption=millijoules)
    text = " ".join(CHECKS["energy"](rig, settling_s=1, busy_s=3))
    joules, idle_w = re.search(
        r"([\d.]+) J a chunk above an idle ([\d.]+) W \(nvml gpu0, gpu, counter\)", text
    ).groups()
    assert (float(joules), float(idle_w)) == pytest.approx((5, 20), rel=0.15)


def test_without_a_sensor_energy_is_not_run(rig, monkeypatch):
    install_nvml(monkeypatch)
    with pytest.raises(NotRun, match="NVML: Not Supported"):
        findings("energy", rig)


def test_without_cuda_in_pytorch_only_the_device_checks_run(rig, folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert findings("copies", Rig("DriverDevice", folder))
    with pytest.raises(NotRun, match="cannot use this GPU"):
        findings("graphs", Rig("DriverDevice", folder))


def test_an_address_is_described_as_numpy_would_describe_it():
    array = np.zeros(12, np.uint8)
    ours, theirs = device_bytes(array.ctypes.data, 12).__cuda_array_interface__, array.__array_interface__
    assert all(ours[key] == theirs[key] for key in ("data", "shape", "typestr", "strides"))
