"""The files of a systemd service, and the steps that put them in place or take them away."""

import itertools
import os
import re
import shlex
import stat
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import resources
from pathlib import Path

from taktd.runtime.errors import StartupError

_SYSTEM_ONLY = re.compile(r"# Only for the system's service.*?\n\n", re.DOTALL)
_COMMAND_TIMEOUT_S = 90


@dataclass(frozen=True)
class InstallStep:
    """One step of installing or removing the service: its description, its action and the text that it writes."""

    says: str
    do: Callable[[], object] | None = None
    content: str | None = None


class Installation:
    """The systemd service of the system or of one user, as files and commands."""

    def __init__(self, *, for_user: bool, root: Path | None) -> None:
        """With `root`, the files go below it, and the running systemd is left alone."""
        self.for_user, self._root = for_user, root
        base = _user_folder("XDG_CONFIG_HOME", ".config") if for_user else Path("/etc")
        self.config = base / "taktd/taktd.toml"
        self._unit = base / "systemd" / ("user" if for_user else "system") / "taktd.service"
        self.systemctl = ["systemctl", "--user"] if for_user else ["systemctl"]

    def steps_to_install(self) -> Iterator[InstallStep]:
        for path, text in self._own_files().items():
            if (there := _text_of(self.placed(path))) == text:
                yield InstallStep(f"Keep {self.placed(path)}, which is up to date")
                continue
            if there is not None:
                yield _set_aside(self.placed(path))
            yield _write(self.placed(path), text)
        if os.path.lexists(config := self.placed(self.config)):
            yield InstallStep(f"Keep {config}")
        else:
            yield _write(config, self._config_text())
        if self._root is None:
            if not self.for_user:
                yield _run("systemd-sysusers", "taktd.conf")
                # So that bundles can be put there before the first start.
                yield _run("install", "-d", "-o", "taktd", "-g", "taktd", "/var/lib/taktd", "/var/cache/taktd")
            yield _run(*self.systemctl, "daemon-reload")

    def steps_to_uninstall(self) -> Iterator[InstallStep]:
        files = {self.placed(path): text for path, text in self._own_files().items()}
        present = {path: text for path, text in files.items() if os.path.lexists(path)}
        if self._root is None and self._unit in present:
            yield _run(*self.systemctl, "disable", "--now", "taktd.service")
        elif self._root is not None:
            for link in sorted(self.placed(self._unit).parent.glob("*.wants/taktd.service")):
                yield InstallStep(f"Remove {link}", link.unlink)
        for path, text in present.items():
            yield InstallStep(f"Remove {path}", path.unlink) if _text_of(path) == text else _set_aside(path)
        if self._root is None and present:
            yield _run(*self.systemctl, "daemon-reload")

    def out_of_reach(self) -> Path | None:
        """A folder on the way to Python or to taktd that the service's user and sandbox could not enter."""
        for path in () if self.for_user else (Path(sys.executable), Path(sys.executable).resolve(), Path(__file__)):
            for folder in reversed(path.parents):
                if folder in (Path("/tmp"), Path("/var/tmp")) or not folder.stat().st_mode & stat.S_IXOTH:
                    return folder
        return None

    def placed(self, path: Path) -> Path:
        return path if self._root is None else self._root / path.relative_to("/")

    def _own_files(self) -> dict[Path, str]:
        start = (
            f"{_quoted(sys.executable, is_program=True)} -m taktd.runtime serve --config {_quoted(str(self.config))}"
        )
        unit = re.sub(r"Environment=PATH=.*\nExecStart=.*", lambda _: f"ExecStart={start}", _shipped("taktd.service"))
        if not self.for_user:
            return {self._unit: unit, Path("/etc/sysusers.d/taktd.conf"): _shipped("sysusers.conf")}
        unit = _SYSTEM_ONLY.sub("", unit).replace("multi-user.target", "default.target")
        # Before version 254 a user's StateDirectory is in .config, and not where `taktd energy calibrate` writes.
        unit = re.sub(r"(After|StateDirectory)=.*\n", "", unit).replace("systemctl edit", "systemctl --user edit")
        return {self._unit: unit}

    def _config_text(self) -> str:
        text = _shipped("taktd.toml")
        if not self.for_user:
            return text
        return text.replace("/var/lib/taktd", "~/.local/state/taktd").replace("/run/", f"/run/user/{os.getuid()}/")


def _user_folder(variable: str, default: str) -> Path:
    chosen = Path(os.environ.get(variable, ""))
    return chosen if chosen.is_absolute() else Path.home() / default


def _shipped(name: str) -> str:
    return (resources.files("taktd.systemd") / name).read_text(encoding="utf-8")


def _quoted(word: str, *, is_program: bool = False) -> str:
    """By systemd.syntax(7). % begins a specifier, and in an argument $ begins a variable."""
    if not word.isprintable() or (is_program and re.search(r"""["'\\]""", word)):
        raise StartupError(f"systemd cannot use the path {word!r}. Install taktd under a plainer one.")
    escaped = re.sub(r'["\\]', r"\\\g<0>", word).replace("%", "%%")
    escaped = escaped if is_program else escaped.replace("$", "$$")
    return escaped if re.fullmatch(r"[\w./+-]+", word) else f'"{escaped}"'


def _text_of(path: Path) -> str | None:
    return path.read_text("utf-8", errors="replace") if path.exists() else None


def _write(path: Path, text: str) -> InstallStep:
    def write() -> None:
        before = os.umask(0o022)  # The service's user must be able to read them.
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            (partial_file := path.with_name(f".{path.name}.partial")).write_text(text, "utf-8")
            partial_file.replace(path)
        finally:
            os.umask(before)

    return InstallStep(f"Write {path}", write, text)


def _set_aside(path: Path) -> InstallStep:
    """It differs from what this taktd writes, so someone may have edited it."""
    names = (path.with_name(f"{path.name}.{number}.bak") for number in itertools.count(1))
    free = next(name for name in names if not os.path.lexists(name))
    return InstallStep(f"Rename {path}, which differs from this taktd's, to {free.name}", partial(path.rename, free))


def _run(*command: str) -> InstallStep:
    def run() -> None:
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_COMMAND_TIMEOUT_S)
        except (OSError, subprocess.TimeoutExpired) as cause:
            raise StartupError(f"cannot run {command[0]}: {cause}. Without a running systemd, use --root.") from cause
        if done.returncode:
            raise StartupError(f"`{shlex.join(command)}` failed: {done.stderr.strip()}")

    return InstallStep(f"Run {shlex.join(command)}", run)
