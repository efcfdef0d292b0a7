"""One thing that the doctor looked at."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Literal["ok", "absent", "warning", "problem"]
    """Absent is for what this machine can do without."""
    detail: str
    fix: str | None = None
