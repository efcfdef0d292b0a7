"""Whether a set of models can fit, judged before minutes are spent on building them."""

import re
from collections.abc import Sequence
from pathlib import Path

from taktd.engines.backends.base import Backend
from taktd.engines.backends.cuda.backend import GpuBackend
from taktd.engines.bundle.store import Bundle
from taktd.engines.errors import OutOfMemoryError

# For the kernels' code and the tensors between layers. On the low side: the estimate must refuse nothing that fits.
RESERVE_BYTES = 128 * 2**20
MEMINFO = Path("/proc/meminfo")


def check_memory(models: Sequence[tuple[Bundle, Backend]]) -> None:
    """Call it from the thread that will load the models, of which at least one is on the GPU."""
    gpus = [backend for _, backend in models if isinstance(backend, GpuBackend)]
    gpu = gpus[0].gpu
    stages = {
        f"{number}. {bundle.folder}": [stage.weight_bytes for stage in backend.variant_of(bundle).stages]
        for number, (bundle, backend) in enumerate(models, 1)
        if backend in gpus or gpu.unified_memory
    }
    needed = RESERVE_BYTES + sum(map(sum, stages.values()))
    with gpus[0].device.guarded():
        free = gpus[0].device.free_bytes()
    if gpu.unified_memory:
        # A stage is read from its file before it is copied, into the same memory.
        needed += max(map(max, stages.values()))
        # CUDA counts the page cache as taken, though the kernel would give it up.
        free = available_bytes() or free
    if needed > free:
        each = ", ".join(f"{name.partition(' ')[2]}: {sum(sizes) / 1e9:.2f} GB" for name, sizes in stages.items())
        memory = "the memory that it shares with the CPU" if gpu.unified_memory else "its memory"
        raise OutOfMemoryError(
            f"the models need at least {needed / 1e9:.2f} GB ({each}), and {gpu.name} has {free / 1e9:.2f} GB of "
            f"{memory} free. Serve fewer, convert them with a lower --precision, or stop other programs."
        )


def available_bytes() -> int | None:
    try:
        match = re.search(r"^MemAvailable:\s+(\d+) kB$", MEMINFO.read_text(errors="replace"), re.MULTILINE)
    except OSError:
        return None
    return 1024 * int(match[1]) if match else None
