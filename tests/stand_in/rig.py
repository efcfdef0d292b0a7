"""What a check runs on: one kind of device, and bundles made from tests/data."""

import tempfile
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path

from support import TOP, WRIST, copy_checkpoint, make_bundle
from support.family import CHECKPOINTS, make_family_bundle
from support.gpu import make_gpu_bundle
from support.model import FAMILIES, make_model_bundle
from taktd.engines.backends.cuda.driver import probe_gpu
from taktd.engines.errors import BackendError
from taktd.engines.kinds.registry import open_bundle
from taktd.engines.verify.loaded import load_bundle

DEVICES = {"DriverDevice": "device", "PyCudaDevice": "pycuda_device"}
ANY_CAMERAS = "any_cameras"
"""The name of a SmolVLA whose cameras are all optional."""


class NotRun(Exception):
    """This machine lacks something that the check needs."""


class Rig:
    def __init__(self, device_name, folder, open_stream=None):
        """Bundles are kept in `folder`, for the next check too."""
        self._folder, self._open_stream = folder, open_stream
        try:
            self.gpu = probe_gpu()
            self._device_class = getattr(
                import_module(f"taktd.engines.backends.cuda.{DEVICES[device_name]}"), device_name
            )
        except (BackendError, ImportError) as cause:
            raise NotRun(str(cause)) from cause

    def device(self):
        return closing(self._device_class(self.gpu.index))

    @contextmanager
    def loaded(self, folder, cuda_graphs=True):
        """Fails unless CUDA graphs were used as asked, since taktd would go on without them."""
        open_stream = self._open_stream or _torch_stream()
        from stand_in.backend import StandInBackend

        with closing(StandInBackend(self.gpu, cuda_graphs, self._device_class, open_stream)) as backend:
            loaded = load_bundle(open_bundle(folder), backend)
            yield loaded
            assert loaded.model.executor.cuda_graphs == ("on" if cuda_graphs else "off"), (
                f"CUDA graphs: {loaded.model.executor.cuda_graphs}"
            )

    def bundle(self, name="default", precision="fp32"):
        if not (link := self._folder / f"{name}-{precision}").exists():
            link.symlink_to(_convert(Path(tempfile.mkdtemp(dir=self._folder)), name, precision))
        return link.resolve()


def _convert(folder, name, precision):
    if name == ANY_CAMERAS:
        source = copy_checkpoint("default", folder / "checkpoint")
        return make_bundle(source, precision=precision, only_for=None, optional_cameras=[TOP, WRIST]).folder
    if name in FAMILIES:
        return make_model_bundle(folder / "bundle", name, precision)
    if name in CHECKPOINTS:
        return make_family_bundle(folder, name, precision=precision, only_for="gpu")
    return make_gpu_bundle(folder, precision, name)


def _torch_stream():
    try:
        import torch
    except ImportError as cause:
        raise NotRun(f"PyTorch cannot be imported ({cause})") from cause
    if not torch.cuda.is_available():
        raise NotRun(f"PyTorch {torch.__version__} cannot use this GPU")
    from stand_in.torch_stream import TorchStream

    return TorchStream
