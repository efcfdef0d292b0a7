"""TensorRT's plans, timings and kernels on disk. Whatever is missing or damaged here is built again."""

import hashlib
import logging
import os
from collections.abc import Iterable
from pathlib import Path

import onnx_ir as ir

from taktd.engines.bundle.scratch import scratch_folder
from taktd.engines.bundle.store import record_file

_log = logging.getLogger("taktd")

# The format's version is part of the checksum, so that another version's file counts as damaged.
_FORMAT = b"taktd cache 1"
_CHECKSUM_BYTES = 32


def cache_folder() -> Path:
    # systemd sets CACHE_DIRECTORY.
    if chosen := os.environ.get("TAKTD_CACHE_DIR") or os.environ.get("CACHE_DIRECTORY", "").split(":")[0]:
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "taktd")  # noqa: PTH111


def key_of(parts: Iterable[object]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:32]


def contents_of(graph: Path) -> list[str]:
    """Hashes of an ONNX file and of the weight files that it names."""
    tensors = (value.const_value for value in ir.load(graph).graph.initializers.values())
    names = sorted({str(tensor.location) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)})
    return [record_file(path).sha256 for path in (graph, *(graph.parent / name for name in names))]


def has_entry(path: Path) -> bool:
    return os.access(path, os.R_OK)


def remove_entries(folder: Path, key: str) -> None:
    """Raises OSError."""
    for path in folder.glob(f"{key}.*"):
        path.unlink(missing_ok=True)


def read_entry(path: Path) -> memoryview | None:
    """TensorRT may crash on a damaged plan, so none reaches it."""
    try:
        stored = memoryview(path.read_bytes())
    except OSError:
        return None
    content = stored[:-_CHECKSUM_BYTES]
    if _checksum(content) != stored[-_CHECKSUM_BYTES:]:
        _log.warning("%s is damaged, and will be built again", path)
        return None
    return content


def write_entry(path: Path, content: memoryview) -> None:
    """Whole or not at all. Raises OSError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(path.parent, ".partial-") as scratch:
        with Path(scratch, path.name).open("wb") as file:
            file.write(content)
            file.write(_checksum(content))
            file.flush()
            os.fsync(file.fileno())
        Path(scratch, path.name).replace(path)


def _checksum(content: memoryview) -> bytes:
    digest = hashlib.sha256(_FORMAT)
    digest.update(content)
    return digest.digest()
