"""taktd energy now, report, meter and calibrate"""

import functools
import inspect
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from taktd.engines.builtin import SIM_POLICY
from taktd.robots import Client
from taktd.robots.wire import DEFAULT_ENDPOINT
from taktd.runtime.cli.options import (
    BackendName,
    BackendOption,
    ClientKeyOption,
    EndpointOption,
    ProfilesOption,
    ServerKeyOption,
    SysfsOption,
    check_output,
    check_plot,
)
from taktd.runtime.cli.output import JsonFlag, figure, print_json, print_line, print_table, progress
from taktd.runtime.errors import StartupError
from taktd.runtime.launch import launch_daemon
from taktd.runtime.measuring.energy import account_rows, plot_ledger, write_csv
from taktd.telemetry.errors import CalibrationError
from taktd.telemetry.meter.options import MeterOptions

if TYPE_CHECKING:
    from taktd.telemetry.bridge.files import CalibrationRun, EnergyProfile

# A counter needs two readings, and NVML's steps by a tenth of a second.
_COUNTING_S = 1.0
_TIMEOUT_S = 2.0

_REQUEST_TIMEOUT_S = 300.0
_FIRST_READINGS_S = 1.0
_RUN, _SECONDS = Path("energy-run.json"), 600
_LOG_FLAGS: dict[str, tuple[Any, str, str, str]] = {
    "time": (str | None, "--time", "COLUMN", "The log's time, by name or by number from 1."),
    "power": (str | None, "--power", "COLUMN", "Its power."),
    "volts": (str | None, "--volts", "COLUMN", "Or its voltage,"),
    "amps": (str | None, "--amps", "COLUMN", "with its current."),
    "energy": (str | None, "--energy", "COLUMN", "Or its cumulative energy."),
    "unit": (str | None, "--unit", "UNIT", "Of the power, current or energy: W, mA, kWh and so on."),
    "volts_unit": (str | None, "--volts-unit", "UNIT", "V or mV."),
    "time_unit": (str | None, "--time-unit", "UNIT", "s, ms, us, min, h or d."),
    "supply_volts": (float | None, "--supply-volts", "V", "For a log without a voltage."),
    "interval_s": (float | None, "--interval", "S", "Seconds per row, for a log without times."),
    "per_interval": (bool, "--per-interval", "", "Each row holds the energy since the row before."),
    "select": (str | None, "--select", "NAME", "The entity or GPU index, in a log of several."),
    "decimal": (str | None, "--decimal", ".|,", "The decimal mark."),
    "date_order": (str | None, "--date-order", "dmy|mdy", "Whether the day or the month comes first."),
    "max_gap_s": (float | None, "--max-gap", "S", "A longer pause is left out. Default: five usual steps."),
}


def _with_log_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows a command's `options` parameter as one flag for each field."""

    @functools.wraps(command)
    def with_flags(**arguments: Any) -> None:
        options = MeterOptions(**{name: arguments.pop(name) for name in _LOG_FLAGS})
        command(options=options, **arguments)

    flags = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=getattr(MeterOptions, name),
            annotation=Annotated[kind, typer.Option(flag, metavar=metavar or None, help=text)],
        )
        for name, (kind, flag, metavar, text) in _LOG_FLAGS.items()
    ]
    parameters = [*(item for item in inspect.signature(command).parameters.values() if item.name != "options"), *flags]
    vars(with_flags)["__signature__"] = inspect.Signature(parameters)
    with_flags.__annotations__ = {item.name: item.annotation for item in parameters}
    return with_flags


def now(
    sysfs_root: SysfsOption = Path("/sys"), energy_profile: ProfilesOption = None, as_json: JsonFlag = False
) -> None:
    """Read this machine's power sensors. It needs no daemon."""
    from taktd.telemetry.bridge.files import load_profiles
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
        _print_ledger(ledger, account_rows(ledger))
    if csv:
        write_csv(energy["ledgers"], csv)
    if plot:
        plot_ledger(energy["ledgers"][0], plot)


@_with_log_flags
def meter(
    log: Annotated[Path, typer.Argument(metavar="LOG", help="A meter's CSV or text log.")],
    as_json: JsonFlag = False,
    *,
    options: MeterOptions,
) -> None:
    """Add up an external meter's log, and say how it was read."""
    from taktd.telemetry.meter.log import read_meter_log

    found = read_meter_log(log, options)
    joules, seconds = found.series.total_j, found.series.covered_s
    gap_s = max(float(found.series.times_s[-1]) - seconds, 0) if found.gaps else 0
    if as_json:
        figures: dict[str, object] = {
            "joules": joules,
            "seconds": seconds,
            "mean_w": joules / seconds,
            "gaps": found.gaps,
            "gap_s": gap_s,
        }
        figures |= {"warnings": found.warnings}
        print_json(figures | {"rows": found.rows, "read_as": found.read_as, "boundary": "meter", "origin": "imported"})
        return
    print_line(f"{joules:,.6g} J in {seconds:,.6g} s: {joules / seconds:.4g} W on average.")
    print_line(f"Read {found.rows:,} rows as {found.read_as}.")
    if found.gaps:
        print_line(f"Left out {found.gaps} gaps of {gap_s:,.6g} s in all. --max-gap changes what counts as one.")
    for warning in found.warnings:
        print_line(f"Warning: {warning}")


@_with_log_flags
def calibrate(
    bundle: Annotated[
        Path | None, typer.Argument(metavar="BUNDLE", help="The policy to run. Default: the small built-in one.")
    ] = None,
    log: Annotated[Path | None, typer.Option("--meter", metavar="LOG", help="A meter's log of the run.")] = None,
    reference: Annotated[str | None, typer.Option(metavar="DOMAIN", help="Or an on-board sensor, such as VIN.")] = None,
    run: Annotated[
        Path | None, typer.Option(metavar="FILE", help=f"The run: recorded if it is not there. For a meter: {_RUN}.")
    ] = None,
    seconds: Annotated[int | None, typer.Option(min=15, max=7200, help=f"Of the run. Default: {_SECONDS}.")] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The profile. Default: where the daemon looks.")
    ] = None,
    ignore_clock: Annotated[bool, typer.Option("--ignore-clock", help="Search the whole log for the run.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing profile.")] = False,
    backend: BackendOption = BackendName.auto,
    sysfs_root: SysfsOption = Path("/sys"),
    as_json: JsonFlag = False,
    *,
    options: MeterOptions,
) -> None:
    """Record a stepped workload; then, with --meter or --reference, fit a profile of the whole device's power."""
    from taktd.telemetry.bridge import files, fit
    from taktd.telemetry.bridge.files import CalibrationRun, default_path
    from taktd.telemetry.meter.log import read_meter_log
    from taktd.telemetry.sensors.conditions import power_mode_name

    if log and reference:
        raise typer.BadParameter("give --meter or --reference, not both", param_hint="--reference")

    def profile_path(power_mode: str | None) -> Path:
        path = output or default_path(power_mode)
        if os.path.lexists(path) and not force:
            raise CalibrationError(f"{path} exists. Replace it with --force, or name another with --output.")
        return path

    run = run or (None if reference else _RUN)
    if run and os.path.lexists(run):
        if bundle or seconds or not (log or reference):
            raise CalibrationError(f"{run} holds a run already. Fit it with --meter LOG alone, or name another --run.")
        recorded = files.load(CalibrationRun, run)
    else:
        if log and not bundle:
            raise CalibrationError(f"there is no run at {run}. Name it with --run, or give a BUNDLE to record one now.")
        if run:
            check_output(run, "--run")
        if log or reference:
            profile_path(power_mode_name(sysfs_root))
        recorded = _record(bundle or SIM_POLICY["fp32"], backend, sysfs_root, seconds or _SECONDS, reference)
        if run:
            recorded.save(run)
    if log:
        profile = fit.fit_to_meter(recorded, read_meter_log(log, options), trust_clock=not ignore_clock)
    elif reference:
        profile = fit.fit_to_sensor(recorded, reference)
    else:
        next_step = f"Wrote {run}. Export the meter's log, then: taktd energy calibrate --run {run} --meter LOG"
        print_json({"run": str(run)}) if as_json else print_line(next_step)
        return
    path = profile_path(profile.power_mode)
    profile.save(path)
    print_json({"path": str(path)} | profile.model_dump()) if as_json else _print_profile(profile, path, bool(output))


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


def _record(bundle: Path, backend: BackendName, sysfs: Path, seconds: float, reference: str | None) -> "CalibrationRun":
    from taktd.runtime.measuring.calibration import record_run
    from taktd.telemetry.bridge.fit import check_reference
    from taktd.telemetry.monitor import Monitor

    with progress() as announce, Monitor(sysfs) as monitor:
        monitor.watch_everything()
        if reference:
            check_reference(monitor.traces.domains(time.monotonic())[0], reference)
        announce(f"Starting a daemon for {bundle}" + ("" if reference else "; the meter must be logging by now"))
        arguments = [str(bundle.absolute()), f"--backend={backend.value}", "--no-telemetry"]
        with (
            launch_daemon(arguments, progress=announce) as daemon,
            Client(daemon.endpoint, _REQUEST_TIMEOUT_S) as client,
        ):
            time.sleep(_FIRST_READINGS_S)
            return record_run(client, monitor, sysfs, seconds, announce)


def _print_profile(profile: "EnergyProfile", path: Path, is_elsewhere: bool) -> None:
    mode = f" in the power mode {profile.power_mode}" if profile.power_mode else ""
    print_line(f"Wrote {path}, for {profile.device}{mode}: {profile.source}.")
    print_line(
        f"Held-out error: {profile.held_out_error:.1%} RMS, and 95% of the steps within {profile.interval_w:.2g} W."
    )
    offset = "" if profile.clock_offset_s is None else f"The meter's clock is {profile.clock_offset_s:+.1f} s off. "
    print_line(f"{offset}The sensors lag {profile.lag_s:+.2f} s beyond what is assumed of their kind.")
    print_line(f"Next: taktd serve BUNDLE --energy-profile {path}" if is_elsewhere else "Restart the daemon to use it.")
