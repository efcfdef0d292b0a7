"""taktd build"""

from pathlib import Path
from typing import Annotated

import typer

from taktd.runtime.cli.output import print_line, progress
from taktd.runtime.cli.verify import describe_errors


def build(
    bundles: Annotated[list[Path], typer.Argument(metavar="BUNDLE...", help="Folders that `taktd convert` wrote.")],
) -> None:
    """Build and verify TensorRT engines for this GPU now, so that the daemon need not at its first start."""
    from taktd.engines.backends.gpu.plan_cache import cache_folder
    from taktd.engines.backends.placement import Placement, Wishes
    from taktd.engines.bundle.store import open_bundle
    from taktd.engines.model import load_model

    # One at a time: they may never be served together.
    opened = [open_bundle(folder) for folder in bundles]
    for bundle in opened:
        with Placement([bundle], Wishes("tensorrt", must_keep_plans=True)) as placement, progress() as announce:
            backend = placement.choices[0].backend
            model = load_model(bundle, backend, announce, opened)
            announce("Verifying")
            report, graphs = model.prove(), model.cuda_graphs
        print_line(f"{bundle.folder} is ready for {backend.device_name}. CUDA graphs: {graphs}.")
        print_line(describe_errors(report, (case.answers_from for case in bundle.manifest.cases)))
    print_line(f"The engines are in {cache_folder()}. A daemon that runs as another user needs TAKTD_CACHE_DIR for it.")
