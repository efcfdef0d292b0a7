"""The commands that run a daemon or set one up: taktd serve, service and keygen"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from taktd.robots.transport.keys import PUBLIC_SUFFIX, SECRET_SUFFIX, write_new_keys
from taktd.runtime.cli.output import print_line, print_table
from taktd.runtime.daemon.installation import Installation, InstallStep
from taktd.runtime.daemon.signals import ignore_signals, release_signals
from taktd.runtime.errors import StartupError

if TYPE_CHECKING:
    from taktd.runtime.config.sources import SettingsSources


_UserFlag = Annotated[bool, typer.Option("--user/--system", help="Your own service, which needs no root.")]
_DryRunFlag = Annotated[bool, typer.Option("--dry-run", help="Show what would be done, and change nothing.")]
_RootOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Work below this folder, as for an image, and run no command.")
]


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
    native_kernels: Annotated[
        bool | None, typer.Option(help="On a CPU, run int8 with taktd's own kernels, if it has them. Default: on.")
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
    from taktd.runtime.config.sources import SettingsSources
    from taktd.runtime.daemon.daemon import Daemon
    from taktd.runtime.daemon.systemd import Notifier
    from taktd.runtime.logs import start_logging

    given = {name: flags[name] for name in SETTABLE if flags[name] not in (None, [])}
    sources, notifier = (
        SettingsSources(config, dict(os.environ), given, bundles or (), listen or ()),
        Notifier(os.environ),
    )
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


def install(user: _UserFlag = False, dry_run: _DryRunFlag = False, root: _RootOption = None) -> None:
    """Write the unit for this taktd, its user and a commented configuration. An existing configuration is kept."""
    installation = Installation(for_user=user, root=root)
    if folder := installation.out_of_reach():
        problem = (
            f"the service's user could not reach this taktd, or its Python, in {folder}. Install it in /opt/taktd, "
            "with the system's Python, or use --user."
        )
        if not (dry_run or root):
            raise StartupError(problem)
        print_line(f"Warning: {problem}")
    _take(installation.steps_to_install(), dry_run)
    if not dry_run:
        start = f"{' '.join(installation.systemctl)} enable --now taktd"
        config, there = installation.placed(installation.config), " there" if root else ""
        print_line(f"\nName your models in {config}, then run{there}: {start}")
        if user:
            print_line("For it to run while nobody is logged in: loginctl enable-linger")


def uninstall(user: _UserFlag = False, dry_run: _DryRunFlag = False, root: _RootOption = None) -> None:
    """Stop the service and remove its unit. The configuration, keys, bundles, recordings and the user stay."""
    installation = Installation(for_user=user, root=root)
    if _take(installation.steps_to_uninstall(), dry_run):
        print_line(f"\n{installation.config.parent}, bundles and recordings are kept.")
    else:
        print_line(f"No {'user' if user else 'system'} service is installed.")


def keygen(typed: Annotated[str, typer.Argument(metavar="NAME", help="Such as daemon, or keys/left-arm.")]) -> None:
    """Write a key pair: NAME.key, which goes to the other end, and NAME.key_secret, which stays.

    \b
    Make one for the daemon and one for each client. Then:
      taktd serve BUNDLE --bind tcp://0.0.0.0:5555 --key daemon.key_secret --allowed-clients arm.key
      Client("tcp://HOST:5555", key="arm.key_secret", server_key="daemon.key")
    """
    name = Path(typed)
    if not name.name or typed.endswith("/") or name.is_dir():
        raise typer.BadParameter(f"{name} is a folder; give a name in it, such as {name / 'arm'}", param_hint="NAME")
    try:
        name.parent.mkdir(parents=True, exist_ok=True)
        public, secret = write_new_keys(name.with_suffix("") if name.suffix in (PUBLIC_SUFFIX, SECRET_SUFFIX) else name)
    except FileExistsError as cause:
        raise StartupError(f"{cause.filename} exists, and is left alone. Choose another name.") from cause
    except OSError as cause:
        raise StartupError(f"cannot write {cause.filename or name}: {cause.strerror}") from cause
    print_line(f"Wrote {public}, to give to the other end, and {secret}, which only you can read.")


def _check(sources: "SettingsSources") -> None:
    from taktd.engines.backends.placement import Placement
    from taktd.engines.kinds.registry import describe, kind_of, open_bundle
    from taktd.runtime.config.settings import SETTABLE
    from taktd.runtime.config.sources import check_bundles
    from taktd.runtime.protocols.access import Access
    from taktd.runtime.protocols.adapters.listeners import check_names, read_tokens
    from taktd.telemetry.bridge.files import load_profiles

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
        kind_of(bundle).encoder_among(list(bundles.values()))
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


def _take(steps: Iterable[InstallStep], dry_run: bool) -> bool:
    """Takes the steps, or only shows them, and returns whether there were any."""
    try:
        for step in (planned := list(steps)):
            print_line(f"Would {step.says[0].lower()}{step.says[1:]}" if dry_run else step.says)
            if dry_run and step.content:
                print_line("".join(f"    {line}".rstrip() + "\n" for line in step.content.splitlines()))
            elif step.do and not dry_run:
                step.do()
    except BrokenPipeError:
        raise
    except OSError as cause:
        hint = " Run it with sudo, or use --user." if isinstance(cause, PermissionError) else ""
        raise StartupError(f"cannot change {cause.filename}: {cause.strerror}.{hint}") from cause
    return bool(planned)
