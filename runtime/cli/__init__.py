"""The `taktd` command's entry point. It imports next to nothing, so that no signal finds it unprepared."""

from taktd.runtime.daemon.signals import hold_signals


def main() -> None:
    hold_signals()
    from taktd.runtime.cli.commands import run_command

    run_command()


def __getattr__(name: str) -> object:
    """`app`, the Typer application, is imported when it is first asked for."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from taktd.runtime.cli.commands import app

    return app
