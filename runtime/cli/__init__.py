"""The `taktd` command. Each subcommand imports its heavy modules itself, so that `taktd health` starts quickly."""

import os
import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from taktd.engines.errors import DeviceLostError, EngineError
from taktd.robots import TaktdError
from taktd.robots.sim.graphics import SimulatorUnavailable
from taktd.runtime.cli import (
    bench,
    build,
    calibrate,
    convert,
    demo,
    doctor,
    draft,
    energy,
    eval,
    health,
    inspect,
    keygen,
    replay,
    run,
    serve,
    service,
    verify,
)
from taktd.runtime.cli.output import print_error
from taktd.runtime.errors import StartupError
from taktd.telemetry.errors import TelemetryError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for _command in (
    demo.demo,
    convert.convert,
    draft.draft,
    build.build,
    serve.serve,
    health.health,
    doctor.doctor,
    inspect.inspect,
    verify.verify,
    replay.replay,
    bench.bench,
    keygen.keygen,
):
    app.command()(_command)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(run.run)
app.command("eval")(eval.evaluate)
_energy = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Power, joules per action, and calibration.")
for _subcommand in (energy.now, energy.report, calibrate.meter, calibrate.calibrate):
    _energy.command()(_subcommand)
app.add_typer(_energy, name="energy")
_service = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Run the daemon under systemd.")
_service.command()(service.install)
_service.command()(service.uninstall)
app.add_typer(_service, name="service")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"taktd {version('taktd')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Serve robot policies over ZeroMQ, with the same actions as in training."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # A serial console may not have σ.
    # Unwinding removes a half-written bundle, and stops a daemon that the command has started.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="taktd")
    except (EngineError, SimulatorUnavailable, StartupError, TaktdError, TelemetryError) as error:
        print_error(str(error))
        if isinstance(error, DeviceLostError):
            # The GPU's libraries would abort, or hang, while they tidy up a context that is gone.
            sys.stderr.flush()
            os._exit(1)
        sys.exit(1)
