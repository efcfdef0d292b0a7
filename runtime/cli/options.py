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


class Precision(str, Enum):
    fp32 = "fp32"
    fp16 = "fp16"
    int8 = "int8"
    fp8 = "fp8"
    int4 = "int4"
    nvfp4 = "nvfp4"


BundleArgument = Annotated[Path, typer.Argument(metavar="BUNDLE", help="A folder that `taktd convert` wrote.")]
BackendOption = Annotated[BackendName, typer.Option(help="What runs the model. auto takes the best that works.")]
EmulateFlag = Annotated[
    bool, typer.Option("--emulate", help="Imitate the GPU's variant on the CPU, to judge its accuracy.")
]
ThreadsOption = Annotated[int | None, typer.Option(min=1, max=1024, help="CPU threads. Default: one per core.")]
