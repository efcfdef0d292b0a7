"""The simulated robot."""

import numpy as np
import pytest

from taktd.robots.sim.tasks import CAMERA, STATE, TASKS, twin_of


@pytest.fixture(scope="module")
def robot(simulator):
    from taktd.robots.sim.robot import SimRobot

    with SimRobot() as running:
        yield running


@pytest.mark.parametrize("task", TASKS)
def test_only_the_instruction_tells_a_task_from_its_twin(robot, task):
    seen = []
    for which, seed in [(task, 5), (twin_of(task), 5), (task, 6)]:
        robot.reset(which, seed)
        seen.append(robot.observe())
        assert not robot.succeeded
    first, twin, other_layout = seen
    assert first["task"] != twin["task"]
    np.testing.assert_array_equal(first[CAMERA], twin[CAMERA])
    assert np.abs(first[CAMERA].astype(int) - other_layout[CAMERA]).max() > 50
    np.testing.assert_array_equal(first[STATE], other_layout[STATE])  # The state says nothing of the objects.


def test_the_arm_moves_as_in_metaworlds_own_environment(robot):
    import metaworld

    benchmark = metaworld.MT1("push-v3", seed=0)
    environment = benchmark.train_classes["push-v3"]()
    environment.hand_init_pos = np.array([0, 0.55, 0.25])
    environment.set_task(benchmark.train_tasks[0])
    environment.reset()
    robot.reset(TASKS[2], seed=0)
    for action in np.repeat(np.random.default_rng(0).uniform(-0.6, 0.6, (6, 4)), 8, axis=0):
        expected = environment.step(action)[0]
        robot.act([*(0.8 * action[:3]), (1 - action[3]) / 2])
        np.testing.assert_allclose(robot.read_state()[:4], expected[:4], atol=1e-3)


@pytest.mark.parametrize("task", TASKS[::2])
@pytest.mark.parametrize("disturbed", [False, True])
def test_a_disturbed_scene_moves_the_object_once_as_the_hand_arrives(robot, task, disturbed):
    robot.reset(task, seed=1, disturbed=disturbed)
    places, above = [], robot.scene.grip_point + np.array([0, 0, 0.1])
    for _ in range(80):
        robot.act([*(4 * (above - robot.scene.hand)), 1])
        places.append(robot.scene.object)
    jumps = np.linalg.norm(np.diff(places, axis=0), axis=1)
    assert [jump >= 0.08 for jump in jumps if jump > 0.01] == [True] * disturbed
