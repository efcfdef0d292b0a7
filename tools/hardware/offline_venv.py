"""Installs taktd without a network, in an environment that borrows this Python's packages and changes none of them.

    python tools/hardware/offline_venv.py VENV WHEELS

What this Python lacks is taken from the folder WHEELS. If that lacks it too, the error gives the command that fills it.
"""

import argparse
import platform
import shlex
import site
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distributions
from pathlib import Path

# pip's own copies, since this Python need have nothing else.
from pip._vendor import tomli
from pip._vendor.packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[2]


def requirements(project: Path) -> list[Requirement]:
    """Those for building taktd, running it and reaching the driver."""
    settings = tomli.loads((project / "pyproject.toml").read_text(encoding="utf-8"))
    lines = [*settings["build-system"]["requires"], *settings["project"]["dependencies"]]
    lines += [line for line in settings["project"]["optional-dependencies"]["cuda"] if line.startswith("cuda-bindings")]
    wanted = [item for item in map(Requirement, lines) if item.marker is None or item.marker.evaluate()]
    # The two distributions overwrite each other, and the CPU's is enough to convert and verify.
    runtime = "onnxruntime-gpu" if any(distributions(name="onnxruntime-gpu")) else "onnxruntime"
    return [
        Requirement(f"{runtime if item.name.startswith('onnxruntime') else item.name}{item.specifier}")
        for item in wanted
    ]


def is_met(requirement: Requirement, paths: list[str]) -> bool:
    found = next(iter(distributions(name=requirement.name, path=paths)), None)
    return found is not None and requirement.specifier.contains(found.version, prereleases=True)


def borrowing_venv(folder: Path) -> Path:
    """Returns its Python. `--system-site-packages` would not do: it skips the packages of a virtual environment."""
    venv.create(folder, symlinks=True)
    python = folder.absolute() / "bin/python"
    ask = [str(python), "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
    packages = Path(subprocess.run(ask, capture_output=True, text=True, check=True).stdout.strip())
    own = {sysconfig.get_path("purelib"), site.getusersitepackages(), *site.getsitepackages()}
    lines = [f"import site; site.addsitedir({path!r})\n" for path in sys.path if path in own]
    # Python reads these files in order, and this checkout must come before a taktd that the lender has.
    (packages / "zz-borrowed.pth").write_text("".join(lines), encoding="utf-8")
    return python


def download_command(missing: list[Requirement], wheels: Path) -> str:
    """For a machine of any kind. pip takes a platform's tag literally, so the usual two are both named."""
    platforms = [f"--platform={tag}_{platform.machine()}" for tag in ("manylinux2014", "manylinux_2_28")]
    target = ["--only-binary=:all:", "--python-version={}.{}".format(*sys.version_info), *platforms]
    return shlex.join(["pip", "download", f"--dest={wheels}", *target, *map(str, missing)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("venv", type=Path)
    parser.add_argument("wheels", type=Path)
    parser.add_argument("--project", type=Path, default=ROOT, help="the checkout to install")
    arguments = parser.parse_args()
    if arguments.venv.resolve() == Path(sys.prefix).resolve():
        parser.error(f"{arguments.venv} cannot borrow from itself. Deactivate it, or name another Python.")
    python = borrowing_venv(arguments.venv)
    install = [str(python), "-m", "pip", "--isolated", "install", "--quiet", "--no-index"]
    missing = [item for item in requirements(arguments.project) if not is_met(item, sys.path)]
    if missing and subprocess.run([*install, f"--find-links={arguments.wheels}", *map(str, missing)]).returncode:
        sys.exit(
            f"{sys.executable} lacks packages that {arguments.wheels} does not supply. Run this on a machine with a "
            f"network, and copy the folder here:\n{download_command(missing, arguments.wheels)}"
        )
    editable = [*install, "--no-deps", "--no-build-isolation", "--editable", str(arguments.project)]
    sys.exit(subprocess.run(editable).returncode)


if __name__ == "__main__":
    main()
