"""taktd serve"""

import logging
import os
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from taktd.engines.builtin import SERVED_BY_DEFAULT
from taktd.robots.wire import DEFAULT_ENDPOINT
from taktd.runtime.cli.options import (
    BackendName,
    BackendOption,
    EmulateFlag,
    ProfilesOption,
    SysfsOption,
    ThreadsOption,
)
from taktd.runtime.errors import StartupError


def serve(
    bundles: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[[NAME=]BUNDLE]...", help="NAME defaults to the folder's. Default: the built-in models."
        ),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A TOML file of models and their devices.")
    ] = None,
    bind: Annotated[str, typer.Option(metavar="URL", help="Where to listen: tcp:// or ipc://.")] = DEFAULT_ENDPOINT,
    backend: BackendOption = BackendName.auto,
    threads: ThreadsOption = None,
    emulate: EmulateFlag = False,
    cuda_graphs: Annotated[bool, typer.Option(help="On a GPU, replay each request as a CUDA graph.")] = True,
    metrics: Annotated[str | None, typer.Option(metavar="[HOST:]PORT", help="Serve Prometheus metrics there.")] = None,
    telemetry: Annotated[bool, typer.Option(help="Read the power and temperature sensors.")] = True,
    sysfs_root: SysfsOption = Path("/sys"),
    energy_profile: ProfilesOption = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Allow an address that other machines reach, with no authentication.")
    ] = False,
) -> None:
    """Load and verify bundles, then answer requests until stopped."""
    from taktd.engines.backends.placement import Placement, Wishes
    from taktd.engines.bundle.store import open_bundle
    from taktd.runtime.config import Assignment, read_models
    from taktd.runtime.endpoint import metrics_address
    from taktd.runtime.server import Server
    from taktd.telemetry.bridge.profile import load_profiles
    from taktd.telemetry.monitor import Monitor

    address = None if metrics is None else metrics_address(metrics, insecure=insecure)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("taktd").setLevel(logging.INFO)
    models = read_models(config) if config else {}
    if not bundles and not models:
        logging.getLogger("taktd").info("no bundle was given: serving the built-in models, which are for the simulator")
        bundles = [str(folder) for folder in SERVED_BY_DEFAULT]
    models |= {name: Assignment(folder) for name, folder in _named_folders(bundles or [], models).items()}
    wishes, devices = Wishes(backend.value, threads, emulate, cuda_graphs), [model.device for model in models.values()]
    placement = Placement([open_bundle(model.folder) for model in models.values()], wishes, devices)
    profiles, warnings = load_profiles(energy_profile or [], sysfs_root)
    with Monitor(sysfs_root, profiles, enabled=telemetry) as monitor, ExitStack() as stack:
        server = Server(placement, list(models), monitor, bind, insecure=insecure, warnings=warnings)
        if address:
            _serve_metrics(stack, *address, server.health.report)
        finished = server.run()
    if not finished:
        # Python's own shutdown would free the model under the thread that is still running it.
        os._exit(0)


def _serve_metrics(stack: ExitStack, host: str, port: int, report: Callable[[], dict[str, Any]]) -> None:
    from taktd.telemetry.metrics import serving_metrics

    try:
        port = stack.enter_context(serving_metrics(host, port, report))
    except OSError as cause:
        raise StartupError(
            f"cannot serve metrics on {host}:{port}: {cause.strerror}. Choose another --metrics."
        ) from cause
    logging.getLogger("taktd").info("metrics on http://%s:%d/metrics", f"[{host}]" if ":" in host else host, port)


def _named_folders(arguments: list[str], taken: Collection[str]) -> dict[str, Path]:
    folders: dict[str, Path] = {}
    for argument in arguments:
        name, _, path = argument.partition("=")
        # Training runs often have folders such as lr=1e-4.
        if not name or not path or "/" in name or Path(argument).is_dir():
            name, path = Path(os.path.abspath(argument)).name, argument  # noqa: PTH100  (keeps a symlink's name)
        if name in folders or name in taken:
            raise StartupError(f"two models are named {name!r}. Give each a name of its own with NAME=BUNDLE.")
        folders[name] = Path(path).expanduser()
    return folders
