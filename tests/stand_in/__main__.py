"""Runs one check on the GPU. tools/hardware/gpu_report.py gives each a process, since a CUDA error can outlast it.

    PYTHONPATH=tests python -m stand_in DriverDevice graphs

It exits with 77 if this machine lacks something that the check needs. `--list` prints the checks as JSON.
"""

import argparse
import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

from stand_in.checks import CHECKS, FOR_EVERY_DEVICE, NOT_RUN_STATUS
from stand_in.model_checks import given
from stand_in.rig import DEVICES, NotRun, Rig

# They would change how PyTorch allocates, or turn TF32 on. It reads them when it first needs them.
_CONTRARY_SETTINGS = (
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
)


def listed():
    first, *others = DEVICES
    pairs = [(first, name) for name in CHECKS] + [(device, name) for device in others for name in FOR_EVERY_DEVICE]
    return [{"device": device, "check": name, "title": CHECKS[name].__doc__} for device, name in pairs]


def main():
    if sys.argv[1:] == ["--list"]:
        print(json.dumps(listed()))
        return
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=DEVICES)
    parser.add_argument("check", help=f"{', '.join(CHECKS)}; or a bundle's folder")
    parser.add_argument("--keep-in", type=Path, help="a folder in which the checks share their converted bundles")
    arguments = parser.parse_args()
    if arguments.check not in CHECKS and not Path(arguments.check).is_dir():
        parser.error(f"{arguments.check} is neither a folder nor one of {', '.join(CHECKS)}")
    check = CHECKS.get(arguments.check, partial(given, folder=Path(arguments.check)))
    for name in _CONTRARY_SETTINGS:
        os.environ.pop(name, None)
    os.environ["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for line in check(Rig(arguments.device, arguments.keep_in or Path(scratch))):
                print(line, flush=True)
        except NotRun as reason:
            print(reason)
            sys.exit(NOT_RUN_STATUS)


main()
