"""The native kernels' libraries that this processor can run."""

import os
import platform
from pathlib import Path

import pytest

from taktd.engines.backends.native.library import libraries_in

# The run under AddressSanitizer names the folder of its own build.
FOLDER_VARIABLE = "TAKTD_TESTS_KERNELS"
_BUILT = libraries_in(Path(os.environ[FOLDER_VARIABLE])) if FOLDER_VARIABLE in os.environ else libraries_in()
LIBRARIES = [library for library in _BUILT if library.runs_here]
_MUST_RUN = bool(os.environ.get("TAKTD_TESTS_NEED_PROGRAMS")) and platform.machine() == "x86_64"
assert LIBRARIES or not _MUST_RUN, "the native kernels were not compiled"

needs_kernels = pytest.mark.skipif(not LIBRARIES, reason="this machine has no native kernels")
with_each_library = pytest.mark.parametrize("library", LIBRARIES, ids=[each.instruction_set for each in LIBRARIES])
