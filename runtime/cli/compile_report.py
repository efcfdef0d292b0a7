"""What NVIDIA's compiler makes of a bundle, for `taktd build --target` and `taktd convert`."""

import shlex
from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from taktd.engines.backends.registry import has_variant_for
from taktd.runtime.cli.output import megabytes, print_json, print_line, print_table, progress

if TYPE_CHECKING:
    from taktd.engines.bundle.store import Bundle
    from taktd.engines.convert.compiler.report import Cost
    from taktd.engines.convert.compiler.rtx import Architecture


def report_on(bundles: "Sequence[Bundle]", architecture: "Architecture", as_json: bool) -> None:
    from taktd.engines.convert.compiler.report import compile_bundle
    from taktd.engines.convert.compiler.rtx import Compiler

    for bundle in bundles:
        bundle.check_files()
    with closing(Compiler()) as compiler, progress() as announce:
        reports = [(bundle, compile_bundle(bundle, compiler, architecture, announce)) for bundle in bundles]
    if as_json:
        print_json({"bundles": [{"bundle": str(bundle.folder), **report.as_json()} for bundle, report in reports]})
        return
    for bundle, report in reports:
        print_line(f"{bundle.folder}: {report.precision}, compiled for {architecture} by {report.compiler}")
        rows = [[stage.name, str(stage.runs), *_cells(stage.cost)] for stage in report.stages]
        columns = ["stage", "runs", "kernels", "traffic", "attention fused", "matrix arithmetic"]
        print_table(columns, [*rows, ["in all", "", *_cells(report.total)]])
        print_line()
    print_line("These are the compiler's counts, not timings, and TensorRT-RTX is not a Jetson's TensorRT.")
    print_line("No engine was kept. Without --target, `taktd build` makes them for this machine's GPU.")


def check_after_converting(bundle: "Bundle", has_static_scales: bool) -> None:
    """A refusal is only a warning: the bundle is verified, and other backends may take it."""
    from taktd.engines.convert.compiler.report import compile_bundle
    from taktd.engines.convert.compiler.rtx import Compiler, is_installed
    from taktd.engines.errors import BackendError, BundleError

    if not has_variant_for(bundle, "tensorrt-rtx"):
        return
    if not is_installed():
        print_line("No compiler has checked the GPU's graphs. With the rtx extra, NVIDIA's does, without a GPU.")
        return
    try:
        with closing(Compiler()) as compiler, progress() as announce:
            report = compile_bundle(bundle, compiler, progress=announce)
    except (BackendError, BundleError) as error:
        is_per_token = bundle.manifest.variants[0].precision == "int8" and bundle.manifest.family != "imported"
        advice = " --static-scales writes a plainer int8." if is_per_token and not has_static_scales else ""
        print_line(f"Warning: the GPU's graphs did not compile. {str(error).rstrip('.')}.{advice}")
        return
    kernels, traffic, fused, shares = _cells(report.total)
    counts = [f"{kernels} kernels", f"{traffic} of traffic", *[f"{fused} attentions fused"][: report.total.attentions]]
    arithmetic = f"; matrix arithmetic: {shares}" if shares else ""
    print_line(f"{report.compiler} compiles it for {report.architecture}: {', '.join(counts)}{arithmetic}.")
    command = f"taktd build {shlex.quote(str(bundle.folder))} --target {report.architecture}"
    print_line(f"These are counts, not timings. `{command}` lists them by stage.")


def _cells(cost: "Cost") -> list[str]:
    return [
        f"{cost.kernels:,}",
        megabytes(cost.traffic_bytes),
        f"{cost.fused_attentions} of {cost.attentions}" if cost.attentions else "",
        ", ".join(f"{share:.1%} {name}" for name, share in cost.share_by_format.items()),
    ]
