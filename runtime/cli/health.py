"""taktd health"""

import sys
import time
from typing import Annotated, Any

import typer
from rich.console import Console

from taktd.robots import Client, TaktdError
from taktd.robots.wire import DEFAULT_ENDPOINT
from taktd.runtime.cli.output import JsonFlag, figure, megabytes, print_json, print_line, print_table

# With the command's own start-up, the verdict comes within two seconds.
_TIMEOUT_S = 1.0
_WATCH_PERIOD_S = 1.0
_EXIT_CODES = {"ok": 0, "starting": 1, "degraded": 1, "down": 2}


def health(
    endpoint: Annotated[str, typer.Option(metavar="URL", help="The daemon's address.")] = DEFAULT_ENDPOINT,
    watch: Annotated[bool, typer.Option("--watch", help="Ask again every second, until interrupted.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Ask a daemon how it is. Exits with 0 (ok), 1 (starting or degraded) or 2 (down)."""
    with Client(endpoint, _TIMEOUT_S) as client:
        while True:
            report = {"endpoint": endpoint} | _ask(client)
            if as_json:
                print_json(report, one_line=watch)
            else:
                if watch and sys.stdout.isatty():
                    Console().clear()
                _print_report(report)
            if not watch:
                raise typer.Exit(_EXIT_CODES.get(report["status"], 1))
            time.sleep(_WATCH_PERIOD_S)


def _ask(client: Client) -> dict[str, Any]:
    try:
        return client.health()
    except TaktdError as error:
        return {"status": "down", "code": error.code, "reason": str(error), "models": []}


def _print_report(report: dict[str, Any]) -> None:
    if report["status"] == "down":
        print_line(f"down: {report['reason']}")
        return
    activity = f"busy, {report['waiting']} waiting" if report["busy"] else "idle"
    if report["status"] == "starting":
        activity = "loading and verifying its models"
    print_line(
        f"{report['status']}: taktd {report['version']} at {report['endpoint']}, up {report['uptime_s']:.0f} s, "
        f"{activity}, {megabytes(report['memory']['resident_bytes'])} resident\n"
    )
    columns = ["model", "kind", "status", "runs on", "RMS σ", "answered", "errors", "p50 ms", "p99 ms"]
    print_table(columns, map(_model_row, report["models"]), text_columns=4)
    for model in report["models"]:
        if model["cuda_graphs"]:
            print_line(
                f"{model['name']} is on {model['device']}; CUDA graphs: {model['cuda_graphs'].partition(':')[0]}."
            )
    faults = [
        f"{model['name']} failed its last inference: {model['fault']}" for model in report["models"] if model["fault"]
    ]
    for warning in report["warnings"] + faults:
        print_line(f"Warning: {warning}")


def _model_row(model: dict[str, Any]) -> list[str]:
    return [
        model["name"],
        model["kind"],
        model["status"],
        f"{model['backend']} {model['precision']}" + (" emulated" if model["emulated"] else ""),
        figure(model["verification"] and model["verification"]["action_rms_sigma"], ".2g"),
        str(model["answered"]),
        str(sum(model["errors"].values())),
        *(figure(model["engine_ms"][rank], ".1f") for rank in ("p50", "p99")),
    ]
