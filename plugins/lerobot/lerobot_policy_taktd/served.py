"""The policy that a daemon serves: what it reads, and one request to it."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lerobot_policy_taktd.configuration_taktd import TaktdConfig
from taktd.robots import Client, UnavailableError
from taktd.robots.errors import failure

Floats = NDArray[np.float32]

_log = logging.getLogger("taktd.lerobot")
_CAMERA_PREFIX = "observation.image"
"""Of PushT's one camera, and of the usual `observation.images.NAME`."""


class ServedPolicy:
    """A connection to a daemon's policy, with the daemon's description of it."""

    def __init__(self, config: TaktdConfig) -> None:
        self._client = Client(
            config.endpoint,
            config.timeout_s,
            jpeg_quality=config.jpeg_quality,
            key=config.key,
            server_key=config.server_key,
        )
        try:
            description = self._describe(config)
        except BaseException:
            self.close()
            raise
        self.name: str = description["name"]
        self._fingerprint: str = description["fingerprint"]
        self.inputs: list[dict[str, Any]] = description["inputs"]
        self.state = next((entry for entry in self.inputs if entry["type"] == "vector"), None)
        self.action: dict[str, Any] = description["outputs"][0]
        self.noise: dict[str, Any] = description["noise"]
        self.rows: int = self.action["shape"][0]
        self.joint_count: int = self.action["shape"][1]
        self.history: int | None = self.inputs[0].get("history")
        """Of how many ticks it reads the frames and the state, on a first axis."""
        self.types: dict[str, str] = {name: entry["type"] for entry in self.inputs for name in _names(entry)}
        """For each name that the daemon accepts: image, vector or text."""
        self._unread: set[str] = set()

    def check_names(self, offered: Collection[str]) -> None:
        """Raises unless the policy finds its inputs among these names."""
        absent = [entry for entry in self.inputs if not any(name in offered for name in _names(entry))]
        cameras = [entry for entry in self.inputs if entry["type"] == "image"]
        missing = [entry for entry in absent if entry["required"]]
        if not missing and all(camera in absent for camera in cameras):
            missing = cameras[:1]
        unread = sorted(name for name in offered if name.startswith(_CAMERA_PREFIX) and name not in self.types)
        if missing:
            lacking = [entry["name"] for entry in missing if entry["type"] == "image"]
            pairs = ", ".join(f'"{ours}": "{theirs}"' for ours, theirs in zip(unread, lacking, strict=False))
            fix = f"If they are the same cameras, add --rename_map='{{{pairs}}}'." if pairs else "Add what it lacks."
            has = sorted(name for name in offered if name.startswith("observation."))
            problem = f"the policy {self.name!r} reads {[entry['name'] for entry in missing]}"
            raise failure("incompatible_model", f"{problem}, and the observation has {has}. {fix}")
        if not self._unread.issuperset(unread):
            self._unread.update(unread)
            _log.warning("the policy %r does not read %s. If it should, use --rename_map.", self.name, unread)

    def predict(
        self,
        observation: Mapping[str, object],
        noise: Floats | None = None,
        prefix: Floats | None = None,
        delay_rows: int = 0,
    ) -> Floats:
        chunk = self._client.predict(observation, model=self.name, noise=noise, prefix=prefix, delay_rows=delay_rows)
        if chunk.fingerprint != self._fingerprint:
            problem = f"the daemon now serves another bundle as {self.name!r}, whose joints may differ"
            raise failure("incompatible_model", f"{problem}. Start this command again.")
        return chunk.actions

    def close(self) -> None:
        self._client.close()

    def _describe(self, config: TaktdConfig) -> dict[str, Any]:
        try:
            description = self._client.describe_model(config.model)
        except UnavailableError as cause:
            fix = "Start `taktd serve BUNDLE`, and give its address as --policy.endpoint."
            raise UnavailableError(f"no daemon answers at {config.endpoint} ({cause}). {fix}", cause.code) from None
        if description["kind"] != "policy":
            problem = f"{description['name']!r} is a {description['kind']} model, not a policy"
            raise failure("incompatible_model", f"{problem}. Serve a policy, and name it with --policy.model.")
        return description


def _names(entry: Mapping[str, Any]) -> list[str]:
    return [entry["name"], *entry["aliases"]]
