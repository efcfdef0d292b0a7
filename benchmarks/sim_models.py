"""The built-in segmenter and world model on unseen episodes, through the daemon. All of it is simulated.

python -m benchmarks.sim_models [segmenter] [speed] [prediction] [surprise]
"""

import argparse
import os
import time
from collections import defaultdict

import numpy as np

from taktd.robots import Client
from taktd.robots.control.surprise import Stretch, WorldFacts
from taktd.robots.sim.graphics import require_simulator
from taktd.robots.sim.tasks import CAMERA, FRAME_PX, HZ, LABELS
from taktd.runtime.evaluation.episodes import Cell, bind_to_simulator, run_episode
from taktd.runtime.launch import launch_daemon

require_simulator()

from taktd.robots.sim.robot import SimRobot  # noqa: E402

_LARGE_PX, _AHEAD_TICKS, _TIMED_FRAMES, _ROUNDS = 256, 8, 500, 9


class Recorder(SimRobot):
    """Keeps what is seen and done on every tick of an episode, and when the object was moved."""

    def reset(self, *arguments, **options) -> None:
        super().reset(*arguments, **options)
        self.seen, self.actions, self.moved_at = [], [], None

    def act(self, action) -> None:
        self.seen.append(self.observe())
        self.actions.append(action)
        was_due = self._disturbance_due
        super().act(action)
        if was_due and not self._disturbance_due:
            self.moved_at = len(self.actions)


def played(robot: Recorder, client: Client, scene: str, episodes: int):
    """The built-in policy drives, with its chunks 4 ticks late."""
    description = client.describe_model()
    for seed in range(episodes):
        run_episode(robot, client, description, Cell(description["name"], "fp32", scene, "none", "rtc", 8, 4), seed)
        yield seed


def segmenter(client: Client, episodes: int) -> None:
    dice: dict[tuple[int, str], list[float]] = defaultdict(list)
    with Recorder() as robot:
        plays = [(robot.task, seed, list(robot.actions)) for seed in played(robot, client, "static", episodes // 2)]
    for size_px in (FRAME_PX, _LARGE_PX):
        with SimRobot(size_px) as robot:
            for task, seed, actions in plays:
                robot.reset(task, seed)
                for tick, action in enumerate(actions):
                    if tick % 10 == 0:
                        frame, truth = robot.observe()[CAMERA], robot.labels()
                        masks = client.segment(frame)
                        for index, label in list(enumerate(LABELS))[1:]:
                            found, wanted = mask.pixels if (mask := masks.labelled(label)) else False, truth == index
                            if total := np.sum(found) + wanted.sum():  # A label that is found in error scores 0.
                                dice[size_px, label].append(2 * np.sum(found & wanted) / total)
                    robot.act(action)
        means = {label: np.mean(values) for (size, label), values in dice.items() if size == size_px}
        each = ", ".join(f"{label} {mean:.3f}" for label, mean in means.items())
        print(f"{size_px} px, {len(dice[size_px, 'gripper'])} frames: Dice {np.mean([*means.values()]):.3f} ({each})")


def speed(client: Client, _: int) -> None:
    with SimRobot(_LARGE_PX) as robot:
        frame, rates = robot.observe()[CAMERA], []
    for _ in range(_ROUNDS):
        started_s = time.perf_counter()
        for _ in range(_TIMED_FRAMES):
            client.segment(frame)
        rates.append(_TIMED_FRAMES / (time.perf_counter() - started_s))
    slowest, median, fastest = np.percentile(rates, [0, 50, 100])
    print(f"{median:.0f} frames/s ({slowest:.0f} to {fastest:.0f}), with the client and the daemon on one core")


def prediction(client: Client, episodes: int) -> None:
    rng, errors, windows = np.random.default_rng(0), defaultdict(list), []
    with Recorder() as robot:
        for _ in played(robot, client, "static", episodes):
            for tick in range(4, len(robot.seen) - _AHEAD_TICKS, _AHEAD_TICKS):
                windows.append(
                    (
                        robot.seen[tick],
                        np.array(robot.actions[tick : tick + _AHEAD_TICKS]),
                        robot.seen[tick + _AHEAD_TICKS],
                    )
                )
    for before, actions, after in windows:
        others = windows[rng.integers(len(windows))][1]
        imagined, seen = client.imagine(before, [actions, others]), client.encode(after)
        right, wrong = client.decode(imagined.latents[:, -1]).frames
        frames = {
            "right actions": right,
            "other actions": wrong,
            "last frame": before[CAMERA],
            "reconstruction": client.decode(seen).frames,
        }
        latents = [*imagined.latents[:, -1], client.encode(before).latent, seen.latent]
        for (name, frame), latent in zip(frames.items(), latents, strict=True):
            errors[name].append(
                [np.mean((frame - np.float32(after[CAMERA])) ** 2), np.mean((latent - seen.latent) ** 2)]
            )
    print(f"{len(windows)} predictions, {_AHEAD_TICKS} steps ahead")
    baseline = np.mean(errors["last frame"], 0)
    for name, values in errors.items():
        (pixels, _), (pixel_share, latent_share) = np.mean(values, 0), np.mean(values, 0) / baseline
        print(f"{name}: pixel MSE {pixels:.1f}, {pixel_share:.2f} of repeating; latent MSE {latent_share:.3f}")


def surprise(client: Client, episodes: int) -> None:
    world = WorldFacts.read(client.describe_model("sim-world"), bind_to_simulator(client.describe_model()), None)
    for scene in ("static", "disturbed"):
        caught, alarms, alarmed_episodes = [], [], 0
        with Recorder() as robot:
            for _ in played(robot, client, scene, episodes):
                before = sum(alarms)
                for start in range(0, len(robot.seen) - world.steps, world.steps):
                    end = start + world.steps
                    stretch = Stretch(robot.seen[start], np.array(robot.actions[start:end]), robot.seen[end], end / HZ)
                    holds_move = robot.moved_at is not None and start < robot.moved_at <= end
                    (caught if holds_move else alarms).append(stretch.surprise(client, world) > world.threshold)
                alarmed_episodes += sum(alarms) > before
        print(
            f"{scene}: {sum(caught)} of {len(caught)} moves caught; {sum(alarms)} false alarms in {len(alarms)} other "
            f"stretches ({np.mean(alarms):.2%}), in {alarmed_episodes} of {episodes} episodes"
        )


def main() -> None:
    parts = {part.__name__: part for part in (segmenter, speed, prediction, surprise)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--episodes", type=int, default=200)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with launch_daemon(["--backend=cpu", "--threads=1"]) as daemon, Client(daemon.endpoint) as client:
        for name in arguments.parts:
            parts[name](client, arguments.episodes)


if __name__ == "__main__":
    main()
