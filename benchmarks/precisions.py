"""What each GPU precision costs and loses: TensorRT-RTX's counts, and the errors emulated on the CPU. No timings.

    python benchmarks/precisions.py CHECKPOINT...

A policy's CHECKPOINT comes from `tools/references/lerobot_oracle.py make`, and is judged on LeRobot's answers in its
cases. Calibration is synthetic, so it has seen none of them. Another kind of model is judged on its own float32 graph.
"""

import argparse
import tempfile
from contextlib import closing
from pathlib import Path
from typing import get_args

from taktd.engines.backends.cpu import EmulatingBackend
from taktd.engines.bundle.manifest import Precision
from taktd.engines.convert.compiler.report import compile_bundle
from taktd.engines.convert.compiler.rtx import Compiler
from taktd.engines.convert.options import ConvertOptions
from taktd.engines.convert.pipeline import convert
from taktd.engines.errors import CheckpointError
from taktd.engines.verify.run import verify_bundle

STATIC = "int8-static"
FORMS = (*get_args(Precision), STATIC)
ERRORS = {"action_max_sigma": "Largest error, σ", "action_rms_sigma": "RMS error, σ", "latent_drift": "Drift"}
COUNTS = ("Target", "Kernels", "Traffic, MB", "Attention fused", "Matrix arithmetic", "Bundle, MB")


def measure(checkpoint: str, form: str, cases: str, compiler: Compiler) -> list[str]:
    options = ConvertOptions("int8" if form == STATIC else form, only_for="gpu", static_scales=form == STATIC)
    with tempfile.TemporaryDirectory() as scratch:
        bundle, report = convert(checkpoint, Path(scratch, "bundle"), options)
        if bundle.manifest.kind == "policy":
            report = verify_bundle(bundle.folder, EmulatingBackend(), Path(checkpoint, cases)).report
        compiled = compile_bundle(bundle, compiler)
    total = compiled.total
    return [
        bundle.manifest.family,
        form,
        compiled.architecture,
        f"{total.kernels:,}",
        f"{total.traffic_bytes / 1e6:,.0f}",
        f"{total.fused_attentions} of {total.attentions}",
        ", ".join(f"{share:.1%} {name}" for name, share in total.share_by_format.items() if share >= 0.01),
        f"{bundle.size_bytes / 1e6:,.0f}",
        *(f"{report.figures[name]:.2g}" if name in report.figures else "" for name in ERRORS),
    ]


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoints", nargs="+", metavar="CHECKPOINT", help="a folder or a Hugging Face id")
    parser.add_argument("--precision", choices=FORMS, action="append", help="by default, all below fp32")
    parser.add_argument("--cases", default="cases", help="the folder in each policy's checkpoint")
    arguments = parser.parse_args()
    print_row("Family", "Precision", *COUNTS, *ERRORS.values())
    print_row(*["---"] * (2 + len(COUNTS) + len(ERRORS)))
    with closing(Compiler()) as compiler:
        for checkpoint in arguments.checkpoints:
            for form in arguments.precision or [form for form in FORMS if form != "fp32"]:
                try:
                    print_row(*measure(checkpoint, form, arguments.cases, compiler))
                except CheckpointError as refusal:
                    print_row(checkpoint, form, f"Refused: {refusal}")


if __name__ == "__main__":
    main()
