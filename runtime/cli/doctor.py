"""taktd doctor"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from taktd.runtime.cli.output import JsonFlag, print_json, print_line


def doctor(
    root: Annotated[
        Path, typer.Option(metavar="DIR", exists=True, file_okay=False, help="Where /dev, /etc and /proc are.")
    ] = Path("/"),
    as_json: JsonFlag = False,
) -> None:
    """Check the driver, the GPU's libraries, permissions and power mode. Exits with 1 if there is a problem."""
    from taktd.runtime.doctor import machine, software

    findings = [
        *software.examine_software(root, software.installed_packages()),
        *machine.permissions(root),
        *machine.jetpack(root),
        machine.cache(),
    ]
    passed = all(finding.status != "problem" for finding in findings)
    if as_json:
        print_json({"passed": passed, "findings": [asdict(finding) for finding in findings]})
    else:
        for finding in findings:
            print_line(f"{finding.status:8} {finding.subject}: {finding.detail}")
            if finding.fix:
                print_line(f"{'':8} Fix: {finding.fix}")
    raise typer.Exit(0 if passed else 1)
