"""The flight recorder, which writes what engines/verify/recording reads.

A worker only queues what it has, and the recorder's thread does the rest. So a slow or full disk costs recordings,
never answers.
"""

import contextlib
import errno
import logging
import math
import threading
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from foxglove_schemas_protobuf.CompressedImage_pb2 import CompressedImage
from foxglove_schemas_protobuf.RawImage_pb2 import RawImage

from taktd.engines.arrays import Floats
from taktd.engines.errors import ConfigError, InputError
from taktd.engines.kinds.inputs import as_frame, check_numbers
from taktd.engines.kinds.policy.kind import Predict
from taktd.engines.verify.recording import messages
from taktd.robots.errors import TaktdError
from taktd.robots.wire import Jpeg, Message, WireValue
from taktd.runtime.daemon.ring import ImageMessage, RecordingFile, RecordingRing
from taktd.runtime.scheduling.observers import RequestObserver, RequestRecord
from taktd.runtime.scheduling.requests import Request
from taktd.telemetry.monitor import Monitor

_log = logging.getLogger("taktd")

# For all that is not a camera of the model: a client could send any amount of it.
_INLINE_BYTES = 2**16
_MAX_NAME_CHARS, _MAX_TICKS = 256, 32
_MAX_NUMBERS = 2**18
_OVERHEAD_BYTES = 2**14


MAX_QUEUED_BYTES = 64 * 2**20
# The reply goes out first, and requests that come close together are written at once.
_GATHER_S = 0.02
_POWER_PERIOD_S, _SYNC_PERIOD_S, _RETRY_S, _CLOSING_S = 0.5, 2.0, 5.0, 5.0
_AWAKE_FOR_S = 3.0
_BATCH_BYTES = 2**22
_MISSES_SHOW_FOR_S = 60.0


@dataclass(frozen=True)
class Entry:
    """A finished request with its outcome, which waits to be recorded."""

    description: dict[str, Any]
    request: Request
    received_s: float
    """On the perf_counter clock."""
    outcome: Message | TaktdError

    @property
    def size_bytes(self) -> int:
        """About what it holds in memory."""
        texts = (len(text) for pair in self.request.task.inputs.items() for text in pair if isinstance(text, str))
        return _OVERHEAD_BYTES + self.request.size_bytes + sum(texts)

    def as_messages(self) -> dict[str, ImageMessage | messages.RecordedRequest]:
        """The recording's messages by topic, with the images first."""
        description, task, robot = self.description, self.request.task, self.request.robot
        assert isinstance(task, Predict)
        images, inputs = self._observation()
        state = next((entry for entry in description["inputs"] if entry["type"] == "vector"), None)
        sent_as = next((name for name in _names(state) if name in self.request.task.inputs), None) if state else None
        pose = _numbers(self.request.task.inputs[sent_as], 1, 2) if sent_as else None
        prefix, noise = _numbers(task.prefix, 2), _numbers(task.noise, 2, 3)
        request = messages.RecordedRequest(
            model=description["name"],
            **{key: description[key] for key in ("fingerprint", "backend", "precision", "emulated")},
            client=self.request.peer,
            robot=messages.Robot(**vars(robot)) if robot else None,
            made_up=bool(task.made_up),
            observation=inputs,
            state_name=sent_as,
            state=None if pose is None else np.atleast_2d(pose)[-1].tolist(),
            state_joints=state["joints"] if state else None,
            action_joints=description["outputs"][0]["joints"],
            noise_law=description["noise"]["law"],
            noise=None if noise is None else messages.Packed.of(noise),
            prefix=None if prefix is None else messages.rows_of(prefix),
            delay_rows=None if task.prefix is None else task.delay_rows,
            **self._ending(),
        )
        return {**images, f"/{description['name']}/request": request}

    def _observation(self) -> tuple[dict[str, ImageMessage], list[messages.Input]]:
        known = {name: entry for entry in self.description["inputs"] for name in _names(entry)}
        images, inputs, room_bytes = {}, [], _INLINE_BYTES
        # What the model reads has the first claim on the room.
        for name, value in sorted(self.request.task.inputs.items(), key=lambda item: item[0] not in known):
            fields: dict[str, Any] = {}
            if name in known and known[name]["type"] == "image" and (image := _image(name, value)) is not None:
                topic = f"/{self.description['name']}/{'jpeg' if isinstance(value, Jpeg) else 'image'}/{name}"
                images[topic], fields = (
                    image,
                    {
                        "topic": topic,
                        "ticks": len(value) if isinstance(value, np.ndarray) and value.ndim == 4 else None,
                    },
                )
            elif isinstance(value, str) and len(value) <= room_bytes:
                room_bytes, fields = room_bytes - len(value), {"text": value}
            elif isinstance(value, np.ndarray) and value.nbytes <= room_bytes:
                room_bytes, fields = room_bytes - value.nbytes, {"array": messages.Packed.of(value)}
            inputs.append(messages.Input(name=name[:_MAX_NAME_CHARS], **fields))
        return images, inputs

    def _ending(self) -> dict[str, Any]:
        if isinstance(outcome := self.outcome, TaktdError):
            return {"error": messages.Failure(code=outcome.code, message=str(outcome))}
        actions, timing = outcome.own_value("actions"), outcome.header["timing"]
        stages = [messages.StageTime(name=name, ms=ms) for name, ms in timing["stages_ms"].items()]
        return {
            "actions": messages.rows_of(np.asarray(actions)),
            "timing": messages.RecordedTiming(**timing, stages=stages),
        }


class FlightRecorder(RequestObserver):
    """A thread that writes policy requests and power readings to disk. Use it as a context manager."""

    def __init__(self, folder: Path, limit_bytes: int, monitor: Monitor) -> None:
        self._ring, self._monitor = RecordingRing(folder, limit_bytes), monitor
        self._file: RecordingFile | None = None
        self._queue: deque[Entry] = deque()
        self._lock, self._woken, self._stopping = threading.Lock(), threading.Event(), False
        self._queued_bytes = self._recorded = self._missed = self._sequence = self._epoch_ns = 0
        self._stopped_by: str | None = None
        self._last_miss = "", -math.inf
        self._retry_s = self._active_s = self._power_s = self._synced_s = -math.inf
        self._thread = threading.Thread(target=self._run, name="taktd-recorder", daemon=True)

    def __enter__(self) -> "FlightRecorder":
        try:
            self._ring.claim()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                problem = f"cannot record into {self._ring.folder}: {error.strerror}"
                raise ConfigError(f"{problem}. Choose a folder that the daemon may write, with --record.") from error
            self._stop(error)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping = True
        self._woken.set()
        self._thread.join(_CLOSING_S)

    def replied(self, record: RequestRecord, outcome: Message | TaktdError) -> None:
        # A flood of requests that never ran would push the robot's own out of the ring.
        is_a_robots = record.request.robot and isinstance(outcome, TaktdError) and outcome.code == "expired"
        if isinstance(record.request.task, Predict) and (record.steps_done or is_a_robots):
            self.offer(Entry(record.model.description, record.request, record.received_s, outcome))

    def offer(self, entry: Entry) -> None:
        """Queues an entry, or counts it as missed. Any thread may call it, and none waits."""
        size_bytes = entry.size_bytes
        if size_bytes > self._ring.limit_bytes // 3:
            self._miss(1, "a request is larger than a third of record_limit_mb")
        elif self._queue and self._queued_bytes + size_bytes > MAX_QUEUED_BYTES:
            self._miss(1, "the disk is too slow")
        else:
            with self._lock:
                self._queued_bytes += size_bytes
            self._queue.append(entry)
            self._woken.set()

    def health(self) -> dict[str, Any]:
        why, when_s = self._last_miss
        problem = f"the recorder misses requests: {why}" if time.monotonic() - when_s < _MISSES_SHOW_FOR_S else None
        return {
            "folder": str(self._ring.folder),
            "recording": self._stopped_by is None,
            "problem": self._stopped_by or problem,
            "recorded": self._recorded,
            "missed": self._missed,
            "size_bytes": self._ring.size_bytes,
            "limit_bytes": self._ring.limit_bytes,
        }

    def _run(self) -> None:
        try:
            self._ring.mend_last()
        except OSError as error:
            _log.warning("cannot mend the last recording: %s", error)
        while self._queue or not self._stopping:
            is_awake = time.monotonic() - self._active_s < _AWAKE_FOR_S
            if not self._queue and self._woken.wait(_POWER_PERIOD_S if is_awake else None):
                time.sleep(_GATHER_S)
            self._woken.clear()
            self._record(self._take_batch())
        try:
            if self._file:
                self._file.close()
        except OSError as error:
            self._stop(error)
        self._ring.release()

    def _take_batch(self) -> list[Entry]:
        batch, size_bytes = [], 0
        while self._queue and size_bytes < min(_BATCH_BYTES, self._ring.file_bytes // 4):
            batch.append(self._queue.popleft())
            size_bytes += batch[-1].size_bytes
        with self._lock:
            self._queued_bytes -= size_bytes
        return batch

    def _record(self, batch: list[Entry]) -> None:
        is_recorded = False
        if time.monotonic() >= self._retry_s and (batch or self._file):
            try:
                self._write(batch)
                is_recorded = True
            except (OSError, ConfigError) as error:
                self._stop(error)
            except Exception as error:  # The next request may well be recordable.
                _log.exception("unexpected failure in the recorder")
                self._stop(error)
        if not is_recorded:
            self._miss(len(batch))
        elif batch:
            self._recorded += len(batch)
            if self._stopped_by:
                _log.warning("recording again")
            self._stopped_by = None

    def _write(self, batch: list[Entry]) -> None:
        now_s = time.monotonic()
        if not batch and not (self._file and self._file.path.exists()):
            return
        file = self._open_file() if batch or not self._file else self._file
        for entry in batch:
            self._active_s, self._sequence = now_s, self._sequence + 1
            for topic, message in entry.as_messages().items():
                file.add(topic, message, self._time_ns(entry.received_s), self._sequence)
        if now_s - self._power_s >= 0.9 * _POWER_PERIOD_S:
            self._power_s = now_s
            file.add("/power", _power_message(self._monitor.report()), self._time_ns(time.perf_counter()), 0)
        file.commit()
        if now_s - self._synced_s >= _SYNC_PERIOD_S:
            self._synced_s = now_s
            file.sync()

    def _open_file(self) -> RecordingFile:
        # The wall clock is only for Foxglove's time axis. Within a file it never jumps, and a jump begins a new one.
        epoch_ns = time.time_ns() - time.perf_counter_ns()
        if file := self._file:
            has_jumped = abs(epoch_ns - self._epoch_ns) > 10**9
            if file.size_bytes < self._ring.file_bytes and file.path.exists() and not has_jumped:
                return file
            file.close()
        self._file, self._epoch_ns = None, epoch_ns
        self._file = self._ring.new_file(self._time_ns(time.perf_counter()))
        return self._file

    def _time_ns(self, perf_counter_s: float) -> int:
        return max(self._epoch_ns + round(perf_counter_s * 1e9), 0)

    def _stop(self, error: Exception) -> None:
        if self._file:
            self._file.abandon()
        self._file, self._retry_s = None, time.monotonic() + _RETRY_S
        why = getattr(error, "strerror", None) or error
        self._stopped_by = f"recording into {self._ring.folder} has stopped: {why}. It goes on when that is mended"
        _log.warning("%s", self._stopped_by)

    def _miss(self, count: int, why: str | None = None) -> None:
        with self._lock:
            self._missed += count
        if why:
            self._last_miss = why, time.monotonic()


def _power_message(report: dict[str, Any]) -> messages.Power:
    widest = report["bridged"] or report["measured"] or {}
    return messages.Power(
        total_w=report["total_w"],
        boundary=widest.get("boundary"),
        origin=widest.get("origin"),
        reason=report["reason"],
        domains=[messages.Domain(**domain) for domain in report["domains"] if domain["watts"] is not None],
        throttling=report["conditions"]["throttling"],
    )


def _names(entry: dict[str, Any]) -> list[str]:
    return [entry["name"], *entry["aliases"]]


def _numbers(value: object, *axes: int) -> Floats | None:
    """The numbers as the model took them, or None for what it would have refused."""
    if isinstance(value, np.ndarray) and value.ndim in axes and 0 < value.size <= _MAX_NUMBERS:
        with contextlib.suppress(InputError):
            return check_numbers("", value, value.shape)
    return None


def _image(name: str, value: WireValue) -> ImageMessage | None:
    if isinstance(value, Jpeg):
        return CompressedImage(frame_id=name, format="jpeg", data=bytes(value.data))
    if isinstance(value, np.ndarray):
        with contextlib.suppress(InputError):
            ticks = value if value.ndim == 4 and 0 < len(value) <= _MAX_TICKS else [value]
            height, width, _ = (frame := np.concatenate([as_frame(name, tick) for tick in ticks])).shape
            layout = {"height": height, "width": width, "step": 3 * width}
            return RawImage(frame_id=name, encoding="rgb8", data=frame.tobytes(), **layout)
    return None
