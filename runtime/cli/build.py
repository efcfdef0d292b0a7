"""taktd build: engines for this GPU, or a count of the kernels for one that is not there."""

import shlex
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from enum import Enum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from taktd.engines.backends.registry import has_variant_for
from taktd.runtime.cli.output import JsonFlag, figure, megabytes, print_json, print_line, print_table, progress
from taktd.runtime.cli.verify import describe_errors

if TYPE_CHECKING:
    from taktd.engines.backends.placement import Choice
    from taktd.engines.bundle.store import Bundle


class BuilderName(str, Enum):
    """The choices of --backend."""

    auto = "auto"
    tensorrt = "tensorrt"
    tensorrt_rtx = "tensorrt-rtx"


class ArchitectureName(str, Enum):
    """The choices of --target."""

    sm86 = "sm86"
    sm89 = "sm89"
    sm120 = "sm120"


def build(
    bundles: Annotated[list[Path], typer.Argument(metavar="BUNDLE...", help="Folders that `taktd convert` wrote.")],
    backend: Annotated[
        BuilderName, typer.Option(help="What builds them. auto takes the first that works, as the daemon does.")
    ] = BuilderName.auto,
    target: Annotated[
        ArchitectureName | None,
        typer.Option(help="Only count the kernels that TensorRT-RTX makes for an RTX 30, 40 or 50. Needs no GPU."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Build and verify TensorRT engines for this GPU now, so that the daemon need not at its first start."""
    from taktd.engines.backends.base import BackendOptions
    from taktd.engines.backends.placement import Placement
    from taktd.engines.backends.tensorrt.plan_cache import cache_folder
    from taktd.engines.kinds.registry import open_bundle

    if target and backend == BuilderName.tensorrt:
        raise typer.BadParameter(
            "TensorRT builds only for the GPU that it runs on. Leave out --backend or --target.", param_hint="--target"
        )
    opened, results = [open_bundle(folder) for folder in bundles], []
    if target:
        report_on(opened, target.value, as_json)
        return
    for bundle in opened:  # One at a time: they may never be served together.
        result, errors = Placement([bundle], BackendOptions(backend.value, must_keep_plans=True)).run(
            partial(_build, opened)
        )
        results.append(result)
        if not as_json:
            _print_result(result, errors)
    if as_json:
        print_json({"bundles": results, "cache": str(cache_folder())})
        return
    print_line(f"The engines are in {cache_folder()}. A daemon that runs as another user needs TAKTD_CACHE_DIR for it.")


def _build(others: "Sequence[Bundle]", choice: "Choice") -> tuple[dict[str, Any], str]:
    """What was built, and a sentence on its errors."""
    from taktd.engines.backends.tensorrt.backend import PlanBackend
    from taktd.engines.verify.loaded import load_bundle

    bundle, backend = choice.bundle, choice.backend
    assert isinstance(backend, PlanBackend)
    with progress() as announce:
        loaded = load_bundle(bundle, backend, announce, others)
        announce("Verifying")
        report = loaded.self_test()
    result = {
        "bundle": str(bundle.folder),
        **choice.summary,
        "backend_reason": choice.reason,
        "library": str(backend.library),
        "cuda_graphs": loaded.model.executor.cuda_graphs,
        "verification": report.figures,
        "stages": [
            {"name": stage.name, **asdict(backend.fusion_of(stage, bundle.folder))} for stage in loaded.variant.stages
        ],
    }
    return result, describe_errors(report, (case.answers_from for case in bundle.manifest.cases))


def _print_result(result: dict[str, Any], errors: str) -> None:
    print_line(f"{result['bundle']} is ready for {result['device']}. CUDA graphs: {result['cuda_graphs']}.")
    print_line(f"Built with {result['library']} ({result['backend_reason']}).")
    print_line(errors)
    counts = [
        (stage["name"], stage["softmax_nodes"], stage["fused_attention_kernels"])
        for stage in result["stages"]
        if stage["softmax_nodes"] != 0
    ]
    if counts:
        rows = ([name, figure(nodes, "d"), figure(fused, "d")] for name, nodes, fused in counts)
        print_table(["stage", "Softmax nodes", "fused attention kernels"], rows)
    if unfused := [name for name, nodes, fused in counts if nodes and fused < nodes]:
        print_line(f"Not every Softmax of {', '.join(unfused)} is in a fused kernel. Unfused attention is slower.")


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
