"""Whether a set of models can fit, judged before minutes are spent on building them."""

import re
from collections.abc import Sequence
from pathlib import Path

from taktd.engines.backends.cuda.driver import Gpu
from taktd.engines.errors import OutOfMemoryError

# For the kernels' code and the tensors between layers. On the low side: the estimate must refuse nothing that fits.
RESERVE_BYTES = 128 * 2**20
MEMINFO = Path("/proc/meminfo")


def check_room(gpu: Gpu, free: int, models: Sequence[tuple[Path, list[int]]]) -> None:
    """Raise unless `free` bytes are enough. Each model is a folder and the bytes of its stages' weights."""
    needed = RESERVE_BYTES + sum(sum(sizes) for _, sizes in models)
    if gpu.unified_memory:
        # A stage is read from its file before it is copied, into the same memory.
        needed += max(max(sizes) for _, sizes in models)
        # CUDA counts the page cache as taken, though the kernel would give it up.
        free = available_bytes() or free
    if needed > free:
        each = ", ".join(f"{folder}: {sum(sizes) / 1e9:.2f} GB" for folder, sizes in models)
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
