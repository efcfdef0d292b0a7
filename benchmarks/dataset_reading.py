"""The time and the memory that reading 64 observations takes, from a dataset and from one ten times as long.

    python benchmarks/dataset_reading.py [--episodes N]

Both are of version 3, with one AV1 camera and one of PNG images, and all their episodes share one file of each sort,
as LeRobot has them up to 100 or 200 MB. Each reading is a process of its own, and the two lengths take turns.
"""

import argparse
import io
import json
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from taktd.engines.kinds.images import tabletop
from taktd.engines.kinds.inputs import ImageSize
from taktd.engines.repository import Repository
from taktd.engines.verify.dataset.reader import Dataset

FPS, ROWS, SIZE = 30, 150, ImageSize(height=96, width=128)
VIDEO, IMAGES = "observation.images.top", "observation.images.wrist"
OBSERVATIONS, EPISODES_READ, ROUNDS = 64, 32, 5


def write_clip(frames: list[np.ndarray], path: Path) -> None:
    with av.open(path, "w") as container:
        stream = container.add_stream("libsvtav1", FPS, options={"g": "2", "crf": "30", "preset": "12"})
        stream.height, stream.width = SIZE.height, SIZE.width
        for frame in [*(av.VideoFrame.from_ndarray(frame, "rgb24") for frame in frames), None]:
            container.mux(stream.encode(frame))


def write_dataset(folder: Path, episodes: int, frames: list[np.ndarray], clip: Path) -> None:
    """The same episode over and over, which costs a reader as much as different ones."""
    (folder / "meta/episodes/chunk-000").mkdir(parents=True)
    pictures = []
    for frame in frames:
        Image.fromarray(frame).save(png := io.BytesIO(), "PNG")
        pictures.append({"bytes": png.getvalue()})
    rows = pa.table({"timestamp": np.float32(np.arange(ROWS) / FPS), IMAGES: pictures})
    rows = rows.append_column("episode_index", pa.array([0] * ROWS))
    with pq.ParquetWriter(folder / "data.parquet", rows.schema) as writer:
        for episode in range(episodes):
            writer.write_table(rows.set_column(2, "episode_index", pa.array([episode] * ROWS)))
    with av.open(folder / "video.mp4", "w") as joined:
        stream = None
        for episode in range(episodes):
            with av.open(clip) as source:
                stream = stream or joined.add_stream_from_template(source.streams.video[0], opaque=True)
                for packet in (packet for packet in source.demux() if packet.dts is not None):
                    shift = int(Fraction(episode * ROWS, FPS) / packet.time_base)
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    joined.mux(packet)
    lines = [
        {
            "episode_index": index,
            "length": ROWS,
            "tasks": ["tidy"],
            f"videos/{VIDEO}/from_timestamp": index * ROWS / FPS,
        }
        for index in range(episodes)
    ]
    pq.write_table(pa.Table.from_pylist(lines), folder / "meta/episodes/chunk-000/file-000.parquet")
    pq.write_table(pa.table({"task_index": [0], "task": ["tidy"]}), folder / "meta/tasks.parquet")
    shape = [SIZE.height, SIZE.width, 3]
    features = {VIDEO: {"dtype": "video", "shape": shape}, IMAGES: {"dtype": "image", "shape": shape}}
    info = {"codebase_version": "v3.0", "fps": FPS, "total_episodes": episodes, "features": features}
    (folder / "meta/info.json").write_text(json.dumps(info | {"data_path": "data.parquet", "video_path": "video.mp4"}))


def read(folder: Path) -> tuple[float, float]:
    """Seconds of CPU time, and the process's peak in MB."""
    started_s, rng = time.process_time(), np.random.default_rng(0)
    dataset = Dataset(Repository(str(folder)))
    episodes, kept = rng.choice(len(dataset.episodes), EPISODES_READ, replace=False), []
    for number in range(OBSERVATIONS):
        episode, row = dataset.episodes[episodes[number % EPISODES_READ]], int(rng.integers(ROWS))
        time_s = float(dataset.columns(episode, ["timestamp"])["timestamp"][row, 0])
        kept += [dataset.frames(episode, camera, [row], [time_s]) for camera in (VIDEO, IMAGES)]
    took_s = time.process_time() - started_s
    return took_s, int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--episodes", type=int, default=40, help="of the shorter one; at least 32")
    counts = (short := parser.parse_args().episodes), 10 * short
    scene = tabletop(np.random.default_rng(0), SIZE) // 16 * 16
    frames = [np.roll(scene, row, 1) for row in range(ROWS)]
    with tempfile.TemporaryDirectory() as scratch:
        write_clip(frames, clip := Path(scratch, "clip.mp4"))
        results: dict[int, list[tuple[float, float]]] = {count: [] for count in counts}
        for count in counts:
            write_dataset(Path(scratch, str(count)), count, frames, clip)
        for count in counts * ROUNDS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results[count].append(process.submit(read, Path(scratch, str(count))).result())
    medians = [[statistics.median(column) for column in zip(*results[count], strict=True)] for count in counts]
    for count, (seconds, megabytes) in zip(counts, medians, strict=True):
        print(f"{count * ROWS:,} frames: {seconds:.2f} s of CPU time, {megabytes:.0f} MB at most")
    print("Ratios: {:.2f} in time, {:.2f} in memory".format(*np.divide(medians[1], medians[0])))


if __name__ == "__main__":
    main()
