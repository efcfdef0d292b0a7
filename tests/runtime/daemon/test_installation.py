"""The unit, judged by systemd's own tools, and `taktd service` below a root of its own."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from support import ROOT, assert_refused, taktd
from support.service import program
from taktd.runtime.daemon.installation import Installation

UNIT, CONFIG = "etc/systemd/system/taktd.service", "etc/taktd/taktd.toml"


def analyze(*arguments, **options):
    done = subprocess.run([program("systemd-analyze"), *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def files_in(root):
    return {path.relative_to(root).as_posix() for path in root.rglob("*") if not path.is_dir()}


@pytest.fixture
def root(tmp_path):
    assert taktd("service", "install", "--root", tmp_path).returncode == 0
    return tmp_path


def test_systemd_has_no_warning_and_rates_the_exposure_at_most_3(root):
    for unit in (ROOT / "systemd/taktd.service", root / UNIT):
        assert analyze("verify", unit) == ""
        assert float(re.search(r"exposure level.*: ([\d.]+)", analyze("security", "--offline=true", unit))[1]) <= 3


def test_the_unit_has_nothing_that_breaks_cuda_or_zeromq(root):
    settings = dict(re.findall(r"(?m)^(\w+)=(.*)", (root / UNIT).read_text()))
    assert not settings.keys() & {"PrivateDevices", "DevicePolicy", "DeviceAllow", "ProtectClock", "ProcSubset"}
    assert "AF_NETLINK" in settings["RestrictAddressFamilies"].split()
    assert (settings["Type"], settings["SupplementaryGroups"]) == ("notify", "video render")
    command = shlex.split(settings["ExecStart"])
    assert (command[0], command[-1]) == (sys.executable, f"/{CONFIG}")
    assert subprocess.run([*command[:-1], root / CONFIG, "--check"], capture_output=True).returncode == 0


def test_the_gpu_is_made_ready_before_the_daemon_which_may_open_any_device(root):
    read = analyze("verify", root / UNIT, env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"})
    assert re.search(r"\sAfter: nvpmodel.service", read)
    assert not re.search(r"\s(Wants|Requires): nvpmodel.service", read)  # A desktop has none.
    assert re.search(r"ExecStartPre:\s+Command Line: /usr/bin/nvidia-modprobe -u -c 0\n", read)
    # Several settings imply a list of allowed devices, and any such list shuts out the GPU.
    assert "DevicePolicy: auto" in read and "PrivateDevices: no" in read and "DeviceAllow" not in read


@pytest.mark.parametrize("for_user", [False, True])
def test_the_uvm_node_is_made_outside_the_sandbox_and_may_fail(tmp_path, for_user):
    steps = Installation(for_user=for_user, root=tmp_path).steps_to_install()
    prefixes = re.search(r"(?m)^ExecStartPre=(.*)/usr/bin/nvidia-modprobe ", next(steps).content)[1]
    assert set(prefixes) == {"+", "-"}


def test_sysusers_makes_the_user_and_its_groups(root):
    if os.geteuid():
        pytest.skip("systemd-sysusers needs root")
    subprocess.run([program("systemd-sysusers"), f"--root={root}"], check=True, capture_output=True)
    groups = {line.split(":")[0]: line.split(":")[3] for line in (root / "etc/group").read_text().splitlines()}
    assert groups == {"taktd": "", "video": "taktd", "render": "taktd"}


def test_a_users_unit_verifies_in_a_home_with_any_name(tmp_path):
    home = tmp_path / "a b%h$x"
    environment = os.environ | {"HOME": str(home), "XDG_CONFIG_HOME": "", "XDG_RUNTIME_DIR": str(tmp_path)}
    assert taktd("service", "install", "--user", "--root=/", env=environment).returncode == 0
    assert files_in(home) == {".config/systemd/user/taktd.service", ".config/taktd/taktd.toml"}
    unit = home / ".config/systemd/user/taktd.service"
    assert analyze("--user", "verify", unit, env=environment) == ""
    assert "/a b%%h$$x/.config/taktd/taktd.toml" in unit.read_text()
    assert not re.search(r"(?m)^(User|Protect\w+|Supplementary\w+)=", unit.read_text())


def test_a_dry_run_changes_nothing_and_shows_the_files(root):
    assert "Type=notify" in taktd("service", "install", "--dry-run", "--root", root / "other").stdout
    assert "Would remove" in taktd("service", "uninstall", "--dry-run", "--root", root).stdout
    assert files_in(root) == {UNIT, CONFIG, "etc/sysusers.d/taktd.conf"}
    steps = [step.says for step in Installation(for_user=False, root=None).steps_to_install()]
    assert (steps[-3], steps[-1]) == ("Run systemd-sysusers taktd.conf", "Run systemctl daemon-reload")


def test_nothing_that_the_user_wrote_is_lost(root):
    (root / CONFIG).write_text("threads = 1")
    for command, text in (("install", "first"), ("uninstall", "second")):
        (root / UNIT).write_text(text)
        assert taktd("service", command, "--root", root).returncode == 0
    kept = {name: (root / name).read_text() for name in files_in(root)}
    assert kept == {CONFIG: "threads = 1", f"{UNIT}.1.bak": "first", f"{UNIT}.2.bak": "second"}
    assert "No system service is installed" in taktd("service", "uninstall", "--root", root).stdout


def test_a_root_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    assert_refused(taktd("service", "install", "--root", tmp_path / "file"), "cannot change", "Not a directory")
