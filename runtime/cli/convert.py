"""taktd convert"""

import math
import shlex
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from taktd.runtime.cli.options import Precision
from taktd.runtime.cli.output import megabytes, print_line, progress
from taktd.runtime.cli.verify import describe_errors

if TYPE_CHECKING:
    from taktd.engines.bundle.manifest import Precision as PrecisionName
    from taktd.engines.bundle.manifest import Tolerance


_SOURCE_HELP = "A pretrained_model folder, a Hugging Face id, an fp32 bundle, or a manifest from `taktd draft`."


class Target(str, Enum):
    cpu = "cpu"
    gpu = "gpu"


class ActionSpace(str, Enum):
    absolute = "absolute"
    relative = "relative"
    velocity = "velocity"


def convert(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=_SOURCE_HELP)],
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="The folder to create.")],
    precision: Annotated[
        Precision | None, typer.Option(help="The arithmetic of the linear layers. Default: fp32.")
    ] = None,
    only_for: Annotated[
        Target | None, typer.Option("--for", help="Leave out the variant for the other kind of device.")
    ] = None,
    calibration: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Your robot's .npz observations. Default: synthetic ones.")
    ] = None,
    cases: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Cases with LeRobot's answers, to check against and to store.")
    ] = None,
    dataset: Annotated[
        str | None, typer.Option(metavar="ID|DIR", help="The training dataset. Default: train_config.json's.")
    ] = None,
    fps: Annotated[float | None, typer.Option(metavar="N", help="The control rate in training, in Hz.")] = None,
    joints: Annotated[str | None, typer.Option(metavar="A,B,...", help="The action's joint names, in order.")] = None,
    action_space: Annotated[ActionSpace | None, typer.Option(help="What an action means.")] = None,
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
    tolerance: Annotated[
        list[str] | None,
        typer.Option(metavar="FIGURE=LIMIT", help="A limit for verification, such as latent_drift=0.2. Repeatable."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace BUNDLE if it is already a bundle.")] = False,
) -> None:
    """Turn a LeRobot checkpoint, or an engine of your own, into a verified bundle."""
    from taktd.engines import convert as conversion
    from taktd.engines.checkpoint.interface import Hints
    from taktd.engines.errors import CheckpointError
    from taktd.engines.imported.bundle import import_model
    from taktd.engines.imported.description import read_description
    from taktd.engines.imported.model_file import SUFFIXES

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
    )
    changes, path = _pairs(tolerance, "--tolerance"), Path(source)
    if path.suffix.lower() in SUFFIXES and path.is_file():
        raise CheckpointError(f"{source} needs a manifest. `taktd draft {shlex.quote(source)}` writes one to fill in.")
    with progress() as announce:
        if path.suffix.lower() == ".toml" and not path.is_dir():
            if precision or only_for or calibration or hints != Hints():
                raise CheckpointError(
                    f"only --cases, --tolerance and --force go here. Set fps, space, joints and names in {source}."
                )
            limits = _tolerance(read_description(path).precision, changes)
            written, report = import_model(
                path, bundle, cases=cases, tolerance=limits, replace=force, progress=announce
            )
        else:
            chosen = precision or Precision.fp32
            limits = _tolerance(chosen.value, changes)
            options = conversion.ConvertOptions(
                chosen.value, calibration, cases, limits, force, hints, only_for.value if only_for else None
            )
            written, report = conversion.convert(source, bundle, options, announce)

    manifest, first = written.manifest, written.manifest.variants[0]
    backends = [name for name in ("tensorrt", "cuda", "cpu") if written.has_variant_for(name)]
    print_line(
        f"Wrote {bundle}: {manifest.family}, {first.precision}, {megabytes(written.size_bytes)}, "
        f"for {', '.join(backends)}."
    )
    print_line(describe_errors(report, (case.answers_from for case in manifest.cases)))
    if "cpu" not in first.backends and not first.built_for:
        print_line(f"{first.precision} was emulated on this CPU. The GPU verifies it again at each start.")
    for note in manifest.notes:
        print_line(f"Note: {note}")
    print_line(f"Next: taktd serve {shlex.quote(str(bundle))}")


def _pairs(items: list[str] | None, flag: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items or ():
        key, _, value = (part.strip() for part in item.partition("="))
        if not key or not value or pairs.setdefault(key, value) != value:
            raise typer.BadParameter(f"expected NAME=VALUE with each name once, got {item!r}", param_hint=flag)
    return pairs


def _tolerance(precision: "PrecisionName", changes: dict[str, str]) -> "Tolerance":
    from taktd.engines.bundle.manifest import Tolerance
    from taktd.engines.documents import parse
    from taktd.engines.errors import CheckpointError, listing
    from taktd.engines.verify.compare import DEFAULT_TOLERANCE

    limits = DEFAULT_TOLERANCE[precision].model_dump()
    if unknown := changes.keys() - limits.keys():
        raise typer.BadParameter(f"expected {listing(limits)}; got {listing(unknown)}", param_hint="--tolerance")
    return parse(Tolerance, limits | changes, "--tolerance", CheckpointError)
