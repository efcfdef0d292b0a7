"""taktd energy now and report"""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from taktd.robots import Client
from taktd.robots.wire import DEFAULT_ENDPOINT
from taktd.runtime.cli.options import (
    ClientKeyOption,
    EndpointOption,
    ProfilesOption,
    ServerKeyOption,
    SysfsOption,
    check_output,
    check_plot,
)
from taktd.runtime.cli.output import JsonFlag, figure, print_json, print_line, print_table
from taktd.runtime.errors import StartupError

# A counter needs two readings, and NVML's steps by a tenth of a second.
_COUNTING_S = 1.0
_TIMEOUT_S = 2.0


def now(
    sysfs_root: SysfsOption = Path("/sys"), energy_profile: ProfilesOption = None, as_json: JsonFlag = False
) -> None:
    """Read this machine's power sensors. It needs no daemon."""
    from taktd.telemetry.bridge.profile import load_profiles
    from taktd.telemetry.monitor import Monitor

    profiles, warnings = load_profiles(energy_profile or [], sysfs_root)
    with Monitor(sysfs_root, profiles) as monitor:
        monitor.watch_everything()
        if profiles or any(domain["origin"] == "counter" for domain in monitor.report()["domains"]):
            time.sleep(_COUNTING_S)
        report = monitor.report()
    del report["ledgers"]
    report["warnings"] += warnings
    if as_json:
        print_json(report)
        return
    print_power(report)
    if report["domains"]:
        print_line()
        rows = (
            [*(domain[key] for key in ("name", "source", "boundary", "origin")), figure(domain["watts"], ".2f")]
            for domain in report["domains"]
        )
        print_table(["domain (they overlap)", "source", "boundary", "origin", "watts"], rows, text_columns=4)
    print_line()
    for item in (*report["domains"], *report["missing"]):
        if item["cause"]:
            print_line(f"{item.get('name') or item['sensor']}: {item['cause'].replace('_', ' ')}: {item['reason']}")
    for warning in report["warnings"]:
        print_line(f"Warning: {warning}")


def report(
    endpoint: EndpointOption = DEFAULT_ENDPOINT,
    client_key: ClientKeyOption = None,
    server_key: ServerKeyOption = None,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the table as CSV.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw it: .png, .svg or .pdf.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show where a running daemon's energy has gone: by model, robot and episode."""
    from taktd.runtime.measuring import energy_report

    if csv:
        check_output(csv, "--csv")
    if plot:
        check_plot(plot)
    with Client(endpoint, _TIMEOUT_S, key=client_key, server_key=server_key) as client:
        energy = client.energy()
    if as_json:
        print_json(energy)
    if not energy["ledgers"]:
        raise StartupError(f"the daemon has metered nothing: {energy['reason'] or 'it has only just started'}.")
    for ledger in () if as_json else energy["ledgers"]:
        _print_ledger(ledger, energy_report.account_rows(ledger))
    if csv:
        energy_report.write_csv(energy["ledgers"], csv)
    if plot:
        energy_report.plot(energy["ledgers"][0], plot)


def print_power(energy: dict[str, Any]) -> None:
    """The power, the temperature and the clocks, in two or three lines."""
    if bridged := energy["bridged"]:
        parts = (f"{name} {figure(bridged[f'{name.lower()}_w'], '.1f')}" for name in ("GPU", "CPU", "rest"))
        interval = "{:.1f} to {:.1f}".format(*bridged["interval_w"])
        print_line(f"Power: {bridged['watts']:.1f} W, {interval} ({provenance(bridged)}); {', '.join(parts)}")
    if measured := energy["measured"]:
        print_line(f"Power: {measured['watts']:.1f} W ({provenance(measured)}, from {measured['source']})")
    if energy["total_w"] is None:
        print_line(f"Total power: unknown; {energy['reason']}")
    conditions = energy["conditions"]
    facts = [f"power mode {conditions['power_mode']}"] if conditions["power_mode"] else []
    if temperatures := conditions["temperatures_c"]:
        facts.append("hottest {} at {:.0f} °C".format(*max(temperatures.items(), key=lambda item: item[1])))
    clocks = conditions["clocks_mhz"]
    for name in (name for name in clocks if not name.endswith("limit")):
        limit = f" of {clocks[f'{name} limit']:.0f}" if f"{name} limit" in clocks else ""
        facts.append(f"{name} at {clocks[name]:.0f}{limit} MHz")
    if conditions["throttling"] is not None:
        facts.append(f"throttled: {', '.join(conditions['throttling']) or 'no'}")
    if others := conditions["other_gpu_processes"]:
        facts.append(f"{len(others)} other processes on the GPU")
    if facts:
        print_line(f"Machine: {'; '.join(facts)}")


def provenance(figures: dict[str, Any]) -> str:
    return f"{figures['boundary']}, {figures['origin']}"


def _print_ledger(ledger: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    total_j = ledger["measured_j"] + ledger["correction_j"]
    print_line(
        f"{total_j:,.1f} J in {ledger['seconds']:,.0f} s ({provenance(ledger)}, from {ledger['source']}); "
        f"idle at {figure(ledger['idle_w'], '.1f')} W\n"
    )
    formats = {
        "joules": ",.1f",
        "busy_s": ",.1f",
        "chunks": ",d",
        "actions": ",d",
        "j_per_chunk": ".3g",
        "j_per_action": ".3g",
    }
    table = (
        [
            *(row[key] or "" for key in ("model", "robot", "episode")),
            *("" if row[key] is None else format(row[key], spec) for key, spec in formats.items()),
        ]
        for row in rows
    )
    columns = ["model", "robot", "episode", "joules", "busy s", "chunks", "actions", "J/chunk", "J/action"]
    print_table(columns, table, text_columns=3)
    print_line("\nA model's joules are those above idle. Its robots and their episodes are parts of it.")
    if not ledger["live"]:
        print_line(
            f"Note: this stopped {ledger['behind_s']:,.0f} s ago, when its sensor or its profile went out of use."
        )
    for note in ledger["notes"]:
        print_line(f"Note: {note}")
    print_line()
