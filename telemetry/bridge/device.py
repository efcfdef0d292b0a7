"""Which machine this is. Sensors and supplies differ by some per cent between two of a kind."""

import hashlib
import re
from pathlib import Path

from taktd.telemetry.bridge.files import Part
from taktd.telemetry.sensors.domain import optional_text


class Device(Part):
    model: str
    gpus: list[str]
    identity: str
    """A hash of the machine's id and its GPUs', which themselves are not for sharing."""

    def __str__(self) -> str:
        return f"{', '.join([self.model, *self.gpus])} ({self.identity})"


def this_device(sysfs: Path) -> Device:
    root = sysfs.parent
    models = (optional_text(sysfs / name) for name in ("firmware/devicetree/base/model", "class/dmi/id/product_name"))
    gpus = "\n".join(map(optional_text, sorted(root.glob("proc/driver/nvidia/gpus/*/information"))))
    ids = ["taktd", optional_text(root / "etc/machine-id"), *re.findall(r"GPU UUID:\s*(.+)", gpus)]
    return Device(
        model=next(filter(None, models), "an unnamed machine"),
        gpus=re.findall(r"Model:\s*(.+)", gpus),
        identity=hashlib.sha256(" ".join(ids).encode()).hexdigest()[:12],
    )
