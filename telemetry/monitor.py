"""A machine's telemetry. Whoever runs models only notes the time here; all else happens in other threads."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial, reduce
from operator import or_
from pathlib import Path
from typing import Any

from taktd.telemetry.accounting.accounts import EnergyAccounts
from taktd.telemetry.accounting.ledger import AccountKey, Span
from taktd.telemetry.bridge.files import EnergyProfile
from taktd.telemetry.sampling import IDLE_PERIOD_S, PowerSampler, Repeater
from taktd.telemetry.sensors.conditions import Conditions, OverCurrent, read_conditions
from taktd.telemetry.sensors.domain import Channel
from taktd.telemetry.sensors.kernel import find_load, find_rails, find_zones
from taktd.telemetry.sensors.nvml import Nvml
from taktd.telemetry.sensors.traces import Traces

# How long sampling stays fast after a request.
_LINGER_S = 5.0
# Longer than any sensor's lag and silence together.
_SPANS_KEPT_S = 8.0
_MAX_SPANS = 50_000
_CONDITIONS_PERIOD_S = 2.0


class Monitor:
    """The threads that read a machine's sensors and keep its energy accounts.

    Use it as a context manager. The folder above `sysfs` stands for /.
    """

    def __init__(
        self, sysfs: Path = Path("/sys"), profiles: Sequence[EnergyProfile] = (), *, enabled: bool = True
    ) -> None:
        self._enabled = enabled
        self.traces = Traces()
        self._accounts, self._accounts_lock, self._profiles = EnergyAccounts(self.traces), threading.Lock(), profiles
        self._busy_lock, self._busy_devices = threading.Lock(), 0
        self._spans: deque[Span] = deque(maxlen=_MAX_SPANS)
        self._fast_until_s, self._needed, self._watched = -math.inf, set[str](), set[str]()
        self._conditions: dict[str, Conditions] = {}
        nvml, over_current = Nvml(), OverCurrent(sysfs)
        # A rail shows an instant, so it is read more often than what counts or averages.
        finders: dict[str, tuple[Callable[[], list[Channel]], float]] = {
            "rails": (partial(find_rails, sysfs), 0.04),
            "rapl": (partial(find_zones, sysfs), 0.1),
            "nvml": (nvml.find_gpus, 0.08),
            "load": (partial(find_load, sysfs.parent), 0.1),
        }
        self._samplers = [
            Repeater(name, PowerSampler(find, period_s, self.traces, self._wanted))
            for name, (find, period_s) in finders.items()
        ]
        readers: dict[str, Callable[[], Conditions]] = {
            "thermal": lambda: read_conditions(sysfs) | over_current.read_conditions(time.monotonic()),
            "nvml status": nvml.read_conditions,
        }
        self._readers = [Repeater(name, partial(self._read_conditions, name, read)) for name, read in readers.items()]
        self._threads = [*self._samplers, *self._readers, Repeater("ledger", self._update_accounts)]

    def __enter__(self) -> "Monitor":
        for thread in self._threads if self._enabled else ():
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        for thread in self._threads:
            thread.stop()

    @contextmanager
    def busy(self, key: AccountKey) -> Iterator[Span]:
        """A context that marks the work of one request. It takes no lock that a sensor could hold."""
        with self._busy_lock:
            span = Span(key, time.monotonic())
            if self._enabled:
                self._spans.append(span)
            self._busy_devices += 1
            was_slow, self._fast_until_s = span.start_s > self._fast_until_s, math.inf
        if was_slow and self._needed:
            self._wake_samplers()
        try:
            yield span
        finally:
            span.end_s = time.monotonic()
            with self._busy_lock:
                self._busy_devices -= 1
                self._fast_until_s = math.inf if self._busy_devices else span.end_s + _LINGER_S

    def watch_everything(self, patience_s: float = 1.2) -> None:
        """Wait for the sensors to be found, and from then on sample all of them fast."""
        deadline_s = time.monotonic() + patience_s
        for thread in (*self._samplers, *self._readers):
            thread.has_run.wait(max(deadline_s - time.monotonic(), 0))
        self._watched = {domain.name for domain in self.traces.domains(time.monotonic())[0]}
        self._wake_samplers()

    @property
    def conditions(self) -> Conditions:
        now_s = time.monotonic()
        fresh = (self._conditions.get(reader.name) for reader in self._readers if not reader.problem(now_s))
        return reduce(or_, filter(None, fresh), Conditions())

    def report(self, *, detailed: bool = False) -> dict[str, Any]:
        now_s = time.monotonic()
        with self._accounts_lock:
            self._accounts.profile = self._profile_for_mode()
            power, ledgers = self._accounts.power(now_s), self._accounts.ledgers(now_s, detailed=detailed)
            lacking = self._accounts.missing_signals(now_s)
        problems = {thread.name: error for thread in self._threads if (error := thread.problem(now_s))}
        warnings = [f"the sensor {name!r} hangs: {error}" for name, error in problems.items() if error.cause == "hung"]
        warnings += [
            f"joules are no longer counted: {item['source']} is gone" for item in ledgers[:1] if not item["live"]
        ]
        problems.pop("nvml status", None)  # It would only repeat what "nvml" says.
        missing = [{"sensor": name, "cause": error.cause, "reason": str(error)} for name, error in problems.items()]
        reason = _why_no_total(power, missing) if self._enabled else "the daemon runs with --no-telemetry"
        return power | {
            "reason": None if power["total_w"] is not None else reason,
            "missing": missing,
            "conditions": asdict(self.conditions),
            "ledgers": ledgers,
            "warnings": warnings + self._profile_warnings(power["bridged"], lacking),
        }

    def _wanted(self) -> Collection[str]:
        return self._watched or (self._needed if time.monotonic() < self._fast_until_s else ())

    def _wake_samplers(self) -> None:
        for sampler in self._samplers:
            if sampler.error is None:
                sampler.wake()

    def _read_conditions(self, name: str, read: Callable[[], Conditions]) -> float:
        self._conditions[name] = read()
        return _CONDITIONS_PERIOD_S

    def _update_accounts(self) -> float:
        now_s = time.monotonic()
        while self._spans and self._spans[0].end_s < now_s - _SPANS_KEPT_S:
            self._spans.popleft()
        with self._accounts_lock:
            self._accounts.profile = self._profile_for_mode()
            self._accounts.advance(now_s, list(self._spans))
            needed, self._needed = self._needed, self._accounts.needed(now_s)
        if needed != self._needed:
            self._wake_samplers()
        return IDLE_PERIOD_S

    def _profile_for_mode(self) -> EnergyProfile | None:
        mode = self.conditions.power_mode
        return next((profile for profile in self._profiles if profile.power_mode == mode), None)

    def _profile_warnings(self, bridged: dict[str, Any] | None, lacking: list[str]) -> list[str]:
        if bridged:
            return [f"{name} is outside the calibrated range, so the total is a guess" for name in bridged["outside"]]
        if lacking:
            return [f"the energy profile is not used: it needs {', '.join(lacking)}"]
        if self._profiles and not self._profile_for_mode():
            modes = ", ".join(str(profile.power_mode) for profile in self._profiles)
            return [
                f"the energy profile is not used: it is for the power mode {modes}, not {self.conditions.power_mode}"
            ]
        return []


def _why_no_total(power: dict[str, Any], missing: list[dict[str, Any]]) -> str:
    faults = [f"{domain['name']}: {domain['reason']}" for domain in power["domains"] if domain["cause"]]
    unusable = (item for item in missing if item["cause"] != "absent" and item["sensor"] in ("rails", "rapl", "nvml"))
    faults += [f"{item['sensor']}: {item['reason']}" for item in unusable]
    if power["measured"]:
        faults.insert(0, "only the GPU is measured; `taktd energy calibrate` adds the rest")
    elif power["domains"] and not faults:
        return "these rails are no set whose sum taktd knows to be the whole"
    return "; ".join(faults[:3]) or "this machine has no power sensor that taktd knows"
