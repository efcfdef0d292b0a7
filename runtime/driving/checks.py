"""What can be known of a robot's cameras, calibration and units before its torque is on."""

import math
from collections.abc import Mapping
from typing import Any

from taktd.robots import Client, RequestError
from taktd.robots.errors import failure
from taktd.robots.lerobot import LeRobotRobot, Wiring, arms_of
from taktd.robots.limits import bare_name
from taktd.robots.profiles import load_limits
from taktd.robots.wire import shown
from taktd.runtime.driving.hardware import driver_message
from taktd.runtime.errors import StartupError

Spans = dict[str, tuple[float, float]]

_CALIBRATE = "Run lerobot-calibrate with the same --robot.id."


_FULL_SCALE, _ROUNDING = 100.0, 1e-3
_TURN_RAD = 2 * math.pi + 0.01
# One joint may end at just 100 degrees, or stay near zero, by chance.
_JOINTS_TO_BE_SURE = 2


def check_observation(client: Client, description: Mapping[str, Any], wiring: Wiring) -> None:
    """Sends the daemon a made-up observation, since it alone knows all that its policy refuses."""
    try:
        client.predict(wiring.made_up_observation(), model=description["name"])
    except RequestError as cause:
        problem = f"the policy refuses what this robot would send: {str(cause).rstrip('.')}"
        fix = "Make each camera's height and width in --robot.cameras, and --task, fit what `taktd inspect` shows."
        raise failure("incompatible_model", f"{problem}. {fix}") from cause


def check_calibration(robot: LeRobotRobot) -> None:
    """Refuses a robot that is not calibrated. One without LeRobot's buses can be asked only once it is connected."""
    for arm in arms_of(robot):
        bus: Any = getattr(arm, "bus", None)
        if getattr(bus, "calibration", None) == {}:
            raise StartupError(f"the robot is not calibrated: there is no {arm.calibration_fpath}. {_CALIBRATE}")
        # Opening a serial bus only pings its motors. Opening a CAN bus enables them.
        if hasattr(bus, "port_handler") and not _motors_agree(bus):
            problem = f"its motors hold another calibration than {arm.calibration_fpath}"
            raise StartupError(f"the robot is not calibrated: {problem}. {_CALIBRATE}")


def refuse_other_units(
    robot: LeRobotRobot, description: Mapping[str, Any], limits: str | None, known: str | None
) -> None:
    """Checks LeRobot's `use_degrees` against the profile and the policy.

    With it a joint reads in degrees, and without it from −100 to 100. No measured pose tells the two apart. `known` is
    what the controller has found between the profile and the policy.
    """
    if problem := known or _units_problem(robot, description, limits):
        raise failure("incompatible_model", f"{problem.rstrip('.')}. If the units are right, pass --no-check-units.")


def _motors_agree(bus: Any) -> bool:
    try:
        try:
            bus.connect()
            return bool(bus.is_calibrated)
        finally:
            if bus.is_connected:
                bus.disconnect(disable_torque=False)
    except Exception as cause:
        raise StartupError(f"cannot connect to the robot: {driver_message(cause)}") from cause


def _units_problem(robot: LeRobotRobot, description: Mapping[str, Any], limits: str | None) -> str | None:
    settings = {getattr(getattr(arm, "config", None), "use_degrees", None) for arm in arms_of(robot)} - {None}
    if not settings:
        return None
    # A gripper reads from 0 to 100 either way.
    joints = [name for name in robot.action_features if name.endswith(".pos") and "gripper" not in name]
    (trained, reached), allowed = _trained(description, joints), _allowed(limits, joints)
    for source, spans in (("the policy's training", trained), (f"--limits {limits}", allowed)):
        if len(spans) >= _JOINTS_TO_BE_SURE and all(_reach(span) <= _TURN_RAD for span in spans.values()):
            return (
                f"{source} keeps every joint within ±{max(map(_reach, spans.values())):.2g}, which looks like radians, "
                "and this robot reads in degrees or from -100 to 100. Use a policy and limits that were made for it"
            )
    if False in settings:
        for source, spans in (("the policy's training", reached), (f"--limits {limits}", allowed)):
            if beyond := [name for name, span in spans.items() if _reach(span) > _FULL_SCALE + _ROUNDING]:
                return (
                    f"with use_degrees=false the robot reads from -100 to 100, but {source} is in degrees: "
                    f"{shown(beyond[0])} reaches {_reach(spans[beyond[0]]):g}. Set --robot.use_degrees=true, or use "
                    "a policy and limits that are both from -100 to 100"
                )
    # LeRobot clips that scale at the ends of the calibrated range, where an arm at rest has several joints.
    clipped = [name for name, span in reached.items() if abs(_reach(span) - _FULL_SCALE) <= _ROUNDING]
    is_within = all(_reach(span) <= _FULL_SCALE + _ROUNDING for span in reached.values())
    if True in settings and is_within and len(clipped) >= _JOINTS_TO_BE_SURE:
        return (
            f"the robot reads in degrees, but the policy was trained from -100 to 100: {shown(clipped)} end at just "
            "100. Set --robot.use_degrees=false, with limits on that scale"
        )
    return None


def _reach(span: tuple[float, float]) -> float:
    return max(map(abs, span))


def _allowed(limits: str | None, joints: list[str]) -> Spans:
    """Only the ranges that the profile itself gives."""
    given = load_limits(limits).select(joints).joints if limits and joints else ()
    return {
        joint.name: (joint.low, joint.high)
        for joint in given
        if joint.low is not None and joint.high is not None and math.isfinite(joint.high - joint.low)
    }


def _trained(description: Mapping[str, Any], joints: list[str]) -> tuple[Spans, Spans]:
    """Each joint's likely range in training's state, and what it is certain to have reached."""
    # Without a state, the actions are the evidence.
    vectors = [entry for entry in description["inputs"] if entry["type"] == "vector"]
    state = (vectors or description["outputs"])[0]
    figures, names = state["statistics"], state["joints"]
    if names is None and state["shape"] == description["outputs"][0]["shape"][1:]:
        names = description["outputs"][0]["joints"]
    wanted = {*joints, *map(bare_name, joints)}
    columns = {name: column for column, name in enumerate(names or ()) if name in wanted}
    for low, high in (("min", "max"), ("q01", "q99")):
        if low in figures and high in figures:
            spans = {name: (figures[low][column], figures[high][column]) for name, column in columns.items()}
            return spans, spans
    # A mean of 0 and a deviation of 1 are how an imported model says that it normalises its own state.
    if "mean" not in figures or "std" not in figures or (not any(figures["mean"]) and set(figures["std"]) == {1}):
        return {}, {}
    moments = {name: (figures["mean"][column], figures["std"][column]) for name, column in columns.items()}
    # No reading is further from zero than the furthest, so neither is their root mean square.
    return (
        {name: (mean - 3 * std, mean + 3 * std) for name, (mean, std) in moments.items()},
        {name: (0.0, math.hypot(mean, std)) for name, (mean, std) in moments.items()},
    )
