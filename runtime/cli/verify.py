"""taktd verify"""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from taktd.runtime.cli.options import BackendName, BackendOption, BundleArgument, EmulateFlag, ThreadsOption
from taktd.runtime.cli.output import JsonFlag, figure, print_json, print_line, print_table, progress

if TYPE_CHECKING:
    from taktd.engines.verify.compare import Report

_SOURCES = {
    "lerobot": "LeRobot's answers",
    "pytorch": "the training script's answers",
    "float32_graph": "taktd's own float32 graph",
    "given": "the answers that were given",
    "import": "the model's own answers when it was imported",
    "cases": "the answers in the cases",
    "reference": "the reference bundle",
}


def verify(
    bundle: BundleArgument,
    cases: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A folder of .npz cases. Default: the bundle's own.")
    ] = None,
    reference: Annotated[
        Path | None, typer.Option(metavar="BUNDLE", help="An fp32 bundle that answers the cases that have no answer.")
    ] = None,
    backend: BackendOption = BackendName.auto,
    threads: ThreadsOption = None,
    emulate: EmulateFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure a bundle's error on this device. Exits with 1 if it is over the bundle's limits."""
    from taktd.engines.backends.placement import Placement, Wishes
    from taktd.engines.bundle.store import open_bundle
    from taktd.engines.verify.run import verify_bundle

    with Placement([open_bundle(bundle)], Wishes(backend.value, threads, emulate)) as placement, progress() as announce:
        (choice,) = placement.choices
        result = verify_bundle(bundle, choice.backend, cases, reference, announce)
    report, limits = result.report, result.tolerance
    if as_json:
        context = {"answers_from": result.answers_from, "tolerance": limits.model_dump()}
        print_json(asdict(report) | context | choice.summary)
    else:
        rows = (
            [
                joint.name,
                *map(figure, (joint.sigma, joint.max_error, joint.rms_error, joint.max_sigma, joint.rms_sigma)),
            ]
            for joint in report.joints
        )
        print_table(["joint", "σ (units)", "max error (units)", "RMS (units)", "max error (σ)", "RMS (σ)"], rows)
        print_line(f"\nσ is {report.sigma_from}.")
        print_line(f"Ran as {choice}.")
        print_line(describe_errors(report, result.answers_from))
        if reference and "reference" not in result.answers_from:
            print_line("--reference was not used: every case has its own answer.")
        print_line(
            f"Limits: largest {limits.action_max_sigma:g} σ, RMS {limits.action_rms_sigma:g} σ, "
            f"latent drift {limits.latent_drift:g}."
        )
        print_line("Passed." if report.passed else f"FAILED: {'; '.join(report.failures)}.")
    raise typer.Exit(0 if report.passed else 1)


def name_sources(answers_from: Iterable[str]) -> str:
    return " and ".join(_SOURCES.get(source, source) for source in sorted(set(answers_from)))


def describe_errors(report: "Report", answers_from: Iterable[str]) -> str:
    text = (
        f"Action error on {len(report.cases)} cases, against {name_sources(answers_from)}: largest "
        f"{figure(report.action_max_sigma)} σ, RMS {figure(report.action_rms_sigma)} σ; "
        f"latent drift {figure(report.latent_drift)}."
    )
    if seen := sum(case.used_for_calibration for case in report.cases):
        text += f" {seen} of the cases were used for calibration, so these figures are optimistic."
    return text
