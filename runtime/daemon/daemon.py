"""The daemon's life: it listens, loads, serves and reloads, and at last drains."""

import gc
import logging
import math
import resource
import signal
import time
from contextlib import ExitStack
from functools import partial

from taktd.engines.progress import Progress, ProgressEvent
from taktd.runtime.config.settings import metrics_address
from taktd.runtime.config.sources import SettingsSources, check_bundles
from taktd.runtime.daemon.health import Health
from taktd.runtime.daemon.recorder import FlightRecorder
from taktd.runtime.daemon.reload import Reloader
from taktd.runtime.daemon.signals import RELOAD_SIGNAL, STOP_SIGNALS, release_signals
from taktd.runtime.daemon.systemd import Notifier, StatusReporter
from taktd.runtime.errors import StartupError
from taktd.runtime.logs import DaemonEvent
from taktd.runtime.protocols.access import Access
from taktd.runtime.protocols.adapters.listeners import check_names, open_listeners, read_tokens
from taktd.runtime.protocols.server import Server
from taktd.runtime.protocols.service import Service
from taktd.runtime.scheduling.observers import EnergyObserver, RobotObserver, StatisticsObserver
from taktd.runtime.scheduling.registry import ModelRegistry
from taktd.runtime.scheduling.tracker import RobotTracker
from taktd.telemetry.bridge.files import load_profiles
from taktd.telemetry.monitor import Monitor

_log = logging.getLogger("taktd")

_DRAIN_S, _LAST_STEP_S = 10.0, 0.5
_DESCRIPTORS = 8192


class Daemon:
    """The process behind `taktd serve`, which puts the parts together and runs the I/O thread."""

    def __init__(self, sources: SettingsSources, notifier: Notifier) -> None:
        """Checks the settings, and raises before anything is loaded."""
        self._sources, self._notifier = sources, notifier
        self._settings, places = sources.read()
        self._places, self._tokens = places, read_tokens(self._settings, places)
        self._access = Access(self._settings, places)
        check_bundles(self._settings, places)
        self._stop_requested = self._reload_requested = self._keys_requested = False
        self._profiles, self._warnings = load_profiles(self._settings.energy_profile, self._settings.sysfs_root)

    def run(self) -> bool:
        """Serve from the main thread until SIGINT or SIGTERM. Raises if a model cannot be loaded.

        Returns False if a worker or a reload is still using a model, since neither can be interrupted.
        """
        signal.signal(RELOAD_SIGNAL, self._request_reload)
        for number in STOP_SIGNALS:
            signal.signal(number, self._request_stop)
        release_signals()
        if self._stop_requested:
            _log.info("stopping")
            return True
        with ExitStack() as stack:
            self._assemble(stack)
            for listener in self._own:
                _log.info(
                    "listening on %s", listener.endpoint, extra={"event": DaemonEvent("listening", listener.endpoint)}
                )
            # What has been imported stays, so no later collection need hold up a request by looking through it.
            gc.freeze()
            self._registry.start()
            self._serve()
            self._drain()
        if (failure := self._registry.failure) is not None:
            raise failure
        return self._registry.finished and not self._reloader.under_way

    def _assemble(self, stack: ExitStack) -> None:
        settings, tracker = self._settings, RobotTracker()
        if not settings.models:
            _log.info("no bundle was given: serving the built-in models, which are for the simulator")
        monitor = stack.enter_context(Monitor(settings.sysfs_root, self._profiles, enabled=settings.telemetry))
        self._server = server = stack.enter_context(Server())
        self._registry = registry = ModelRegistry(
            settings.models_or_built_in, settings.backend_options, monitor, Progress(self._tell), server.wake
        )
        check_names(settings, self._places, described := [model.description for model in registry.models])
        check = partial(check_names, settings, self._places, before=described)
        self._reloader = Reloader(self._sources, settings, registry, self._access, check, server.wake)
        recorder = None
        if settings.record:
            recorder = stack.enter_context(FlightRecorder(settings.record, settings.record_limit_mb * 10**6, monitor))
        _allow_more_descriptors()
        server.listen(settings.bind, self._access, settings.max_clients)
        self._own = list(server.listeners)
        warnings = [*self._warnings, *self._access.warnings]
        for warning in (*warnings, *self._access.unusable):
            _log.warning("%s", warning)
        health = Health(registry, monitor, tracker, warnings, self._reloader, recorder)
        observers = [RobotObserver(tracker), EnergyObserver(monitor), StatisticsObserver(), *filter(None, [recorder])]
        self._service = Service(registry, health, observers, settings.max_clients)
        health.watch([*self._own, *open_listeners(stack, settings, self._tokens, server, self._service)])
        self._reporter = StatusReporter(self._notifier, health.report)
        if settings.metrics:
            _serve_metrics(stack, *metrics_address(settings.metrics), health)

    def _serve(self) -> None:
        registry, owes_ready = self._registry, True
        while not (registry.ready or self._stop_requested or registry.failure):
            self._server.pump(self._service, math.inf)
        for listener in self._own if registry.ready else ():
            _log.info("ready on %s", listener.endpoint, extra={"event": DaemonEvent("ready", listener.endpoint)})
        while not (self._stop_requested or registry.failure):
            if not self._reloader.under_way:
                if owes_ready:
                    owes_ready = False
                    self._reporter.announce_ready()
                if self._reload_requested:
                    self._reload_requested, self._keys_requested, owes_ready = False, False, True
                    self._notifier.send("reloading", RELOADING=1, MONOTONIC_USEC=time.monotonic_ns() // 1000)
                    self._reloader.start()
            elif self._keys_requested:
                self._keys_requested = False
                self._reloader.refresh_keys()
            step = registry.longest_step()
            self._server.pump(self._service, self._reporter.tend(time.monotonic(), step[1] if step else 0.0))

    def _drain(self) -> None:
        registry = self._registry
        self._notifier.send("stopping", STOPPING=1)
        _log.info("stopping")
        # A model that is loading cannot be interrupted, and has nothing to finish.
        patience_s = _DRAIN_S if registry.ready or registry.failure else 0
        for end, seconds in ((registry.drain, patience_s), (registry.stop, min(patience_s, _LAST_STEP_S))):
            end()
            deadline_s = time.monotonic() + seconds
            while registry.is_serving and time.monotonic() < deadline_s:
                self._server.pump(self._service, min(deadline_s, time.monotonic() + 0.1))
        self._server.flush()

    def _tell(self, event: ProgressEvent) -> None:
        _log.info("%s", event.text, extra={"event": DaemonEvent("progress", event.text, event.activity)})
        if not self._stop_requested:  # It would extend the time allowed for stopping.
            self._notifier.progress(event)

    def _request_stop(self, *_: object) -> None:
        self._stop_requested = True

    def _request_reload(self, *_: object) -> None:
        self._reload_requested = self._keys_requested = True


def _allow_more_descriptors() -> None:
    """The usual 1,024 are fewer than the connections that the settings can allow."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _DESCRIPTORS:
        resource.setrlimit(resource.RLIMIT_NOFILE, (_DESCRIPTORS if hard < 0 else min(hard, _DESCRIPTORS), hard))


def _serve_metrics(stack: ExitStack, host: str, port: int, health: Health) -> None:
    from taktd.telemetry.metrics import serving_metrics

    try:
        port = stack.enter_context(serving_metrics(host, port, health.report))
    except OSError as cause:
        raise StartupError(
            f"cannot serve metrics on {host}:{port}: {cause.strerror}. Choose another --metrics."
        ) from cause
    _log.info("metrics on http://%s:%d/metrics", f"[{host}]" if ":" in host else host, port)
