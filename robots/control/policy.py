"""What a controller has to know about a policy, from the daemon's description of it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from taktd.robots.errors import failure
from taktd.robots.wire import shown

ACTION_SPACES = ("absolute", "relative", "velocity")


@dataclass(frozen=True)
class Vector:
    size: int
    names: list[str] | None
    statistics: Mapping[str, list[float]]


@dataclass(frozen=True)
class PolicyFacts:
    fingerprint: str
    rows: int
    execute_rows: int
    hz: float
    space: str
    action: Vector
    state: Vector
    state_key: str
    input_names: Mapping[str, str] = field(default_factory=dict)
    """From each name that the daemon accepts to the one that it describes."""
    required_inputs: Sequence[str] = ()
    history: int | None = None
    """Of how many ticks it reads the observations."""
    ensembled: bool = False

    @classmethod
    def read(cls, model: Mapping[str, Any], policy_hz: float | None, action_space: str | None) -> "PolicyFacts":
        """The two arguments supply what the bundle records as unknown. They may not contradict it."""
        if action_space not in (None, *ACTION_SPACES):
            expected = ", ".join(ACTION_SPACES)
            raise failure("invalid_argument", f"action_space: expected one of {expected}; got {shown(action_space)}")
        if policy_hz is not None:
            check_positive("policy_hz", policy_hz)
        inputs, output = model["inputs"], model["outputs"][0]
        state = next(entry for entry in inputs if entry["type"] == "vector")
        rows, size = output["shape"]
        return cls(
            fingerprint=model["fingerprint"],
            rows=rows,
            execute_rows=output["execute_rows"],
            hz=_known("control rate", output["fps"], policy_hz, "policy_hz", "--fps"),
            space=_known("action space", output["action_space"], action_space, "action_space", "--action-space"),
            action=Vector(size, output["joints"], output["statistics"]),
            state=Vector(state["shape"][0], state["joints"], state["statistics"]),
            state_key=state["name"],
            input_names={name: entry["name"] for entry in inputs for name in (entry["name"], *entry["aliases"])},
            required_inputs=[entry["name"] for entry in inputs if entry["required"]],
            history=state.get("history"),
            ensembled=output.get("ensembled", False),
        )


def check_positive(name: str, value: object, *, at_most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not (0 < float(value) <= at_most and value < math.inf):
        bound = "" if at_most == math.inf else f" and up to {at_most:g}"
        raise failure("invalid_argument", f"{name}: expected a finite number above 0{bound}, got {shown(value)}")


def _known(what: str, recorded: Any, given: Any, argument: str, flag: str) -> Any:
    if recorded is None and given is None:
        raise failure(
            "incompatible_model",
            f"the policy's {what} is unknown, and a guess could move the arm wrongly. "
            f"Convert it again with {flag}, or pass {argument}= to the Controller.",
        )
    if None not in (recorded, given) and recorded != given:
        raise failure("incompatible_model", f"{argument}={given!r}, but the policy's {what} is {recorded!r}")
    return given if recorded is None else recorded
