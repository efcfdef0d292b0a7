"""Refuses a checkout whose symlinks are missing, from which setuptools would build an empty wheel without a word.

All settings are in pyproject.toml.
"""

import sys
from pathlib import Path

from setuptools import setup

FOLDERS = ("engines", "robots", "runtime", "systemd", "telemetry")
# In a source distribution these are real folders.
PACKAGE = Path(__file__).resolve().parent / ".pkg/taktd"

if broken := [name for name in FOLDERS if not (PACKAGE / name).is_dir()]:
    sys.exit(
        f"taktd cannot be built: {PACKAGE} lacks its symlinks to {', '.join(broken)}.\n"
        "Git writes symlinks as plain files when core.symlinks is false, and so do some programs that unpack a zip.\n"
        "Clone again with `git clone -c core.symlinks=true`, or run this in the checkout:\n"
        f"ln -sf {' '.join(f'../../{name}' for name in broken)} .pkg/taktd/"
    )
setup()
