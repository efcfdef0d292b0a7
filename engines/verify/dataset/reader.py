"""A dataset's episodes, rows and frames. Only the files, row groups and video frames that are asked for are read."""

import io
import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from taktd.engines.arrays import Array, Frame
from taktd.engines.errors import CaseError, CheckpointError
from taktd.engines.repository import Repository
from taktd.engines.verify.dataset.info import INFO, read_info

_REPAIR = "Copy or download the dataset again."
# A relative path with plain fields. Anything else in a template could reach outside the dataset.
_TEMPLATE = re.compile(r"(?!/)(?!.*\.\.)(?:[\w./-]|\{\w+(?::0\dd)?\})+")
_EPISODE_FILE = "meta/episodes/chunk-{:03d}/file-{:03d}.parquet"
_OPEN_FILES, _IMAGES_AT_ONCE, _BUFFER_BYTES = 6, 16, 2**20
_DAMAGE = (pa.ArrowException, av.FFmpegError, OSError, ValueError, LookupError, TypeError, Image.DecompressionBombError)


@dataclass(frozen=True)
class Episode:
    """One demonstration, and where its rows and videos are."""

    index: int
    length: int
    task: str
    """The first, if it has several."""
    place: dict[str, Any]
    """Its line of the dataset's table of episodes."""


class _Rows:
    """A parquet file of rows, with the episodes that each of its row groups may hold by its statistics."""

    def __init__(self, path: Path) -> None:
        self.file = file = pq.ParquetFile(path, buffer_size=_BUFFER_BYTES)
        column = [leaf.path.partition(".")[0] for leaf in file.schema].index("episode_index")
        known = (file.metadata.row_group(index).column(column).statistics for index in range(file.num_row_groups))
        self._spans = [(each.min, each.max) if each and each.has_min_max else (0, math.inf) for each in known]

    def groups_of(self, episode: Episode) -> list[int]:
        return [index for index, (first, last) in enumerate(self._spans) if first <= episode.index <= last]


class Dataset:
    """A LeRobotDataset of version 2 or 3, in a folder or on Hugging Face."""

    def __init__(self, files: Repository) -> None:
        self.name, self._files = files.name, files
        try:
            self.info = read_info(files)
        except CheckpointError as cause:
            raise CaseError(str(cause)) from cause
        self._is_v3 = (version := str(self.info.codebase_version)).startswith("v3.")
        if not (self._is_v3 or version.startswith("v2.")):
            raise CaseError(
                f"{self.name} has the format {version:.20}, and taktd reads v2 and v3. Convert it in LeRobot."
            )
        self._rows = lru_cache(_OPEN_FILES)(_Rows)
        self._video = lru_cache(_OPEN_FILES)(lambda path: av.open(str(path), format="mp4"))
        with self._reading("meta/tasks.parquet" if self._is_v3 else "meta/tasks.jsonl") as path:
            self._tasks = _tasks_in(path)
        self.episodes = [episode for episode in self._episodes() if episode.length]
        if not self.episodes:
            raise CaseError(f"{self.name} has no episodes. If it is still being recorded, finish that first.")

    def columns(self, episode: Episode, names: Sequence[str]) -> dict[str, Array]:
        """Those features of all the episode's rows, each as (rows, values)."""
        with self._reading(self._data_file(episode)) as path:
            file, groups = self._rows(path).file, self._rows(path).groups_of(episode)
            table = file.read_row_groups(groups, list({"episode_index", *names}), use_threads=False)
            table = table.filter(np.ravel(table["episode_index"].to_pylist()) == episode.index)
            if len(table) != episode.length:
                raise ValueError(f"it has {len(table)} rows of episode {episode.index}, not {episode.length}")
            return {name: np.array(table[name].to_pylist()).reshape(len(table), -1) for name in names}

    def task(self, task_index: int) -> str:
        if task_index not in self._tasks:
            raise CaseError(f"{self.name} has no task with the index {task_index}. {_REPAIR}")
        return self._tasks[task_index]

    def frames(self, episode: Episode, camera: str, rows: Sequence[int], times_s: Sequence[float]) -> list[Frame]:
        """The camera's frames at those rows of the episode, which are in order and have those timestamps."""
        if self.info.features[camera].dtype == "image":
            with self._reading(self._data_file(episode)) as path:
                return self._images(self._rows(path), episode, camera, rows)
        prefix = f"videos/{camera}/"
        with self._reading(self._file(self.info.video_path, episode, prefix, video_key=camera)) as path:
            start_s = episode.place[f"{prefix}from_timestamp"] if self._is_v3 else 0.0
            return _decoded(self._video(path), [start_s + time_s for time_s in times_s], 0.5 / self.info.fps)

    def _episodes(self) -> Iterator[Episode]:
        if not self._is_v3:
            with self._reading("meta/episodes.jsonl") as path:
                yield from map(_episode, _lines_of(path))
            return
        # A repository on Hugging Face is not listed, so the files are taken in their order until all are found.
        number = found = 0
        while found < (self.info.total_episodes or 0):
            with self._reading(_EPISODE_FILE.format(*divmod(number, self.info.chunks_size or 1000))) as path:
                file = pq.ParquetFile(path)
                wanted = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
                yield from map(_episode, file.read(wanted, use_threads=False).to_pylist())
            number, found = number + 1, found + file.metadata.num_rows

    def _images(self, table: _Rows, episode: Episode, camera: str, rows: Sequence[int]) -> list[Frame]:
        file, groups = table.file, table.groups_of(episode)
        owners = np.ravel(file.read_row_groups(groups, ["episode_index"])["episode_index"].to_pylist())
        places, first = np.flatnonzero(owners == episode.index)[list(rows)].tolist(), 0
        cells: dict[int, Any] = {}
        for batch in file.iter_batches(_IMAGES_AT_ONCE, groups, [camera], use_threads=False):
            cells |= {place: batch[0][place - first].as_py() for place in places if 0 <= place - first < len(batch)}
            if (first := first + len(batch)) > places[-1]:
                break
        pictures = (Image.open(io.BytesIO(cells[place]["bytes"]), formats=("PNG", "JPEG")) for place in places)
        return [np.asarray(picture.convert("RGB")) for picture in pictures]

    def _data_file(self, episode: Episode) -> str:
        return self._file(self.info.data_path, episode, "data/")

    def _file(self, template: str | None, episode: Episode, prefix: str, **fields: object) -> str:
        fields |= {key: episode.place.get(prefix + key) for key in ("chunk_index", "file_index")}
        fields |= {"episode_index": episode.index, "episode_chunk": episode.index // (self.info.chunks_size or 1000)}
        try:
            if not (
                _TEMPLATE.fullmatch(template or "") and _TEMPLATE.fullmatch(name := str(template).format(**fields))
            ):
                raise ValueError("it is no path inside the dataset")
        except (LookupError, TypeError, ValueError) as cause:
            raise CaseError(f"{self.name}/{INFO}: cannot use the path {template!r:.120}: {cause}. {_REPAIR}") from cause
        return name

    @contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        """The file's local path. Any error in the block is put down to that file."""
        try:
            path = self._files.find(name)
        except CheckpointError as cause:
            raise CaseError(str(cause)) from cause
        if path is None:
            raise CaseError(f"{self.name} lacks {name}. {_REPAIR}")
        try:
            yield path
        except _DAMAGE as cause:
            raise CaseError(f"{self.name}/{name} is damaged or cut short: {cause!s:.200}. {_REPAIR}") from cause


def _episode(line: dict[str, Any]) -> Episode:
    return Episode(int(line["episode_index"]), int(line["length"]), str(next(iter(line["tasks"] or ()), "")), line)


def _lines_of(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def _tasks_in(path: Path) -> dict[int, str]:
    lines = pq.read_table(path).to_pylist() if path.suffix == ".parquet" else _lines_of(path)
    # Where the text is an index without a name, pandas has given it one.
    return {line["task_index"]: line["task" if "task" in line else "__index_level_0__"] for line in lines}


def _decoded(container: Any, times_s: Sequence[float], tolerance_s: float) -> list[Frame]:
    """The frame at each time, decoded from the keyframe before the first."""
    stream, found = container.streams.video[0], dict[float, Frame]()
    container.seek(max(int((times_s[0] - tolerance_s) / stream.time_base), 0), stream=stream)
    for frame in container.decode(stream):
        if near := [time_s for time_s in times_s if frame.time is not None and abs(frame.time - time_s) < tolerance_s]:
            found |= dict.fromkeys(near, frame.to_ndarray(format="rgb24"))
        if frame.time is not None and frame.time > times_s[-1] - tolerance_s:
            break
    if missing := [time_s for time_s in times_s if time_s not in found]:
        raise ValueError(f"it has no frame at {missing[0]:.3f} s")
    return [found[time_s] for time_s in times_s]
