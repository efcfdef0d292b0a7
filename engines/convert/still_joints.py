"""What a conversion says about joints that barely moved in training."""

from taktd.engines.kinds.policy.spec import PolicySpec
from taktd.engines.kinds.policy.training_range import JointRange, TrainingRange

_MAX_NAMED = 16


def still_joint_warnings(spec: PolicySpec) -> list[str]:
    warnings = []
    if still := TrainingRange.of_state(spec).still_joints():
        effect = (
            "The policy has seen no other reading"
            if spec.state.scaling.mode == "IDENTITY"
            else "Normalising magnifies any other reading enormously"
        )
        warnings.append(
            f"the state barely moved in training at {_named(still)}. {effect}, which can spoil every joint's actions. "
            "Start the robot with the same readings there, or train on data in which they vary."
        )
    if still := TrainingRange(spec.action).still_joints():
        warnings.append(
            f"the action barely moved in training at {_named(still)}. "
            "The policy will command about the same there, whatever it sees."
        )
    return warnings


def _named(joints: list[JointRange]) -> str:
    named = ", ".join(f"{joint.joint!r} ({joint.extent})" for joint in joints[:_MAX_NAMED])
    return f"{named} and {len(joints) - _MAX_NAMED} more" if len(joints) > _MAX_NAMED else named
