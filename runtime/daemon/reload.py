"""What SIGHUP does: read the settings again, and take the clients and the models that they now name."""

import contextlib
import ctypes
import gc
import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from taktd.engines.backends.cuda.memory import RESERVE_BYTES
from taktd.engines.errors import ConfigError, EngineError, OutOfMemoryError
from taktd.runtime.config.settings import RELOADABLE, DaemonSettings
from taktd.runtime.config.sources import SettingsSources, check_bundles
from taktd.runtime.errors import StartupError
from taktd.runtime.protocols.access import Access
from taktd.runtime.scheduling.registry import ModelRegistry
from taktd.telemetry.memory import available_bytes

_log = logging.getLogger("taktd")


class Reloader:
    """The runner of reloads, which keeps their results for health. Each runs in a thread, beside the old models."""

    def __init__(
        self,
        sources: SettingsSources,
        settings: DaemonSettings,
        registry: ModelRegistry,
        access: Access,
        check_models: Callable[[list[dict[str, Any]]], None],
        on_end: Callable[[], None],
    ) -> None:
        """`settings` are those of the start. `check_models` raises if those so described would not do."""
        self._sources, self._settings, self._registry = sources, settings, registry
        self._access, self._check_models, self._on_end = access, check_models, on_end
        self.under_way = False
        self._key_paths, self._keys_lock = settings.allowed_clients, threading.Lock()
        self._succeeded = self._failed = 0
        self._error: str | None = None
        self._not_applied: list[str] = []

    def start(self) -> None:
        self.under_way = True
        threading.Thread(target=self._run, name="taktd-reload", daemon=True).start()

    def refresh_keys(self) -> None:
        """Reads the allowed keys again, apart from the models, whose reload may take an hour or fail."""
        threading.Thread(target=self._read_keys, name="taktd-keys", daemon=True).start()

    def health(self) -> dict[str, Any]:
        return {
            "under_way": self.under_way,
            "succeeded": self._succeeded,
            "failed": self._failed,
            "error": self._error,
            "needs_restart": self._not_applied,
            "unusable_keys": self._access.unusable,
        }

    def _read_keys(self) -> None:
        with self._keys_lock:
            # The reload reports it. The files that were named before still count.
            with contextlib.suppress(EngineError):
                self._key_paths = self._sources.read()[0].allowed_clients
            self._access.read_allowed(self._key_paths)
        for problem in self._access.unusable:
            _log.warning("%s", problem)

    def _run(self) -> None:
        began_s, problem = time.monotonic(), None
        _log.info("reloading")
        try:
            new = self._reload()
            _log.info("reloaded in %.1f s: %s", time.monotonic() - began_s, ", ".join(new) or "no model has changed")
        except (EngineError, StartupError) as error:
            problem = str(error)
        except Exception as error:  # A bug in loading must not take the old model from its robots.
            _log.exception("unexpected failure in a reload")
            problem = f"unexpected {type(error).__name__}; the daemon's log has the details"
        if problem:
            _log.error("the reload failed, and the old models go on: %s", problem, extra={"was_asked_for": True})
        _give_memory_back()
        self._error, self._failed, self._succeeded = (
            problem,
            self._failed + bool(problem),
            self._succeeded + (not problem),
        )
        self.under_way = False
        self._on_end()

    def _reload(self) -> list[str]:
        self._read_keys()
        settings, places = self._sources.read()
        check_bundles(settings, places)
        self._not_applied = [
            name for name, value in settings if name not in RELOADABLE and value != getattr(self._settings, name)
        ]
        if self._settings.models and not settings.models:
            raise ConfigError("the configuration names no model. Add a [models.NAME] table.")
        return self._registry.replace(settings.models_or_built_in, self._check_models, self._check_room)

    def _check_room(self, weight_bytes: int) -> None:
        """If the kernel ran out instead, it would kill the old model too. A GPU's memory is checked as at the start."""
        free = available_bytes(self._settings.sysfs_root.parent)
        if weight_bytes and free is not None and (needed := weight_bytes + RESERVE_BYTES) > free:
            raise OutOfMemoryError(
                f"the new models need at least {needed / 1e9:.2f} GB beside the old ones, and {free / 1e9:.2f} GB is "
                "available. Restart the daemon instead, or free some memory."
            )


def _give_memory_back() -> None:
    """glibc would keep the pages of an unloaded model, in an arena that the next thread may not get."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
