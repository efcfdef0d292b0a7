"""taktd serve"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from taktd.runtime.cli.output import print_line, print_table
from taktd.runtime.supervision.signals import ignore_signals, release_signals

if TYPE_CHECKING:
    from taktd.runtime.config.sources import Sources


def serve(
    bundles: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME=]BUNDLE", help="NAME defaults to the folder's. Default: the built-in models."),
    ] = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="A TOML file of settings and models.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Check and show the settings, and serve nothing.")] = False,
    bind: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL", help="Where to listen: tcp:// or ipc://. Repeatable. Default: loopback, port 5555."
        ),
    ] = None,
    listen: Annotated[
        list[str] | None,
        typer.Option(metavar="PROTOCOL=URL", help="Also speak gr00t, gr00t-n1.5, vla.cpp, openpi or vla-eval there."),
    ] = None,
    key: Annotated[
        str | None, typer.Option(metavar="FILE", help="The daemon's .key_secret. Then tcp:// needs CURVE.")
    ] = None,
    allowed_clients: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="A client's .key file, or a folder of them. Repeatable.")
    ] = None,
    insecure: Annotated[
        bool | None, typer.Option(help="Allow an address that other machines reach, with no authentication.")
    ] = None,
    max_clients: Annotated[str | None, typer.Option(metavar="N", help="At each address. Default: 64.")] = None,
    backend: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="auto (the best that works), cpu, cuda, tensorrt or tensorrt-rtx."),
    ] = None,
    threads: Annotated[str | None, typer.Option(metavar="N", help="CPU threads. Default: one per core.")] = None,
    emulate: Annotated[
        bool | None, typer.Option(help="Imitate the GPU's variant on the CPU, to judge its accuracy.")
    ] = None,
    cuda_graphs: Annotated[
        bool | None, typer.Option(help="On a GPU, replay each request as a CUDA graph. Default: on.")
    ] = None,
    metrics: Annotated[str | None, typer.Option(metavar="[HOST:]PORT", help="Serve Prometheus metrics there.")] = None,
    telemetry: Annotated[bool | None, typer.Option(help="Read the power and temperature sensors. Default: on.")] = None,
    sysfs_root: Annotated[str | None, typer.Option(metavar="DIR", help="What stands for /sys.")] = None,
    energy_profile: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="From `taktd energy calibrate`. Repeatable. Default: those that it stored."),
    ] = None,
    record: Annotated[str | None, typer.Option(metavar="DIR", help="Keep a flight recording there.")] = None,
    record_limit_mb: Annotated[str | None, typer.Option(metavar="N", help="Its size. Default: 1000.")] = None,
) -> None:
    """Load and verify bundles, then answer requests until stopped. SIGHUP reloads them.

    Each option is also a key of the --config file and a variable: --max-clients is max_clients and TAKTD_MAX_CLIENTS.
    A flag overrides a variable, which overrides the file.
    """
    flags = dict(locals())
    from taktd.runtime.config.settings import SETTABLE
    from taktd.runtime.config.sources import Sources
    from taktd.runtime.serving.daemon import Daemon
    from taktd.runtime.supervision.logs import start_logging
    from taktd.runtime.supervision.notify import Notifier

    given = {name: flags[name] for name in SETTABLE if flags[name] not in (None, [])}
    sources, notifier = Sources(config, dict(os.environ), given, bundles or (), listen or ()), Notifier(os.environ)
    if check:
        release_signals()
        _check(sources)
        return
    start_logging()
    try:
        finished = Daemon(sources, notifier).run()
    except Exception as error:
        notifier.send(f"failed: {error}")
        raise
    finally:
        ignore_signals()
    if not finished:
        # Python's own shutdown would free the model under the thread that is still running it.
        os._exit(0)


def _check(sources: "Sources") -> None:
    from taktd.engines.backends.placement import Placement
    from taktd.engines.kinds.registry import describe, encoder_for, open_bundle
    from taktd.runtime.adapters.opening import check_names, read_tokens
    from taktd.runtime.config.settings import SETTABLE
    from taktd.runtime.config.sources import check_bundles
    from taktd.runtime.network.access import Access
    from taktd.telemetry.bridge.profile import load_profiles

    settings, places = sources.read()
    access = Access(settings, places)
    check_bundles(settings, places)
    load_profiles(settings.energy_profile, settings.sysfs_root)
    models = settings.models_or_built_in
    bundles = {name: open_bundle(model.bundle) for name, model in models.items()}
    choices = Placement(
        list(bundles.values()), settings.backend_options, [model.device for model in models.values()]
    ).choices
    read_tokens(settings, places)
    check_names(settings, places, [describe(bundle) | {"name": name} for name, bundle in bundles.items()])
    if settings.record:
        nearest = next(
            folder for folder in (settings.record.absolute(), *settings.record.absolute().parents) if folder.exists()
        )
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            print_line(f"Warning: this user cannot record into {settings.record}.")
    for bundle in bundles.values():
        encoder_for(bundle, list(bundles.values()))
        bundle.check_files()

    def shown(value: object) -> str:
        if isinstance(value, list):
            return ", ".join(map(str, value))
        return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)

    rows = [
        [name, shown(getattr(settings, name)), places.get(name, "default").removesuffix(f": {name}")]
        for name in SETTABLE
    ]
    for name, choice in zip(bundles, choices, strict=True):
        place = places.get(f"models.{name}", "the command line" if settings.models else "default")
        rows.append(
            [f"model {name}", f"{choice.bundle.folder} on {choice.backend.device_id}", place.partition(": models")[0]]
        )
    rows += [
        [f"listener {name}", f"{each.protocol} on {each.bind}", places[f"listeners.{name}"].partition(": listeners")[0]]
        for name, each in settings.listeners.items()
    ]
    print_table(["setting", "value", "from"], rows, text_columns=3)
    if access.key:
        print_line(f"\nAllowed clients: {', '.join(access.allowed.values())}")
    for warning in (*access.warnings, *access.unusable):
        print_line(f"Warning: {warning}")
    print_line("\nThe settings are valid, and the bundles' files are whole.")
