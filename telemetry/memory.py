"""This process's resident memory."""

import re
from pathlib import Path


def resident_memory(status_file: Path = Path("/proc/self/status")) -> dict[str, int | None]:
    """None where there is no /proc. getrusage is no substitute: its peak carries over from the parent process."""
    try:
        status = status_file.read_text(errors="replace")
    except OSError:
        status = ""

    def field_bytes(name: str) -> int | None:
        match = re.search(rf"^{name}:\s+(\d+) kB$", status, re.MULTILINE)
        return 1024 * int(match[1]) if match else None

    return {"resident_bytes": field_bytes("VmRSS"), "peak_resident_bytes": field_bytes("VmHWM")}
