"""LeRobot's `use_degrees` against profiles and training statistics."""

from types import SimpleNamespace

import pytest

from taktd.robots import RequestError
from taktd.runtime.driving.checks import refuse_other_units

NAMES = [f"{name}.pos" for name in ("shoulder_pan", "shoulder_lift", "elbow_flex", "gripper")]
DEGREES = {"min": [-40, -104.2, -20, 0], "max": [35, 30, 96.4, 100]}
CLIPPED = {"min": [-40, -100, -20, 0], "max": [35, 30, 100, 60]}
EITHER = {"min": [-40, -100, -20, 0], "max": [35, 30, 96, 100]}
RADIANS = {"q01": [-0.7, -1.8, -0.3, 0], "q99": [0.6, 0.5, 1.7, 100]}
WIDE = {"mean": [0, -40, 40, 20], "std": [20, 55, 50, 20]}
UNSCALED = {"mean": [0] * 4, "std": [1] * 4}


def check(use_degrees, statistics, limits=None, known=None):
    robot = SimpleNamespace(action_features=dict.fromkeys(NAMES), config=SimpleNamespace(use_degrees=use_degrees))
    state = {"type": "vector", "shape": [4], "joints": NAMES, "statistics": statistics}
    return refuse_other_units(robot, {"inputs": [state]}, limits, known)


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ((False, EITHER, "so101"), "--limits so101 is in degrees: 'shoulder_pan' reaches 110"),
        ((False, {}, "so100"), "--limits so100 is in degrees"),
        ((False, DEGREES), "training is in degrees: 'shoulder_lift.pos' reaches 104.2"),
        ((True, CLIPPED, "so101"), "trained from -100 to 100"),
        ((True, RADIANS), "looks like radians"),
        ((False, RADIANS), "looks like radians"),
        ((None, {}, None, "the controller's finding"), "the controller's finding"),
    ],
)
def test_other_units_are_refused_with_the_way_out(arguments, phrase):
    with pytest.raises(RequestError, match=f"{phrase}.*--no-check-units"):
        check(*arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        (True, DEGREES, "so101"),
        (True, EITHER, "so101"),
        (True, UNSCALED, "so101"),
        (False, CLIPPED),
        (False, EITHER),
        (False, WIDE),
        (None, RADIANS),
    ],
)
def test_units_that_may_agree_are_let_through(arguments):
    assert check(*arguments) is None
