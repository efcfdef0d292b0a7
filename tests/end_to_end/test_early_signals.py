"""Signals that reach the daemon before its handlers are set, or after its last request."""

import signal
import subprocess
import sys

import pytest

from support import unused_endpoint, wait_until
from taktd.robots import Client
from taktd.runtime.launch import launch_daemon

# What the installed script does, with a signal sent just as the named module is first imported.
SIGNALLED_AT_IMPORT = """
import os, sys
module, number = sys.argv.pop(1), int(sys.argv.pop(1))
sys.addaudithook(lambda event, details: event == "import" and details[0] == module and os.kill(os.getpid(), number))
from taktd.runtime.cli import main
main()
"""
MOMENTS = pytest.mark.parametrize("module", ["typer", "numpy", "taktd.runtime.daemon.daemon", "onnxruntime"])


def signalled(module, number, *arguments):
    return [sys.executable, "-c", SIGNALLED_AT_IMPORT, module, str(int(number)), *map(str, arguments)]


@MOMENTS
def test_an_early_reload_waits_until_the_daemon_is_ready(echo, module):
    endpoint = unused_endpoint()
    command = signalled(module, signal.SIGHUP, "serve", echo(1), "--bind", endpoint)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.startswith("ready on") for line in process.stderr)
            with Client(endpoint, 30) as client:
                wait_until(lambda: client.health()["reload"]["succeeded"] == 1)
        finally:
            process.terminate()
    assert process.returncode == 0


@MOMENTS
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_early_stop_is_a_clean_one(echo, module, number):
    command = signalled(module, number, "serve", echo(1), "--bind", "tcp://127.0.0.1:0")
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0
    assert "stopping" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("command", [["inspect"], ["serve", "--check"]])
@pytest.mark.parametrize(("number", "status"), [(signal.SIGHUP, -1), (signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_early_signal_still_ends_any_other_command(echo, command, number, status):
    result = subprocess.run(signalled("numpy", number, *command, echo(1)), capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (status, "")
    assert "Traceback" not in result.stderr


def test_signals_during_the_shutdown_leave_it_clean(echo):
    with launch_daemon([str(echo(1))]) as daemon:

        def has_ended():
            for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
                daemon.process.send_signal(number)
            return daemon.process.poll() is not None

        wait_until(has_ended)
        assert daemon.process.returncode == 0
        assert "Traceback" not in daemon.log.read_text()
