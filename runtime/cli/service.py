"""taktd service"""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from taktd.runtime.cli.output import print_line
from taktd.runtime.errors import StartupError
from taktd.runtime.supervision.installation import Installation, Step

_UserFlag = Annotated[bool, typer.Option("--user/--system", help="Your own service, which needs no root.")]
_DryRunFlag = Annotated[bool, typer.Option("--dry-run", help="Show what would be done, and change nothing.")]
_RootOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Work below this folder, as for an image, and run no command.")
]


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


def _take(steps: Iterable[Step], dry_run: bool) -> bool:
    """Returns whether there were any."""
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
