"""What the command line and the daemon load before they do anything."""

import subprocess
import sys

import pytest

CONVERSION = ("taktd.engines.convert", "taktd.engines.families", "taktd.engines.quantize")


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [("cli.commands", (*CONVERSION, "onnx", "pydantic", "matplotlib")), ("daemon.daemon", (*CONVERSION, "websockets"))],
)
def test_heavy_modules_are_loaded_only_by_the_work_that_needs_them(module, unwanted):
    script = f"import sys, taktd.runtime.{module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert [name for name in loaded if name.startswith(unwanted)] == []
