"""Every decision of chunked control. Each tick: `receive` what has come, `observe`, then take the `command`."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from taktd.robots.control.binding import Binding
from taktd.robots.control.command import Command, Hold
from taktd.robots.control.governor import Governor
from taktd.robots.control.holds import STARVED, WAITING, Break, Holds, hold_for
from taktd.robots.control.latency import LatencyEstimate
from taktd.robots.control.modes import Mode
from taktd.robots.control.pacing import Throttle
from taktd.robots.control.plan import Plan
from taktd.robots.control.record import Exchange, Record
from taktd.robots.errors import TaktdError, failure
from taktd.robots.results.chunk import Chunk
from taktd.robots.wire import shown

# A chunk is asked for while twice its latency is still queued, and at least this much more than its latency.
_SPARE_S = 0.15
_RETRY_AFTER_S = 0.1
_RAMP_S = 0.2
# After a longer gap between steps, the robot has coasted or stopped, and the queued rows no longer fit.
STALL_S = 0.25
# Guided rows beyond the delay. More make seams smoother, and the policy slower to react; docs/simulation.md.
_SOFT_GUIDED_ROWS = 3


@dataclass(frozen=True)
class Settings:
    mode: Mode
    horizon: int | None = None
    """Rows to play from one observation before taking the next. None is the bundle's `execute_rows`."""
    max_hold_s: float = 1.0
    auto_resume: bool = False
    timeout_s: float = 10.0
    failover_s: float = 0.0
    """How long the client may take to give up a silent daemon. Chunks are asked for that much earlier."""


@dataclass(frozen=True)
class Request:
    id: int
    prefix: np.ndarray | None
    delay_rows: int


@dataclass
class _InFlight:
    id: int
    sent_s: float
    captured_s: float
    played: int
    anchor: np.ndarray
    wanted: bool = True


class ControlLoop:
    """One request is in flight at a time: with more, each would only wait behind the others."""

    def __init__(self, binding: Binding, settings: Settings, latency: LatencyEstimate) -> None:
        self.settings, self.latency, self.record = settings, latency, Record()
        self.holds = Holds(settings.max_hold_s, settings.auto_resume)
        self._ids = itertools.count(1)
        self._in_flight: _InFlight | None = None
        self._governor: Governor | None = None
        self._plan = Plan(settings.mode, binding.joints.is_gripper)
        self._throttle = Throttle(binding.hz)
        self._pose = np.full(len(binding.joints.names), np.nan)
        self._captured_s = self._retry_s = self._asked_s = self._surprised_s = -math.inf
        self._played_at_origin, self._at_seam = 0, False
        self.bind(binding)
        self.reset()

    def bind(self, binding: Binding) -> None:
        """Take another policy for the same joints, keeping the last command."""
        horizon, rows = self.settings.horizon, binding.policy.rows
        if horizon is not None and (not isinstance(horizon, int | np.integer) or not 1 <= horizon <= rows):
            raise failure("invalid_argument", f"horizon: expected 1 to the chunk's {rows} rows, got {shown(horizon)}")
        self.binding = binding
        self.horizon_rows = int(horizon or binding.policy.execute_rows)
        self._jump_weights = ~binding.joints.is_gripper / binding.sigma / max(sum(~binding.joints.is_gripper), 1) ** 0.5
        if self._governor is not None:
            self._governor = Governor(binding, self._governor.last)
        self._forget_actions()

    def reset(self) -> None:
        """A new episode, from wherever the robot then is. A latch stays."""
        self._forget_actions()
        self._governor = None
        self._last_tick_s: float | None = None
        self._has_moved = self._has_resumed = False
        self.holds.await_chunk(Break.NONE)

    def resume(self) -> None:
        if self.holds.latch is not None:
            self.holds.latch = self._last_tick_s = None
            self.holds.await_chunk(Break.LONG)
            self._has_resumed = True

    def observe(self, now_s: float, pose: np.ndarray, captured_s: float | None = None) -> Request | None:
        """Returns a request if this tick's observation should be sent. NaN in `pose` is a position not measured."""
        if missing := self._unmeasured(pose):
            problem = f"the state does not hold the position of {shown(missing)}. Pass pose= to step()."
            self.observe_fault(now_s, Hold("bad_observation", problem))
            return None
        self._pose = pose
        self._governor = self._governor or Governor(self.binding, pose)
        if self._has_resumed:  # Even the hold must not pull the arm back to where it was latched.
            self._has_resumed = False
            self._governor.start_from(pose)
        self.holds.observation_is_good()
        self._begin_tick(now_s)
        if self.holds.latch or self._in_flight or now_s < self._retry_s or not self._needs_chunk():
            return None
        captured_s = now_s if captured_s is None else captured_s
        self._in_flight = _InFlight(next(self._ids), now_s, captured_s, self._plan.played, pose)
        is_surprised, self._asked_s = self._surprised_s > self._asked_s, now_s
        if is_surprised or not (self.settings.mode.guided and len(self._plan)):
            return Request(self._in_flight.id, None, 0)
        delay_rows = self.binding.rows_of_ticks(self.binding.ticks_of_seconds(self.latency.seconds))
        guiding = self._plan.queued[: self.binding.ticks_of_rows(delay_rows + _SOFT_GUIDED_ROWS)]
        return Request(self._in_flight.id, self.binding.to_rows(guiding, pose), delay_rows)

    def observe_fault(self, now_s: float, fault: Hold, pose: np.ndarray | None = None) -> None:
        """This tick has no observation that can be trusted. Raises if there is no position to hold either.

        The command from before a reset will not do: the arm may have been taken home since.
        """
        if self._governor is None:
            pose = np.full_like(self._pose, np.nan) if pose is None else pose
            if self._unmeasured(pose):
                raise failure("invalid_observation", f"there is no position to hold yet: {fault.detail}")
            self._governor = Governor(self.binding, pose)
        self._begin_tick(now_s)
        self._stop(fault)

    def replan(self, seen_s: float) -> None:
        """What was seen then makes the queued actions doubtful. They go on until a chunk from a later sight comes."""
        self._surprised_s = seen_s

    def latch(self, cause: Hold) -> None:
        self.holds.latch = self.holds.latch or cause
        self._stop(cause)

    def planned(self) -> np.ndarray:
        """The queued actions, as the policy's rows."""
        if not len(self._plan):
            return np.empty((0, self.binding.policy.action.size), np.float32)
        return self.binding.to_rows(self._plan.queued, self._pose)

    def stop(self, now_s: float) -> Command | None:
        self._stop(Hold("stopped", "stop() was called"))
        return self.command(now_s) if self._governor else None

    def receive(self, request_id: int, outcome: Chunk | TaktdError, arrived_s: float) -> None:
        flight = self._in_flight
        if flight is None or flight.id != request_id:
            return
        self._in_flight = None
        if isinstance(outcome, Chunk):
            self.latency.add(arrived_s - flight.sent_s, outcome.instance)
            self.record.add_timing(outcome.timing)
            outcome = self._checked(outcome)
        skipped = None
        if isinstance(outcome, TaktdError):
            fate, self._retry_s = outcome.code, arrived_s + _RETRY_AFTER_S
            fault = hold_for(outcome)
            # With auto_resume a change of model is released at once, which must not release a surprise.
            if fault.reason == "model_changed" and not self.holds.is_for_a_person:
                self.holds.latch = fault
            if flight.wanted:  # If it is not, the queue is empty already.
                self._stop(fault)
        elif flight.wanted:
            skipped = self._splice(outcome, flight, arrived_s)
            fate = "expired" if skipped is None else "used"
        else:
            fate = "abandoned"
        self.record.add_exchange(Exchange(flight.sent_s, arrived_s, fate, skipped or 0))

    def command(self, now_s: float) -> Command:
        assert self._governor is not None, "observe() comes first"
        hold: Hold | None = None
        clamped: tuple[str, ...] = ()
        if len(self._plan) and not self._throttle.admits(now_s):
            action = self._governor.last
            self.record.early_ticks += 1
        elif len(self._plan):
            action, limited = self._move(self._governor, now_s)
            clamped = tuple(itertools.compress(self.binding.joints.names, limited.tolist()))
        else:
            action, hold = self._governor.hold(), self.holds.hold(now_s, self._expected_wait_s)
            if self.holds.latch:
                self._forget_actions()
        reason, detail = (hold.reason, hold.detail) if hold else (None, "")
        latched, queued = self.holds.latch is not None, len(self._plan)
        command = Command(action.astype(np.float32), hold is not None, reason, detail, latched, clamped, queued)
        self.record.add_command(command)
        return command

    def _unmeasured(self, pose: np.ndarray) -> list[str]:
        """A start needs every position. Later, only relative joints and velocities with a range do."""
        if not any(map(math.isnan, pose.tolist())):
            return []
        joints, bounds = self.binding.joints, self.binding.bounds
        has_range = np.isfinite(bounds.low) | np.isfinite(bounds.high)
        needed = np.where(joints.is_velocity, has_range, joints.is_relative | (self._governor is None))
        return list(itertools.compress(joints.names, needed & np.isnan(pose)))

    def _begin_tick(self, now_s: float) -> None:
        last_s, self._last_tick_s = self._last_tick_s, now_s
        if last_s is not None:
            late_s = now_s - last_s - 1 / self.binding.hz
            self.record.samples["tick_jitter_ms"].append(1e3 * abs(late_s))
            if late_s > min(STALL_S, self.settings.max_hold_s):
                self._stop(Hold("stalled", f"step() was not called for {now_s - last_s:.1f} s"), since_s=last_s)
        if self._in_flight and now_s - self._in_flight.sent_s > self.settings.timeout_s:
            self.receive(self._in_flight.id, failure("timeout", "timed out waiting for a chunk"), now_s)

    def _needs_chunk(self) -> bool:
        asks, binding = self.settings.mode.asks, self.binding
        if self._surprised_s > self._asked_s:
            return True
        if asks != "ahead":
            return asks == "always" or not len(self._plan)
        lead_s = self.latency.seconds + max(self.latency.seconds, _SPARE_S) + self.settings.failover_s
        horizon_is_over = self._plan.played - self._played_at_origin >= binding.ticks_of_rows(self.horizon_rows)
        return horizon_is_over or len(self._plan) <= binding.ticks_of_seconds(lead_s)

    def _checked(self, chunk: Chunk) -> Chunk | TaktdError:
        policy = self.binding.policy
        if chunk.fingerprint != policy.fingerprint:
            return failure("incompatible_model", f"the daemon now serves another model as {shown(chunk.model)}")
        if chunk.actions.shape != (policy.rows, policy.action.size) or not np.isfinite(chunk.actions).all():
            return failure("inference_failed", "the chunk holds NaN or infinity, or has the wrong shape")
        return chunk

    def _splice(self, chunk: Chunk, flight: _InFlight, arrived_s: float) -> int | None:
        binding, took_s = self.binding, arrived_s - flight.sent_s
        # For a robot that stood still, row 0 is right for as long as the wait was an expected one.
        moved = self._plan.played > flight.played
        if took_s > (binding.chunk_ticks / binding.hz if moved else self._expected_wait_s + self.settings.max_hold_s):
            return None
        ticks = binding.to_ticks(chunk.actions, flight.anchor)
        if self.settings.mode.asks == "when_empty":
            ticks = ticks[: binding.ticks_of_rows(self.horizon_rows)]
        replaced = self._plan.queued[:1]
        if (skipped := self._plan.splice(ticks, flight.played)) is not None:
            self._played_at_origin, self._captured_s, self._at_seam = flight.played, flight.captured_s, True
            if len(replaced):
                self._sample("seam_jump_sigma", self._plan.queued[0] - replaced[0])
        return skipped

    def _move(self, governor: Governor, now_s: float) -> tuple[np.ndarray, np.ndarray]:
        target = self._plan.pop()
        before = self.holds.move(WAITING if self.settings.mode.asks == "when_empty" else STARVED)
        if before is Break.LONG:
            governor.start_from(self._pose)
        if before is not Break.NONE:
            governor.begin_ramp(self.binding.ticks_of_seconds(_RAMP_S))
        elif self._has_moved:
            self._sample("seam_step_sigma" if self._at_seam else "step_sigma", target - governor.last)
        self.record.samples["observation_age_ms"].append(1e3 * (now_s - self._captured_s))
        self._has_moved, self._at_seam = True, False
        return governor.move(target, self._pose)

    def _sample(self, figure: str, change: np.ndarray) -> None:
        self.record.samples[figure].append(math.hypot(*(change * self._jump_weights).tolist()))

    @property
    def _expected_wait_s(self) -> float:
        """Two requests: after a reset, the old one has to end first."""
        return 2 * self.latency.seconds

    def _stop(self, cause: Hold, since_s: float | None = None) -> None:
        self.holds.interrupt(cause, since_s)
        self._forget_actions()

    def _forget_actions(self) -> None:
        self._plan.clear()
        if self._in_flight:
            self._in_flight.wanted = False
