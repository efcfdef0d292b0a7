"""This process's resident memory, and how much more it could have."""

import re
from pathlib import Path


def resident_memory(status_file: Path = Path("/proc/self/status")) -> dict[str, int | None]:
    """The present and the peak size, or None without /proc. getrusage's peak would carry over from the parent."""
    status = text_or_empty(status_file)
    return {"resident_bytes": _field_bytes(status, "VmRSS"), "peak_resident_bytes": _field_bytes(status, "VmHWM")}


def available_bytes(root: Path = Path("/")) -> int | None:
    """The least that the machine, or a control group around this process (systemd's MemoryMax), has left."""
    rooms = [_field_bytes(text_or_empty(root / "proc/meminfo"), "MemAvailable")]
    if own := re.search(r"^0::/(.*)$", text_or_empty(root / "proc/self/cgroup"), re.MULTILINE):
        for group in (Path(own[1]), *Path(own[1]).parents):
            folder = root / "sys/fs/cgroup" / group
            limit = text_or_empty(folder / "memory.max").strip()
            # The rest of the page cache would be given up.
            used = re.findall(r"^(?:anon|file_mapped) ([0-9]+)$", text_or_empty(folder / "memory.stat"), re.MULTILINE)
            rooms.append(int(limit) - sum(map(int, used)) if limit.isdecimal() else None)
    return min((room for room in rooms if room is not None), default=None)


def text_or_empty(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _field_bytes(text: str, name: str) -> int | None:
    match = re.search(rf"^{name}:\s+([0-9]+) kB$", text, re.MULTILINE)
    return 1024 * int(match[1]) if match else None
