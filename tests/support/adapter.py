"""A daemon with listeners for other servers' clients."""

import json
import re

from support.family import JOINTS
from taktd.runtime.launch import launch_daemon

ARM = json.dumps(JOINTS[:5])


def write_config(folder, models, listeners):
    """`listeners` has each one's protocol, and the rest of its table."""
    text = "".join(f'models.{name}.bundle = "{bundle}"\n' for name, bundle in models.items())
    for name, (protocol, rest) in listeners.items():
        bind = (
            ""
            if "bind" in rest
            else f'bind = "{"ws" if protocol in ("openpi", "vla-eval") else "tcp"}://127.0.0.1:0"\n'
        )
        text += f'[listeners.{name}]\nprotocol = "{protocol}"\n{bind}{rest}\n'
    (folder / "taktd.toml").write_text(text)
    return folder / "taktd.toml"


def adapted(folder, models, listeners, *arguments):
    return launch_daemon([f"--config={write_config(folder, models, listeners)}", *arguments])


def advised_lines(message):
    """What a person would paste from an error about names."""
    return "\n".join(re.findall(r"(?m)^\w+ = .*", message))


def listener_url(daemon, name):
    return re.search(rf"(?m)^{re.escape(name)} speaks \S+ on (.*)", daemon.log.read_text())[1]
