"""taktd draft"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from taktd.runtime.cli.output import print_line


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
