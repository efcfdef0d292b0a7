"""PyTorch on taktd's stream and at taktd's addresses, inside captures that PyTorch did not begin.

PyTorch's allocator gives a freed block only to later work on the stream that it was allocated for. Here nothing is
allocated for taktd's stream but a stage's temporaries and cuBLAS's workspace, and neither holds anything from one stage
to the next. So the blocks that a CUDA graph has recorded are scratch memory that the stages share, as TensorRT's is.
They stay mapped unless someone calls `torch.cuda.empty_cache`, or PyTorch runs out of memory. Weights must last, and
therefore belong to the default stream.

taktd runs all work once before it captures it. That run makes cuBLAS's handle and workspace, loads the kernels and
fills the allocator's cache. Should the allocator want more all the same, it asks CUDA whether the stream is being
captured, and relaxes the capture's mode around cudaMalloc.
"""

from types import SimpleNamespace

import torch

from taktd.engines.backends.cuda.driver import CudaCallError, bindings, checked


def device_bytes(address, size_bytes):
    """Version 2 of the interface names no stream, so whoever takes it waits for none."""
    interface = {"version": 2, "data": (address, False), "shape": (size_bytes,), "typestr": "|u1", "strides": None}
    return SimpleNamespace(__cuda_array_interface__=interface)


class TorchStream:
    def __init__(self, device, index):
        # Never released: PyTorch keeps handles and memory in the context after taktd has closed its device.
        cuda = bindings()
        checked(cuda.cuDevicePrimaryCtxRetain(checked(cuda.cuDeviceGet(index), "cuDeviceGet")), "retaining the context")
        torch.cuda.init()
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        # cuDNN would use TF32, and streams of its own. Without it a convolution is a cuBLAS product.
        torch.backends.cudnn.enabled = False
        self._device = torch.device("cuda", index)
        self._stream = torch.cuda.ExternalStream(device.stream_handle, self._device)

    def keep(self, tensor):
        """On the default stream. The copy has ended when this returns."""
        return tensor.to(self._device)

    def bytes_at(self, address, size_bytes):
        tensor = torch.as_tensor(device_bytes(address, size_bytes), device=self._device)
        assert tensor.data_ptr() == address, "PyTorch has copied taktd's buffer"
        return tensor

    def enqueue(self, compute):
        try:
            with torch.cuda.stream(self._stream):
                compute()
        except RuntimeError as cause:
            raise CudaCallError(f"PyTorch: {cause}") from cause
