"""taktd verify"""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from taktd.runtime.cli.options import (
    BackendName,
    BackendOption,
    BundleArgument,
    EmulateFlag,
    EncoderOption,
    PoliciesOption,
    ThreadsOption,
)
from taktd.runtime.cli.output import JsonFlag, figure, print_json, print_line, print_table, progress

if TYPE_CHECKING:
    from taktd.engines.backends.placement import Choice
    from taktd.engines.background.compare import Findings
    from taktd.engines.bundle.manifest import Change, Yardsticks
    from taktd.engines.verify.compare import JointError, Report

_SOURCES = {
    "lerobot": "LeRobot's answers",
    "pytorch": "the training script's answers",
    "float32_graph": "taktd's own float32 graph",
    "given": "the answers that were given",
    "import": "the model's own answers when it was imported",
    "cases": "the answers in the cases",
    "recording": "the recorded actions",
    "reference": "the reference bundle",
}


def verify(
    bundle: BundleArgument,
    cases: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A folder of .npz cases, or a recording. Default: the bundle's own."),
    ] = None,
    reference: Annotated[
        Path | None, typer.Option(metavar="BUNDLE", help="An fp32 bundle that answers the cases that have no answer.")
    ] = None,
    encoder: EncoderOption = None,
    policy: PoliciesOption = None,
    backend: BackendOption = BackendName.auto,
    threads: ThreadsOption = None,
    emulate: EmulateFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure a bundle's error on this device. Exits with 1 if it is over the bundle's limits."""
    from taktd.engines.backends.placement import BackendOptions, Placement
    from taktd.engines.bundle.store import open_bundle

    opened = open_bundle(bundle)
    if (policy and opened.manifest.kind != "world") or (encoder and opened.manifest.kind != "policy"):
        raise typer.BadParameter("--policy goes with a world model, and --encoder with a policy", param_hint="BUNDLE")

    def measure(choice: "Choice") -> bool:
        """Answers that are off are the result here, and no reason to go on to the next backend."""
        if opened.manifest.policy:
            return _verify_policy(choice, cases, reference, encoder, as_json)
        return _verify_background(choice, cases, reference, policy or [], as_json)

    passed = Placement([opened], BackendOptions(backend.value, threads, emulate)).run(measure)
    raise typer.Exit(0 if passed else 1)


def _verify_background(
    choice: "Choice", cases: Path | None, reference: Path | None, policies: list[Path], as_json: bool
) -> bool:
    from taktd.engines.background.compare import unchecked
    from taktd.engines.verify.run import check_readers, verify_background

    with progress() as announce:
        result = verify_background(choice.bundle.folder, choice.backend, cases, reference, announce)
        readers = check_readers(choice.bundle, policies, choice.backend)
    findings = result.report
    failures = findings.failures + [failure for report in readers for failure in report.failures]
    if as_json:
        actions = {
            name: max((getattr(report, name) for report in readers), default=None)
            for name in ("action_max_sigma", "action_rms_sigma")
        }
        verdict = {
            "passed": not failures,
            "failures": failures,
            "latent_drift": None,
            **dict.fromkeys(result.tolerance),
            **actions,
            **findings.figures,
        }
        context = {"answers_from": result.answers_from, "tolerance": result.tolerance}
        used = {"cases": asdict(findings)["cases"], "made_up_left_out": result.made_up_left_out}
        print_json(verdict | used | context | choice.summary)
        return not failures
    rows = ([name, figure(value), figure(result.tolerance.get(name))] for name, value in findings.figures.items())
    print_table(["figure", "worst case", "limit"], rows)
    print_line(f"\nRan as {choice}.")
    print_line(describe_errors(findings, result.answers_from))
    print_made_up(result.made_up_left_out)
    if note := unchecked(result.tolerance, findings.figures):
        print_line(note)
    for folder, report in zip(policies, readers, strict=True):
        print_line(f"{folder} on these latents. {describe_errors(report, ['cases'])}")
    print_line(f"FAILED: {'; '.join(failures)}." if failures else "Passed.")
    return not failures


def _verify_policy(
    choice: "Choice", cases: Path | None, reference: Path | None, encoder: Path | None, as_json: bool
) -> bool:
    from taktd.engines.verify.run import verify_bundle
    from taktd.engines.verify.yardsticks import blindness_warning

    with progress() as announce:
        result = verify_bundle(choice.bundle.folder, choice.backend, cases, reference, announce, encoder)
    report, limits = result.report, result.tolerance
    warnings = list(filter(None, [blindness_warning(result.yardsticks)]))
    if (solver := choice.bundle.policy.solver).trained_steps and cases:
        warnings.append(
            f"this bundle takes {solver.steps} solver steps. Against answers that were made with "
            f"{solver.trained_steps}, the error includes the cost of that."
        )
    if as_json:
        context = {"answers_from": result.answers_from, "tolerance": limits.model_dump(), "warnings": warnings}
        yardsticks = {"yardsticks": result.yardsticks and result.yardsticks.model_dump()}
        print_json(
            asdict(report) | context | yardsticks | {"made_up_left_out": result.made_up_left_out} | choice.summary
        )
    else:
        print_joints(report.joints, report.sigma_from, "error")
        print_line(f"Ran as {choice}.")
        print_line(describe_errors(report, result.answers_from))
        print_made_up(result.made_up_left_out)
        if reference and "reference" not in result.answers_from:
            print_line("--reference was not used: every case has its own answer.")
        print_line(
            f"Limits: largest {limits.action_max_sigma:g} σ, RMS {limits.action_rms_sigma:g} σ, "
            f"latent drift {limits.latent_drift:g}."
        )
        _print_yardsticks(report, result.yardsticks)
        for warning in warnings:
            print_line(f"Warning: {warning}")
        print_line("Passed." if report.passed else f"FAILED: {'; '.join(report.failures)}.")
    return report.passed


def _print_yardsticks(report: "Report", yardsticks: "Yardsticks | None") -> None:
    from taktd.engines.verify.yardsticks import CAMERA_NOISE_LEVELS

    if yardsticks is None:
        print_line("To see these beside the effect of camera noise, give a float32 bundle with --reference.")
        return
    changes: dict[str, Report | Change | None] = {
        "this bundle's error": report,
        f"float32, with camera noise of {CAMERA_NOISE_LEVELS} grey levels": yardsticks.camera_noise,
        "float32, with other frames": yardsticks.other_frames,
        "float32, with another observation": yardsticks.other_observation,
    }
    rows = ([name, figure(each.action_rms_sigma), figure(each.latent_drift)] for name, each in changes.items() if each)
    print_line()
    print_table(["", "action RMS (σ)", "latent drift"], rows)
    print_line()


def print_made_up(left_out: int) -> None:
    from taktd.engines.verify.recording.reader import made_up_note

    if left_out:
        print_line(made_up_note(left_out))


def print_joints(joints: "Iterable[JointError]", sigma_from: str, what: str) -> None:
    rows = (
        [joint.name, *map(figure, (joint.sigma, joint.max_error, joint.rms_error, joint.max_sigma, joint.rms_sigma))]
        for joint in joints
    )
    print_table(["joint", "σ (units)", f"max {what} (units)", "RMS (units)", f"max {what} (σ)", "RMS (σ)"], rows)
    print_line(f"\nσ is {sigma_from}.")


def name_sources(answers_from: Iterable[str]) -> str:
    return " and ".join(_SOURCES.get(source, source) for source in sorted(set(answers_from)))


def describe_errors(report: "Report | Findings", answers_from: Iterable[str]) -> str:
    scope, figures = f"on {len(report.cases)} cases, against {name_sources(answers_from)}", report.figures
    if "action_rms_sigma" in figures:
        text = (
            f"Action error {scope}: largest {figure(figures['action_max_sigma'])} σ, "
            f"RMS {figure(figures['action_rms_sigma'])} σ; latent drift {figure(figures.get('latent_drift'))}."
        )
    else:
        text = f"At worst, {scope}: {', '.join(f'{name} {figure(value)}' for name, value in figures.items())}."
    if seen := sum(case.used_for_calibration for case in report.cases):
        text += f" {seen} of the cases were used for calibration, so these figures are optimistic."
    if cost := getattr(report, "fewer_steps", None):
        text += (
            f"\nTaking {cost.steps} of {cost.trained_steps} solver steps, it is {figure(cost.action_rms_sigma)} σ RMS "
            f"from the checkpoint's actions, and at most {figure(cost.action_max_sigma)} σ."
        )
    return text
