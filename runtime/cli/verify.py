"""taktd verify and taktd replay: a bundle against reference outputs, or against a recording."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from taktd.runtime.cli.options import (
    AgainstOption,
    BackendName,
    BackendOption,
    BundleArgument,
    EmulateFlag,
    EncoderOption,
    LeRobotPythonOption,
    PoliciesOption,
    ThreadsOption,
    check_against,
    check_plot,
)
from taktd.runtime.cli.output import JsonFlag, figure, print_json, print_line, print_table, progress

if TYPE_CHECKING:
    from taktd.engines.backends.placement import Choice
    from taktd.engines.bundle.manifest import SensitivityBaselines
    from taktd.engines.kinds.cases import Report
    from taktd.engines.kinds.policy.accuracy import JointError
    from taktd.engines.verify.demonstrations import Demonstrations
    from taktd.engines.verify.run import Verification

_ACTION_FIGURES = ("action_max_sigma", "action_rms_sigma")
_SOURCES = {
    "lerobot": "LeRobot's answers",
    "openpi": "openpi's answers",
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
        typer.Option(metavar="DATASET|DIR", help="A dataset, a recording or .npz cases. Default: the bundle's own."),
    ] = None,
    against: AgainstOption = None,
    lerobot_python: LeRobotPythonOption = None,
    backbone: Annotated[str | None, typer.Option(metavar="ID|DIR", help="As in `convert`, for --against.")] = None,
    base: Annotated[str | None, typer.Option(metavar="ID|DIR", help="As in `convert`, for --against.")] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw each joint's chunks over a dataset's recorded actions.")
    ] = None,
    reference: Annotated[
        Path | None, typer.Option(metavar="BUNDLE", help="An fp32 bundle that answers the cases that have no answer.")
    ] = None,
    encoder: EncoderOption = None,
    policy: PoliciesOption = None,
    backend: BackendOption = BackendName.auto,
    threads: ThreadsOption = None,
    emulate: EmulateFlag = False,
    native_kernels: Annotated[bool, typer.Option(help="As in `serve`: for int8 on a CPU.")] = True,
    as_json: JsonFlag = False,
) -> None:
    """Measure a bundle's error on this device. Exits with 1 if it is over the bundle's limits."""
    from taktd.engines.backends.base import BackendOptions
    from taktd.engines.backends.placement import Placement
    from taktd.engines.kinds.registry import open_bundle
    from taktd.engines.verify.dataset.info import is_dataset
    from taktd.engines.verify.proof import LeRobotSetup
    from taktd.engines.verify.run import not_compared, verify_bundle, verify_policies_on

    opened = open_bundle(bundle)
    if (policy and opened.manifest.kind != "world") or (encoder and opened.manifest.kind != "policy"):
        raise typer.BadParameter("--policy goes with a world model, and --encoder with a policy", param_hint="BUNDLE")
    check_against(against, lerobot_python)
    if plot:
        if not (cases and is_dataset(cases) and opened.manifest.kind == "policy"):
            raise typer.BadParameter("it draws a policy's actions, and needs --cases DATASET", param_hint="--plot")
        check_plot(plot)
    setup = LeRobotSetup(against, lerobot_python, backbone, base) if against else None

    def measure(choice: "Choice") -> bool:
        """Answers that are off are the result here, and no reason to go on to the next backend."""
        with progress() as announce:
            result = verify_bundle(bundle, choice.backend, cases, reference, announce, encoder, setup)
            readers = verify_policies_on(opened, policy or [], choice.backend)
        failures = [failure for report in (result.report, *readers) for failure in report.failures]
        caveat = not_compared(opened, result.answers_from)
        if plot and result.demonstrations:
            result.demonstrations.plot(plot, _model_labels(result, choice))
        if as_json:
            verdict = {"passed": not failures, "failures": failures, "not_compared": caveat}
            print_json(verdict | _as_json(result, readers) | choice.summary)
            return not failures
        _print_result(result, choice, has_reference=reference is not None)
        for folder, report in zip(policy or [], readers, strict=True):
            print_line(f"{folder} on these latents. {describe_errors(report, ['cases'])}")
        if caveat:
            print_line(caveat)
        print_line(f"FAILED: {'; '.join(failures)}." if failures else "Passed.")
        return not failures

    options = BackendOptions(backend.value, threads, emulate, native_kernels=native_kernels)
    passed = Placement([opened], options).run(measure)
    raise typer.Exit(0 if passed else 1)


def _as_json(result: "Verification", readers: "list[Report]") -> dict[str, Any]:
    """A figure that was not measured is null. A world model's action errors are those of its --policy."""
    report, unmeasured = result.report, dict.fromkeys(["latent_drift", *result.report.limits])
    shown = result.demonstrations
    return {
        **unmeasured,
        **{name: max((each.figures[name] for each in readers), default=None) for name in _ACTION_FIGURES},
        **report.figures,
        **asdict(report)["details"],
        "cases": [asdict(case) | unmeasured | case.figures for case in report.cases],
        "answers_from": result.answers_from,
        "tolerance": report.limits,
        "warnings": result.warnings,
        "yardsticks": result.baselines and result.baselines.model_dump(),
        "made_up_left_out": result.made_up_left_out,
        "lerobot_version": result.lerobot_version,
        "recorded_actions": shown and {"episodes": shown.episodes} | {k: asdict(v) for k, v in shown.errors().items()},
    }


def _print_result(result: "Verification", choice: "Choice", *, has_reference: bool) -> None:
    report = result.report
    if joints := report.details.get("joints"):
        print_joints(joints, report.details["sigma_from"], "error")
        print_line()
    rows = ([name, figure(report.figures.get(name)), figure(limit)] for name, limit in report.limits.items())
    print_table(["figure", "over all cases", "limit"], rows)
    print_line(f"\nRan as {choice}.")
    print_line(describe_errors(report, result.answers_from))
    print_made_up(result.made_up_left_out)
    if has_reference and "reference" not in result.answers_from:
        print_line("--reference was not used: every case has its own answer.")
    if result.lerobot_version:
        print_line(f"LeRobot {result.lerobot_version} gave them just now, in float32.")
    if result.demonstrations:
        _print_demonstrations(result.demonstrations, _model_labels(result, choice))
    if result.baselines:
        _print_baselines(report, result.baselines)
    for note in result.notes:
        print_line(note)
    for warning in result.warnings:
        print_line(f"Warning: {warning}")


def _model_labels(result: "Verification", choice: "Choice") -> dict[str, str]:
    other = "openpi" if "openpi" in result.answers_from else "the reference"
    judge = "LeRobot" if result.lerobot_version else other
    return {"float32": f"float32, {judge}", "this": f"{choice.summary['precision']}, this bundle"}


def _print_demonstrations(shown: "Demonstrations", labels: dict[str, str]) -> None:
    errors = shown.errors()
    rows = [
        [joints[0].name, *(f"{figure(joint.rms_error)} ({figure(joint.rms_sigma)} σ)" for joint in joints)]
        for joints in zip(*(error.joints for error in errors.values()), strict=True)
    ]
    rows.append(["all", *(f"{figure(error.action_rms_sigma)} σ" for error in errors.values())])
    print_line(f"\nRMS distance from the recorded actions of {len(shown.episodes)} episodes. It has no limit.")
    print_line("Calibration never takes those episodes, but training may have seen them.")
    print_table(["joint", *(labels[model] for model in errors)], rows)


def _print_baselines(report: "Report", baselines: "SensitivityBaselines") -> None:
    from taktd.engines.kinds.policy.accuracy import CAMERA_NOISE_LEVELS

    changes = {
        f"float32, with camera noise of {CAMERA_NOISE_LEVELS} grey levels": baselines.camera_noise,
        "float32, with other frames": baselines.other_frames,
        "float32, with another observation": baselines.other_observation,
    }
    figures = {"this bundle's error": report.figures} | {name: dict(each) for name, each in changes.items() if each}
    rows = (
        [name, figure(each["action_rms_sigma"]), figure(each.get("latent_drift"))] for name, each in figures.items()
    )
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


def describe_errors(report: "Report", answers_from: Iterable[str]) -> str:
    text = f"{report.title} on {len(report.cases)} cases, against {name_sources(answers_from)}: {report.summary}."
    if seen := sum(case.used_for_calibration for case in report.cases):
        text += f" {seen} of the cases were used for calibration, so these figures are optimistic."
    if cost := report.details.get("fewer_steps"):
        text += (
            f"\nTaking {cost.steps} of {cost.trained_steps} solver steps, it is {figure(cost.action_rms_sigma)} σ RMS "
            f"from the checkpoint's actions, and at most {figure(cost.action_max_sigma)} σ."
        )
    return text


def replay(
    recording: Annotated[
        Path, typer.Argument(metavar="RECORDING[:MODEL]", help="The folder of `taktd serve --record`, or one file.")
    ],
    bundle: BundleArgument,
    last: Annotated[int | None, typer.Option(metavar="N", min=1, help="Only the newest requests.")] = None,
    encoder: EncoderOption = None,
    backend: BackendOption = BackendName.auto,
    threads: ThreadsOption = None,
    emulate: EmulateFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Run a flight recording through a policy, and show for each joint how far it is from what the robot was given."""
    from taktd.engines.backends.base import BackendOptions
    from taktd.engines.backends.placement import Choice, Placement
    from taktd.engines.kinds.policy.model import Policy
    from taktd.engines.kinds.policy.spec import PolicySpec
    from taktd.engines.kinds.registry import open_bundle
    from taktd.engines.progress import announced
    from taktd.engines.verify.loaded import load_bundle
    from taktd.engines.verify.recording.reader import read_recording
    from taktd.engines.verify.replay import Replay
    from taktd.engines.verify.replay import replay as run

    with progress() as announce:
        announce(f"Reading {recording}")
        damage: list[str] = []
        made_up: list[int] = []
        requests = read_recording(recording, damage.append, made_up.append)[-(last or 0) :]

        def replay_on(choice: Choice) -> tuple[Choice, Replay]:
            announce(f"Loading {bundle}")
            choice.bundle.spec_of(PolicySpec)
            model = load_bundle(
                choice.bundle, choice.backend, announce, [open_bundle(encoder)] if encoder else ()
            ).model
            assert isinstance(model, Policy)
            return choice, run(model, announced(requests, "Replaying", announce))

        choice, result = Placement([open_bundle(bundle)], BackendOptions(backend.value, threads, emulate)).run(
            replay_on
        )
    if as_json:
        left_out = {"damage": damage, "made_up_left_out": sum(made_up)}
        print_json(asdict(result) | choice.summary | {"fingerprint": choice.bundle.fingerprint} | left_out)
        return
    print_joints(result.joints, result.sigma_from, "difference")
    for origin in result.recorded_with:
        is_this = str(origin["fingerprint"]).startswith(choice.bundle.fingerprint[:8])
        which = "this bundle" if is_this else f"another bundle ({origin['fingerprint']})"
        print_line(
            f"Recorded: {origin['requests']} requests to {which}, as {origin['precision']}, {origin['backend']}."
        )
    print_made_up(sum(made_up))
    print_line(f"Replayed as {choice}.")
    print_line(f"{result.identical} of {result.requests} chunks are the same, bit for bit.")
    for problem in damage:
        print_line(f"Warning: {problem}")
    if result.worst_request:
        print_line(f"The largest difference is {figure(result.action_max_sigma)} σ, in {result.worst_request}.")
    if result.with_other_noise:
        print_line(f"{result.with_other_noise} had noise that does not fit this bundle, so they differ by chance too.")
