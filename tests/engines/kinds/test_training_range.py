"""Readings far outside training, and joints that barely moved in it. The expected figures are arithmetic."""

import numpy as np
import pytest

from support import read_policy_case
from taktd.engines.builtin import SIM_POLICY
from taktd.engines.families.checkpoint.processors import Normalizer
from taktd.engines.kinds.policy.joints import TrainingRange
from taktd.engines.kinds.policy.spec import Joints, Scaling
from taktd.engines.kinds.registry import open_bundle

MODES = ["IDENTITY", "MEAN_STD", "MIN_MAX", "QUANTILES", "QUANTILE10"]
DEGREES = {"pan": (-50, 50), "lift": (-100, -20), "elbow": (10, 90)}


def trained(mode, spans, **changes):
    """Each of LeRobot's ways to state a range gives the same one: two deviations reach its ends."""
    low, high = np.float64(list(spans.values())).T
    figures = dict.fromkeys(("min", "q01", "q10"), low) | dict.fromkeys(("max", "q99", "q90"), high)
    figures |= {"mean": (low + high) / 2, "std": (high - low) / 4} | changes
    table = {"state": {name: np.float64(values) for name, values in figures.items() if values is not None}}
    normalizer, size = Normalizer("test", {"state": mode}, table), len(spans)
    scaling, statistics = normalizer.scaling("state", size), normalizer.statistics("state", size)
    return TrainingRange(Joints(size=size, names=list(spans), scaling=scaling, statistics=statistics))


def far(ranges, *state):
    return {outlier.joint: outlier.widths for outlier in ranges.outliers(np.float32(state))}


def still(ranges):
    return [joint.joint for joint in ranges.still_joints()]


@pytest.mark.parametrize("mode", MODES)
def test_a_reading_is_flagged_beyond_two_widths_and_not_before(mode):
    ranges = trained(mode, DEGREES)
    assert far(ranges, 0, -60, 50) == far(ranges, 249, -259, -149) == {}
    assert far(ranges, 251, -60, -2390) == {"elbow": pytest.approx(30), "pan": pytest.approx(2.01)}
    assert list(far(ranges, 251, -60, -2390)) == ["elbow", "pan"]


@pytest.mark.parametrize("mode", MODES)
def test_degrees_are_flagged_for_a_policy_in_radians(mode):
    assert far(trained(mode, {"pan": (-1, 1), "lift": (0, 2)}), 45, -90) == pytest.approx({"pan": 22, "lift": 45})


@pytest.mark.parametrize("mode", MODES[1:])
def test_a_still_joint_is_flagged_even_where_a_rare_episode_went(mode):
    spans = DEGREES | {"roll": (1.5686, 1.5696)}
    rare = {} if mode == "MIN_MAX" else {"min": [-50, -100, 10, -3]}
    assert far(trained(mode, spans, **rare), 0, -60, 50, 0) == {"roll": pytest.approx(1568.6, rel=1e-3)}


def test_a_rare_pose_of_a_joint_that_moved_is_not_flagged():
    ranges = trained("QUANTILES", DEGREES, max=[400, -20, 90])
    assert (far(ranges, 400, -60, 50), far(ranges, 1750, -60, 50)) == ({}, {"pan": pytest.approx(3)})


@pytest.mark.parametrize("mode", MODES)
def test_a_joint_that_never_moved_gives_finite_figures_and_passes_at_its_own_reading(mode):
    ranges = trained(mode, DEGREES | {"roll": (12.3, 12.3), "padding": (0, 0)})
    assert far(ranges, 0, -60, 50, 12.3, 0) == {}
    assert 2 < far(ranges, 0, -60, 50, 3e38, 0)["roll"] < np.inf
    # Only a scaling makes much of a little jitter.
    assert list(far(ranges, 0, -60, 50, 12.4, 0)) == ([] if mode == "IDENTITY" else ["roll"])


def test_a_history_is_judged_by_its_furthest_tick():
    (outlier,) = trained("MIN_MAX", DEGREES).outliers(np.float32([[350, -60, 50], [550, -60, 50], [0, -60, 50]]))
    assert vars(outlier) == {"joint": "pan", "index": 0, "low": -50, "high": 50, "value": 550, "widths": 5}


@pytest.mark.parametrize("mode", MODES)
def test_identity_statistics_say_nothing_about_training(mode):
    ranges = trained(mode, {"pan": (-1, 1), "lift": (-1, 1)}, std=[1, 1])
    assert (far(ranges, 2048, -90), still(ranges)) == ({}, [])
    if mode != "MEAN_STD":
        assert far(trained(mode, {"pan": (-1, 1), "lift": (-1, 1)}, mean=None, std=None), 2048, -90) == {}


def test_only_joints_with_statistics_are_judged():
    bare = TrainingRange(Joints(size=2, names=None, scaling=Scaling.identity(2), statistics={}))
    assert (far(bare, 2048, -90), still(bare)) == ({}, [])
    scaling, figures = Scaling(mode="MEAN_STD", offset=[5, 0], scale=[2, 1]), {"mean": [5, 0], "std": [2, 1]}
    mixed = TrainingRange(Joints(size=2, names=None, scaling=scaling, statistics=figures))
    assert far(mixed, 89, 89) == {"joint 0": 10}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        (DEGREES, []),
        (DEGREES | {"roll": (1.5686, 1.5696), "flex": (-0.1, 0.1), "yaw": (0, 0)}, ["roll", "flex", "yaw"]),
        ({"pan": (-1, 1.2), "lift": (0, 2), "roll": (-0.0005, 0.0005), "flex": (0.2, 0.3)}, ["roll"]),
        ({"pan": (1000, 3000), "roll": (2046, 2050)}, ["roll"]),
        (DEGREES | {"gripper_m": (0, 0.04)}, []),
        (DEGREES | {"gripper": (35, 35.1)}, ["gripper"]),
        ({"left": (-50, 50), "a": (20, 20.1), "b": (-70, -69.9), "c": (-0.05, 0.05)}, ["a", "b", "c"]),
    ],
    ids=["all moved", "degrees", "radians", "ticks", "a gripper's own units", "a still gripper", "an idle arm"],
)
def test_still_joints_are_found_in_any_units(mode, spans, expected):
    assert still(trained(mode, spans)) == expected


def test_the_trained_policy_has_no_still_joint_and_its_real_states_pass():
    spec = open_bundle(SIM_POLICY["fp32"]).manifest.spec
    ranges, paths = TrainingRange(spec.state), (SIM_POLICY["fp32"].parent / "sim-calibration").glob("*.npz")
    assert still(ranges) == still(TrainingRange(spec.action)) == []
    assert [far(ranges, *read_policy_case(path).inputs[spec.state.name]) for path in paths] == [{}] * 64
