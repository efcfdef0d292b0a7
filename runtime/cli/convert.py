"""taktd convert, and taktd draft, which writes the manifest for a user's own file."""

import gc
import math
import re
import shlex
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from taktd.runtime.cli.build import check_after_converting
from taktd.runtime.cli.options import AgainstOption, LeRobotPythonOption, PoliciesOption, PrecisionChoice, check_against
from taktd.runtime.cli.output import megabytes, print_line, progress
from taktd.runtime.cli.verify import describe_errors

_SOURCE_HELP = "A checkpoint's folder or Hugging Face id, an fp32 bundle, a YOLO's .onnx, or your own model's .toml."

_LONGEST_SIDE_PX = 2048


class TargetName(str, Enum):
    """The choices of --for."""

    cpu = "cpu"
    gpu = "gpu"


class ActionSpaceName(str, Enum):
    """The choices of --action-space."""

    absolute = "absolute"
    relative = "relative"
    velocity = "velocity"


def convert(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=_SOURCE_HELP)],
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="The folder to create.")],
    precision: Annotated[
        PrecisionChoice | None, typer.Option(help="The arithmetic of the linear layers. Default: fp32.")
    ] = None,
    only_for: Annotated[
        TargetName | None, typer.Option("--for", help="Leave out the variant for the other kind of device.")
    ] = None,
    solver_steps: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Fewer steps for a flow policy: faster, at a cost that is shown."),
    ] = None,
    timing: Annotated[
        bool, typer.Option(help="Without native kernels, time int8 on this CPU. Turn it off for another machine.")
    ] = True,
    static_scales: Annotated[
        bool, typer.Option("--static-scales", help="A plainer int8, for a GPU's compiler that refuses the usual one.")
    ] = False,
    compiles: Annotated[
        bool, typer.Option("--compile/--no-compile", help="Put the GPU's graphs through TensorRT-RTX, if it is there.")
    ] = True,
    calibration: Annotated[
        Path | None,
        typer.Option(
            metavar="DATASET|DIR",
            help="A LeRobot dataset, a recording, .npz observations or pictures. Default: training's, or synthetic.",
        ),
    ] = None,
    cases: Annotated[
        Path | None,
        typer.Option(metavar="DATASET|DIR", help="Cases to check and to store, with any answers of the original's."),
    ] = None,
    against: AgainstOption = None,
    lerobot_python: LeRobotPythonOption = None,
    training_data: Annotated[
        bool, typer.Option(help="Calibrate and judge on the training dataset, if it is on this machine.")
    ] = True,
    dataset: Annotated[
        str | None, typer.Option(metavar="ID|DIR", help="The training dataset. Default: train_config.json's.")
    ] = None,
    lerobot_version: Annotated[
        str | None, typer.Option(metavar="X.Y.Z", help="The release that trained it. Default: told from its files.")
    ] = None,
    fps: Annotated[float | None, typer.Option(metavar="N", help="The control rate in training, in Hz.")] = None,
    joints: Annotated[str | None, typer.Option(metavar="A,B,...", help="The action's joint names, in order.")] = None,
    action_space: Annotated[ActionSpaceName | None, typer.Option(help="What an action means.")] = None,
    rename: Annotated[
        list[str] | None, typer.Option(metavar="YOURS=MODELS", help="Accept an input under your name. Repeatable.")
    ] = None,
    optional_camera: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Let a robot leave this camera out. Repeatable.")
    ] = None,
    statistics: Annotated[
        str | None, typer.Option(metavar="DATASET", help="Whose statistics to use, if the checkpoint has several sets.")
    ] = None,
    unnormalized: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A feature that training left unnormalised. Repeatable.")
    ] = None,
    backbone: Annotated[
        str | None, typer.Option(metavar="ID|DIR", help="Where the backbone's config and tokenizer are.")
    ] = None,
    base: Annotated[
        str | None, typer.Option(metavar="ID|DIR", help="Where the policy is that a LoRA adapter was trained on.")
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(
            metavar="HEIGHTxWIDTH", help="The frames of a video VAE, or of a policy that does not record them."
        ),
    ] = None,
    memory_frames: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="How many frames SAM 2 remembers of a tracked object. 0: no tracking."),
    ] = None,
    embodiment: Annotated[
        str | None, typer.Option(metavar="TAG", help="The robot to keep, of a checkpoint that has several.")
    ] = None,
    preset: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The configuration that openpi trained with, such as pi05_libero."),
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=1024, help="Room for the instruction, if training set none.")
    ] = None,
    stills: Annotated[
        bool, typer.Option("--stills", help="Of a video VAE, keep only what encodes single frames, as a policy needs.")
    ] = False,
    encoder: Annotated[
        str | None, typer.Option(metavar="BUNDLE", help="The fp32 bundle of the VAE whose latents FastWAM reads.")
    ] = None,
    instruction: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="An instruction to embed for FastWAM. Repeatable.")
    ] = None,
    instructions: Annotated[
        Path | None, typer.Option(metavar="FILE", help="More instructions to embed, one on each line.")
    ] = None,
    text_encoder: Annotated[
        bool,
        typer.Option("--text-encoder", help="Keep FastWAM's large text encoder, so that it takes any instruction."),
    ] = False,
    reference: Annotated[
        Path | None,
        typer.Option(metavar="BUNDLE", help="The fp32 twin of a quantized model of your own, to hold it to."),
    ] = None,
    policy: PoliciesOption = None,
    tolerance: Annotated[
        list[str] | None,
        typer.Option(metavar="FIGURE=LIMIT", help="A limit for verification, such as latent_drift=0.2. Repeatable."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace BUNDLE if it is already a bundle.")] = False,
) -> None:
    """Turn a policy, a segmenter or a world model into a verified bundle."""
    from taktd.engines.backends.registry import BACKENDS, has_variant_for
    from taktd.engines.convert import pipeline
    from taktd.engines.convert.options import ConvertOptions
    from taktd.engines.families.checkpoint.config import Hints
    from taktd.engines.kinds.policy.accuracy import blindness_warning
    from taktd.engines.kinds.registry import describe, kind_of
    from taktd.engines.verify.run import not_compared

    check_against(against, lerobot_python)
    if fps is not None and not 0 < fps < math.inf:
        raise typer.BadParameter(f"expected a rate above 0, got {fps}", param_hint="--fps")
    hints = Hints(
        dataset=dataset,
        fps=fps,
        joints=None if joints is None else [name.strip() for name in joints.split(",")],
        action_space=action_space.value if action_space else None,
        rename=_pairs(rename, "--rename"),
        optional_cameras=optional_camera or (),
        statistics=statistics,
        unnormalized=unnormalized or (),
        backbone=backbone,
        base=base,
        size=None if size is None else _size(size),
        memory_frames=memory_frames,
        lerobot_version=lerobot_version,
        embodiment=embodiment,
        preset=preset,
        max_tokens=max_tokens,
        stills=stills,
        encoder=encoder,
        instructions=[*(instruction or ()), *(_lines(instructions) if instructions else ())],
        text_encoder=text_encoder,
    )
    options = ConvertOptions(
        precision=(precision or PrecisionChoice.fp32).value,
        calibration=calibration,
        cases=cases,
        tolerance=_limits(_pairs(tolerance, "--tolerance")),
        replace=force,
        hints=hints,
        only_for=only_for.value if only_for else None,
        times_kernels=timing,
        solver_steps=solver_steps,
        reference=reference,
        policies=tuple(policy or ()),
        against=against,
        lerobot_python=lerobot_python,
        uses_training_data=training_data,
        static_scales=static_scales,
    )
    # Graphs are millions of small objects, which the collector would walk again and again. Weights are freed by hand.
    gc.set_threshold(200_000)
    with progress() as announce:
        written, report = pipeline.convert(source, bundle, options, announce)

    manifest, first = written.manifest, written.manifest.variants[0]
    backends = [name for name in BACKENDS if has_variant_for(written, name)]
    print_line(
        f"Wrote {bundle}: {manifest.family}, {first.precision}, {megabytes(written.size_bytes)}, "
        f"for {', '.join(backends)}."
    )
    print_line(describe_errors(report, (case.answers_from for case in manifest.cases)))
    if sentence := not_compared(written, [case.answers_from for case in manifest.cases]):
        print_line(sentence)
    for warning in filter(None, [blindness_warning(manifest.yardsticks), *kind_of(written).warnings()]):
        print_line(f"Warning: {warning}")
    if "cpu" not in first.backends and not first.built_for:
        print_line(f"{first.precision} was emulated on this CPU. The GPU verifies it again at each start.")
    for note in manifest.notes:
        print_line(f"Note: {note}")
    if compiles:
        check_after_converting(written, static_scales)
    beside = f" {shlex.quote(encoder or needed['name'])}" if (needed := describe(written).get("encoder")) else ""
    print_line(f"Next: taktd serve {shlex.quote(str(bundle))}{beside}")


def _pairs(items: list[str] | None, flag: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items or ():
        key, _, value = (part.strip() for part in item.partition("="))
        if not key or not value or pairs.setdefault(key, value) != value:
            raise typer.BadParameter(f"expected NAME=VALUE with each name once, got {item!r}", param_hint=flag)
    return pairs


def _lines(path: Path) -> list[str]:
    from taktd.engines.documents import read_text
    from taktd.engines.errors import CheckpointError

    lines = [line.strip() for line in read_text(path, CheckpointError, kind="text").split("\n") if line.strip()]
    if not lines:
        raise typer.BadParameter(f"{path} is empty; write one instruction on each line", param_hint="--instructions")
    return lines


def _size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,4})\s*[xX×,]\s*([0-9]{1,4})\s*", text)
    if not match or not all(1 <= int(side) <= _LONGEST_SIDE_PX for side in match.groups()):
        raise typer.BadParameter(
            f"expected sides of up to {_LONGEST_SIDE_PX}, such as 240x320; got {text!r}", param_hint="--size"
        )
    return int(match[1]), int(match[2])


def _limits(changes: dict[str, str]) -> dict[str, float]:
    """Which figures there are depends on the model."""
    try:
        limits = {name: float(text) for name, text in changes.items()}
    except ValueError:
        limits = {"": math.nan}
    if not all(0 < limit < math.inf for limit in limits.values()):
        raise typer.BadParameter(
            f"expected limits greater than 0, got {', '.join(changes.values())}", param_hint="--tolerance"
        )
    return limits


def draft(
    model: Annotated[Path, typer.Argument(metavar="FILE", help="An .onnx file, or a TensorRT .engine or .plan.")],
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The .toml file to write. Default: one beside the model.")
    ] = None,
) -> None:
    """Write a manifest to fill in, for an engine or an ONNX file of your own."""
    from taktd.engines.convert.imported.draft import write_draft

    destination = output or model.parent / f"{model.stem}.toml"
    if destination.suffix.lower() != ".toml":
        raise typer.BadParameter(f"expected a name that ends in .toml, got {destination}", param_hint="--output")
    write_draft(model, destination)
    print_line(f'Wrote {destination}. Check it and fill in each "?".')
    print_line(f"Next: taktd convert {shlex.quote(str(destination))} BUNDLE --cases DIR")
