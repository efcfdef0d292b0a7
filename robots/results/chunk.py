"""What a prediction returns."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Timing:
    """Durations, each taken on one host's own clock."""

    round_trip_ms: float
    """From the call, with its encoding, to the decoded reply. The first handshake is left out."""
    daemon_ms: float
    """From the daemon's receipt to its reply: queue, decode, engine, and a little between them."""
    queue_ms: float
    """Before its first stage, and between its stages."""
    decode_ms: float
    engine_ms: float
    """From the raw observation to the answer, such as actions in robot units."""
    stages_ms: dict[str, float]
    """`engine_ms`, split up."""

    @property
    def transfer_ms(self) -> float:
        return self.round_trip_ms - self.daemon_ms


@dataclass(frozen=True)
class Chunk:
    actions: NDArray[np.float32]
    """(rows, joints) in the robot's units. Row 0 is for the observation's own tick."""
    timing: Timing
    model: str
    fingerprint: str
    """Identifies the bundle that answered."""
    instance: str
    """Identifies the daemon process. It changes at each restart."""
    warnings: tuple[str, ...]
    model_changed: bool = False
    """Another bundle gave this client's last chunk. Drop what is queued of that: the two must not be joined."""
