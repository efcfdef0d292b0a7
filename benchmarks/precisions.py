"""The error of each GPU precision against LeRobot's answers, emulated on the CPU. It says nothing about speed.

    python benchmarks/precisions.py CHECKPOINT

CHECKPOINT comes from `tools/lerobot_oracle.py make`. Calibration is synthetic, so it has seen none of the cases.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import get_args

from taktd.engines.backends.emulation import EmulatingBackend
from taktd.engines.bundle.manifest import Precision
from taktd.engines.conversion.convert import convert
from taktd.engines.conversion.options import ConvertOptions
from taktd.engines.verify.run import verify_bundle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--precision", choices=get_args(Precision), action="append")
    arguments = parser.parse_args()
    for precision in arguments.precision or get_args(Precision):
        with tempfile.TemporaryDirectory() as scratch:
            options = ConvertOptions(precision, only_for="gpu")
            bundle, _ = convert(str(arguments.checkpoint), Path(scratch, "bundle"), options)
            report = verify_bundle(bundle.folder, EmulatingBackend(), arguments.checkpoint / "cases").report
        figures = ("passed", "action_max_sigma", "action_rms_sigma", "latent_drift")
        result = {"precision": precision, "emulated": True, "cases": len(report.cases), "size_bytes": bundle.size_bytes}
        result |= {name: getattr(report, name) for name in figures}
        print(json.dumps(result | {"arithmetic": bundle.manifest.variants[0].share_by_precision}), flush=True)


if __name__ == "__main__":
    main()
