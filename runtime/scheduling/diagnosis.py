"""What is wrong with a model or a robot, and the likely cause. It keeps no clock."""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from taktd.robots.results import Outlier
from taktd.telemetry.sensors.conditions import Conditions

_BLOCK = 9
_SLOWER_BY, _SLOWER_BY_MS = 2, 25
_SHOWS_FOR_S = 30.0
_KINDS_OF_REQUEST = 8
_HOT_C = 90
_LOWER_CLOCK = 0.9
_OUTLIERS_NAMED = 8


@dataclass(frozen=True)
class Slowdown:
    """A model's time for a request now, against its best."""

    now_ms: float
    best_ms: float
    conditions_then: Conditions


@dataclass
class _History:
    recent_ms: deque[float] = field(default_factory=lambda: deque(maxlen=_BLOCK))
    count: int = 0
    best: tuple[float, Conditions] | None = None


class PaceWatch:
    """A check of the latest requests against the best stretch of like ones, since larger frames are no fault."""

    def __init__(self, conditions: Callable[[], Conditions]) -> None:
        self._conditions = conditions
        self._histories: OrderedDict[Hashable, _History] = OrderedDict()
        self._latest: tuple[Slowdown | None, float] = None, 0.0

    def add(self, kind: Hashable, engine_ms: float, now_s: float) -> None:
        history = self._histories[kind] = self._histories.get(kind) or _History()
        self._histories.move_to_end(kind)
        if len(self._histories) > _KINDS_OF_REQUEST:
            self._histories.popitem(last=False)
        history.recent_ms.append(engine_ms)
        history.count += 1
        usual_ms = sorted(history.recent_ms)[len(history.recent_ms) // 2]
        if history.count % _BLOCK == 0 and (history.best is None or usual_ms < history.best[0]):
            history.best = usual_ms, self._conditions()
        best = history.best
        is_slow = best is not None and usual_ms > max(_SLOWER_BY * best[0], best[0] + _SLOWER_BY_MS)
        self._latest = Slowdown(usual_ms, *best) if best and is_slow else None, now_s

    def slowdown(self, now_s: float) -> Slowdown | None:
        slowdown, seen_s = self._latest
        return slowdown if now_s - seen_s < _SHOWS_FOR_S else None


def likely_cause(now: Conditions, then: Conditions | None = None) -> str:
    """The most telling of what the machine shows. `then` is from when the model was fast."""
    then = then or now
    if now.power_mode != then.power_mode and None not in (now.power_mode, then.power_mode):
        return f"the power mode has changed from {then.power_mode} to {now.power_mode}"
    if now.throttling:
        return f"the clocks are throttled: {', '.join(now.throttling)}"
    if hot := [(celsius, name) for name, celsius in now.temperatures_c.items() if celsius >= _HOT_C]:
        return "{1} is at {0:.0f} °C; check the fan".format(*max(hot))
    for name, mhz in sorted(now.clocks_mhz.items(), key=lambda clock: "limit" not in clock[0]):
        if mhz < _LOWER_CLOCK * then.clocks_mhz.get(name, 0):
            return f"the {name} clock has fallen from {then.clocks_mhz[name]:.0f} to {mhz:.0f} MHz"
    if now.other_gpu_processes:
        return f"other processes use the GPU: {', '.join(map(str, now.other_gpu_processes[:8]))}"
    if now.power_mode and now.power_mode.endswith("W"):
        return f"the power mode {now.power_mode} caps the clocks; `taktd doctor` names a faster one"
    return "no sensor shows one; look for other programs that use the CPU"


def robot_trouble(robot: dict[str, Any], model: dict[str, Any], conditions: Conditions) -> str:
    misses = model["deadline_misses"]
    if robot["margin_ms"] is not None and robot["margin_ms"] >= 0:
        cause = "the daemon answers in time, so the delay is in the network or the robot; JPEG frames transfer faster"
    elif misses.get("queue", 0) > misses.get("engine", 0):
        cause = "its requests wait behind other robots'"
    else:
        cause = f"{model['name']} is too slow for its chunks; {likely_cause(conditions)}"
    return f"{robot['name']} runs out of actions. Likely cause: {cause}"


def outside_training(robot: str, model: str, outliers: Sequence[Outlier]) -> str:
    named = "; ".join(map(str, outliers[:_OUTLIERS_NAMED]))
    others = f"; and {len(outliers) - _OUTLIERS_NAMED} more" if len(outliers) > _OUTLIERS_NAMED else ""
    return (
        f"{robot} sends a state far outside {model}'s training, so the actions may be wrong: {named}{others}. "
        "Check the units, the calibration and the pose"
    )


def harmful_throttling(conditions: Conditions) -> list[str]:
    """A GPU under full load meets its power cap by design."""
    return [reason for reason in conditions.throttling or () if reason != "power cap"]
