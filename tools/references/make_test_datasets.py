"""Writes a tiny dataset with LeRobot's own recorder, and what LeRobot then reads from it.

    make_test_datasets.py tests/data/datasets/v3    with lerobot[dataset] 0.6.1
    make_test_datasets.py tests/data/datasets/v2    with lerobot 0.3.3, for version 2.1, and its torchvision

One camera is an AV1 video and the other is PNG images. `lerobot.json` has each row, with a hash for each frame.
"""

import hashlib
import json
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

JOINTS = ["pan", "lift", "elbow", "flex", "roll", "grip"]
TOP, WRIST, STATE = "observation.images.top", "observation.images.wrist", "observation.state"
TASKS = ["open the drawer", "pick up the bowl"]
EPISODES, HEIGHT, WIDTH = 7, 48, 64


def frame(episode: int, row: int, camera: int) -> np.ndarray:
    """A square that moves with each row, on a colour that changes with each episode."""
    image = np.full((HEIGHT, WIDTH, 3), (40 + 25 * episode, 200 - 90 * camera, 90), np.uint8)
    image[8 + 2 * episode : 24 + 2 * episode, 4 * row : 4 * row + 14] = (240, 30 * camera, 20)
    return image


def record(folder: Path) -> None:
    picture = {"shape": (HEIGHT, WIDTH, 3), "names": ["height", "width", "channels"]}
    joints = {"dtype": "float32", "shape": (6,), "names": JOINTS}
    features = {TOP: picture | {"dtype": "video"}, WRIST: picture | {"dtype": "image"}, STATE: joints, "action": joints}
    dataset, is_v2 = LeRobotDataset.create("test/tiny", 30, features, root=folder), version("lerobot") < "0.4"
    if not is_v2:  # So that episodes share files, and there are several.
        dataset.meta.update_chunk_settings(data_files_size_in_mb=0.03, video_files_size_in_mb=0.005)
    for episode in range(EPISODES):
        for row in range(6 + episode):
            state = np.float32(20 * np.sin(0.2 * row + episode + np.arange(6)))
            values = {TOP: frame(episode, row, 0), WRIST: frame(episode, row, 1), STATE: state, "action": state + 1}
            task = TASKS[episode % 2]
            dataset.add_frame(values, task) if is_v2 else dataset.add_frame(values | {"task": task})
        dataset.save_episode()
    if not is_v2:
        dataset.finalize()


def as_read(item: dict) -> dict:
    frames = {name: (item[name] * 255).round().byte().permute(1, 2, 0).numpy() for name in (TOP, WRIST)}
    numbers = {name: item[name].tolist() for name in ("episode_index", "frame_index", STATE, "action")}
    return (
        numbers | {"task": item["task"]} | {k: hashlib.sha256(v.tobytes()).hexdigest()[:12] for k, v in frames.items()}
    )


def main() -> None:
    shutil.rmtree(folder := Path(sys.argv[1]), ignore_errors=True)
    record(folder)
    shutil.rmtree(folder / "images", ignore_errors=True)
    dataset = LeRobotDataset("test/tiny", root=folder, video_backend="pyav")
    (folder / "lerobot.json").write_text(json.dumps([as_read(dataset[index]) for index in range(len(dataset))]))


if __name__ == "__main__":
    main()
