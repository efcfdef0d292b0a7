"""The commands that say what is wrong: taktd health for a daemon, and taktd doctor for its machine"""

import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from taktd.robots import Client, TaktdError
from taktd.robots.wire import DEFAULT_ENDPOINT
from taktd.runtime.cli.energy import print_power, provenance
from taktd.runtime.cli.options import ClientKeyOption, EndpointOption, ServerKeyOption
from taktd.runtime.cli.output import JsonFlag, figure, megabytes, print_json, print_line, print_table
from taktd.runtime.logs import single_line

# With the command's own start-up, the verdict comes within two seconds.
_TIMEOUT_S = 1.0
_WATCH_PERIOD_S = 1.0
_ROBOTS_SHOWN, _RECENT_S = 6, 5
_ACCESS = {
    "local": "this machine only",
    "curve": "allowed keys only",
    "token": "with its token",
    "insecure": "INSECURE, open to all",
}
_EXIT_CODES = {"ok": 0, "starting": 1, "degraded": 1, "down": 2}


def health(
    endpoint: EndpointOption = DEFAULT_ENDPOINT,
    client_key: ClientKeyOption = None,
    server_key: ServerKeyOption = None,
    watch: Annotated[bool, typer.Option("--watch", help="Ask again every second, until interrupted.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Ask a daemon how it is. Exits with 0 (ok), 1 (starting or degraded) or 2 (down)."""
    with Client(endpoint, _TIMEOUT_S, key=client_key, server_key=server_key) as client:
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


def doctor(
    root: Annotated[
        Path, typer.Option(metavar="DIR", exists=True, file_okay=False, help="Where /dev, /etc and /proc are.")
    ] = Path("/"),
    as_json: JsonFlag = False,
) -> None:
    """Check the driver, the GPU's libraries, permissions and power mode. Exits with 1 if there is a problem."""
    from taktd.runtime.doctor import examine

    findings = examine(root)
    passed = all(finding.status != "problem" for finding in findings)
    if as_json:
        print_json({"passed": passed, "findings": [asdict(finding) for finding in findings]})
    else:
        for finding in findings:
            print_line(f"{finding.status:8} {finding.subject}: {finding.detail}")
            if finding.fix:
                print_line(f"{'':8} Fix: {finding.fix}")
    raise typer.Exit(0 if passed else 1)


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
        activity = "loading and verifying its models (its log shows how far it is)"
    print_line(
        f"{report['status']}: taktd {report['version']} at {report['endpoint']}, up {report['uptime_s']:.0f} s, "
        f"{activity}, {megabytes(report['memory']['resident_bytes'])} resident\n"
    )
    columns = ["model", "status", "runs on", "RMS σ", "answered", "p50 ms", "p99 ms", "late", "dropped", "J/chunk"]
    print_table(columns, map(_model_row, report["models"]), text_columns=3)
    for model in report["models"]:
        for detail in _details(model):
            print_line(f"{model['name']}: {detail}")
    if robots := report["robots"]:
        print_line()
        columns = ["robot", "model", "Hz", "requests/s", "margin ms", "late", "starved", "J/action", "silent s"]
        # The troubled first, and then the most recent.
        ordered = sorted(
            robots, key=lambda robot: (not robot["starving"], robot["silent_s"] // _RECENT_S, robot["name"])
        )
        print_table(columns, map(_robot_row, ordered[:_ROBOTS_SHOWN]), text_columns=2)
        if len(robots) > _ROBOTS_SHOWN:
            print_line(f"and {len(robots) - _ROBOTS_SHOWN} more; --json lists them all")
    print_line()
    for line in _service_lines(report):
        print_line(line)
    print_power(report["energy"])
    for ledger in report["energy"]["ledgers"][:1]:
        print_line(f"Joules are above the idle {figure(ledger['idle_w'], '.1f')} W ({provenance(ledger)}).")
        for note in ledger["notes"]:
            print_line(f"Note: {note}")
    for label, texts in (("Degraded", report["causes"]), ("Warning", report["warnings"])):
        for text in texts:
            print_line(f"{label}: {single_line(text)}")


def _service_lines(report: dict[str, Any]) -> Iterator[str]:
    for listener in report["listeners"]:
        refusals = "".join(f"; refused as {reason} ({count})" for reason, count in listener["refusals"].items())
        where = listener["endpoint"] + ("" if listener["protocol"] == "taktd" else f" ({listener['protocol']})")
        yield f"{where}: {_ACCESS[listener['access']]}; clients: {listener['clients']}{refusals}"
    reload = report["reload"]
    if reload["under_way"] or reload["succeeded"] or reload["failed"]:
        yield (
            f"Reloads: {reload['succeeded']} done, {reload['failed']} failed" + ", one under way" * reload["under_way"]
        )
    if recorder := report["recorder"]:
        size = f"{megabytes(recorder['size_bytes'])} of {megabytes(recorder['limit_bytes'])}"
        yield f"Recorder: {recorder['recorded']} requests, {recorder['missed']} missed; {size} in {recorder['folder']}"


def _model_row(model: dict[str, Any]) -> list[str]:
    return [
        model["name"],
        model["status"],
        f"{model['backend']} {model['precision']}" + (" emulated" if model["emulated"] else ""),
        figure(model["verification"] and model["verification"]["action_rms_sigma"], ".2g"),
        str(model["answered"]),
        *(figure(model["engine_ms"][rank], ".1f") for rank in ("p50", "p99")),
        *(str(sum(model[counts].values())) for counts in ("deadline_misses", "drops")),
        figure(model["energy"]["j_per_chunk"]),
    ]


def _details(model: dict[str, Any]) -> Iterator[str]:
    if model["cuda_graphs"]:
        yield f"on {model['device']}; CUDA graphs: {model['cuda_graphs'].partition(':')[0]}"
    if (kernels := model.get("cpu_kernels")) and model["precision"] == "int8":  # An older daemon does not say.
        yield f"CPU kernels: {kernels}"
    refused = {code: count for code, count in model["errors"].items() if code not in model["drops"]}
    for label, counts in (
        ("late because of", model["deadline_misses"]),
        ("dropped as", model["drops"]),
        ("errors:", refused),
    ):
        if counts:
            yield f"{label} {', '.join(f'{reason} ({count})' for reason, count in counts.items())}"


def _robot_row(robot: dict[str, Any]) -> list[str]:
    return [
        robot["name"],
        robot["model"],
        figure(robot["hz"]),
        figure(robot["requests_per_s"], ".1f"),
        figure(robot["margin_ms"], ".0f"),
        str(robot["deadline_misses"]),
        str(robot["starved_ticks"]),
        figure(robot["energy"]["j_per_action"]),
        f"{robot['silent_s']:.0f}",
    ]
