"""Options that several subcommands share."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer


class BackendName(str, Enum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"
    tensorrt = "tensorrt"


BundleArgument = Annotated[Path, typer.Argument(metavar="BUNDLE", help="A folder that `taktd convert` wrote.")]
BackendOption = Annotated[BackendName, typer.Option(help="What runs the model. Only cpu is available; auto picks it.")]
ThreadsOption = Annotated[int | None, typer.Option(min=1, max=1024, help="CPU threads. Default: one per core.")]
