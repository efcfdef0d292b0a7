"""The least time that a request can take on a GPU: that of reading each weight whenever it is used."""

import time
from contextlib import ExitStack, closing

from taktd.engines.backends.cuda.driver_device import DriverDevice
from taktd.engines.bundle.manifest import Variant
from taktd.engines.bundle.plan import ExecutionPlan

# Well beyond the L2 cache of any GPU.
BLOCK_BYTES = 256 * 2**20
_COPIES, _ROUNDS = 8, 5


def weight_traffic_bytes(plan: ExecutionPlan, variant: Variant) -> int | None:
    """None for a plan, which does not say what of it is weights."""
    if any(stage.is_plan for stage in variant.stages):
        return None
    return sum((stage.weight_bytes - stage.table_bytes) * plan.runs(stage.role) for stage in variant.stages)


def measure_bytes_per_s() -> float:
    """The best of a few rounds of copies within the GPU's memory. A copy reads each byte and writes it."""
    with closing(DriverDevice()) as device, device.guarded(), ExitStack() as owned:
        blocks = []
        for _ in range(2):
            blocks.append(device.allocate(BLOCK_BYTES))
            owned.callback(device.free, blocks[-1])
        rounds_s = []
        for _ in range(_ROUNDS):
            device.wait()
            started_s = time.perf_counter()
            for _ in range(_COPIES):
                device.copy(blocks[0], blocks[1], BLOCK_BYTES)
            device.wait()
            rounds_s.append(time.perf_counter() - started_s)
    return 2 * _COPIES * BLOCK_BYTES / min(rounds_s)
