"""The thread that records. A worker only queues what it has; a slow or full disk costs recordings, never answers."""

import errno
import logging
import math
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

from taktd.engines.errors import ConfigError
from taktd.engines.kinds.policy.kind import Predict
from taktd.robots.errors import TaktdError
from taktd.robots.wire import Message
from taktd.runtime.recorder.entry import Entry, power_message
from taktd.runtime.recorder.ring import Ring
from taktd.runtime.recorder.segment import Segment
from taktd.runtime.scheduling.observers import RequestObserver, RequestRecord
from taktd.telemetry.monitor import Monitor

_log = logging.getLogger("taktd")

MAX_QUEUED_BYTES = 64 * 2**20
# The reply goes out first, and requests that come close together are written at once.
_GATHER_S = 0.02
_POWER_PERIOD_S, _SYNC_PERIOD_S, _RETRY_S, _CLOSING_S = 0.5, 2.0, 5.0, 5.0
_AWAKE_FOR_S = 3.0
_BATCH_BYTES = 2**22
_MISSES_SHOW_FOR_S = 60.0


class Recorder(RequestObserver):
    """Use it as a context manager."""

    def __init__(self, folder: Path, limit_bytes: int, monitor: Monitor) -> None:
        self._ring, self._monitor = Ring(folder, limit_bytes), monitor
        self._segment: Segment | None = None
        self._queue: deque[Entry] = deque()
        self._lock, self._woken, self._stopping = threading.Lock(), threading.Event(), False
        self._queued_bytes = self._recorded = self._missed = self._sequence = self._epoch_ns = 0
        self._stopped_by: str | None = None
        self._last_miss = "", -math.inf
        self._retry_s = self._active_s = self._power_s = self._synced_s = -math.inf
        self._thread = threading.Thread(target=self._run, name="taktd-recorder", daemon=True)

    def __enter__(self) -> "Recorder":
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
        """Any thread may call it, and none waits."""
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
            if self._segment:
                self._segment.close()
        except OSError as error:
            self._stop(error)
        self._ring.release()

    def _take_batch(self) -> list[Entry]:
        batch, size_bytes = [], 0
        while self._queue and size_bytes < min(_BATCH_BYTES, self._ring.segment_bytes // 4):
            batch.append(self._queue.popleft())
            size_bytes += batch[-1].size_bytes
        with self._lock:
            self._queued_bytes -= size_bytes
        return batch

    def _record(self, batch: list[Entry]) -> None:
        is_recorded = False
        if time.monotonic() >= self._retry_s and (batch or self._segment):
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
        if not batch and not (self._segment and self._segment.path.exists()):
            return
        segment = self._open_segment() if batch or not self._segment else self._segment
        for entry in batch:
            self._active_s, self._sequence = now_s, self._sequence + 1
            for topic, message in entry.as_messages().items():
                segment.add(topic, message, self._time_ns(entry.received_s), self._sequence)
        if now_s - self._power_s >= 0.9 * _POWER_PERIOD_S:
            self._power_s = now_s
            segment.add("/power", power_message(self._monitor.report()), self._time_ns(time.perf_counter()), 0)
        segment.commit()
        if now_s - self._synced_s >= _SYNC_PERIOD_S:
            self._synced_s = now_s
            segment.sync()

    def _open_segment(self) -> Segment:
        # The wall clock is only for Foxglove's time axis. Within a file it never jumps, and a jump begins a new one.
        epoch_ns = time.time_ns() - time.perf_counter_ns()
        if segment := self._segment:
            has_jumped = abs(epoch_ns - self._epoch_ns) > 10**9
            if segment.size_bytes < self._ring.segment_bytes and segment.path.exists() and not has_jumped:
                return segment
            segment.close()
        self._segment, self._epoch_ns = None, epoch_ns
        self._segment = self._ring.new_segment(self._time_ns(time.perf_counter()))
        return self._segment

    def _time_ns(self, perf_counter_s: float) -> int:
        return max(self._epoch_ns + round(perf_counter_s * 1e9), 0)

    def _stop(self, error: Exception) -> None:
        if self._segment:
            self._segment.abandon()
        self._segment, self._retry_s = None, time.monotonic() + _RETRY_S
        why = getattr(error, "strerror", None) or error
        self._stopped_by = f"recording into {self._ring.folder} has stopped: {why}. It goes on when that is mended"
        _log.warning("%s", self._stopped_by)

    def _miss(self, count: int, why: str | None = None) -> None:
        with self._lock:
            self._missed += count
        if why:
            self._last_miss = why, time.monotonic()
