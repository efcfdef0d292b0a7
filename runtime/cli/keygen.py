"""taktd keygen"""

from pathlib import Path
from typing import Annotated

import typer

from taktd.robots.transport.keys import PUBLIC_SUFFIX, SECRET_SUFFIX, write_new_keys
from taktd.runtime.cli.output import print_line
from taktd.runtime.errors import StartupError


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
