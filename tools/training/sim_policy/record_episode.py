"""Records the episode that `taktd demo` replays where the simulator is missing: the expert lifting the puck."""

import json

import numpy as np
from PIL import Image

from taktd.robots.sim.graphics import require_simulator
from taktd.robots.sim.tasks import CAMERA, STATE, TASKS
from taktd.runtime.demo.scenarios import RECORDED_FRAMES, RECORDED_STATES


def main() -> None:
    require_simulator()
    from taktd.robots.sim.robot import SimRobot
    from tools.training.sim_policy.expert import expert_action

    observations, action, task = [], np.zeros(4), TASKS[3]
    with SimRobot() as robot:
        robot.reset(task, seed=3, disturbed=True)
        while not robot.succeeded:
            observations.append(robot.observe())
            robot.act(action := expert_action(robot.scene, task, action))
    strip = Image.fromarray(np.concatenate([observation[CAMERA] for observation in observations]))
    strip.save(RECORDED_FRAMES, quality=85, subsampling=0, optimize=True)
    states = [observation[STATE].astype(float).round(4).tolist() for observation in observations]
    RECORDED_STATES.write_text(json.dumps({"task": task.instruction, "states": states}) + "\n")


if __name__ == "__main__":
    main()
