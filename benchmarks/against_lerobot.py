"""taktd against LeRobot on one checkpoint, side by side: accuracy, speed, memory and transport.

    python benchmarks/against_lerobot.py CHECKPOINT --lerobot-python PYTHON

CHECKPOINT comes from `lerobot_oracle.py make`, `seeded_checkpoints.py full` or `seeded_openpi.py` in tools/references,
and PYTHON is that tool's interpreter. The contenders take turns, one request each per round, so that a noisy machine
slows them alike. Each round has the next case.

--peers is for SmolVLA. It adds LeRobot under torch.compile, and OpenVINO, which PYTHON must have with NNCF and taktd.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import zmq

from taktd.engines.backends.registry import variant_for
from taktd.engines.kinds.cases import Case
from taktd.engines.kinds.policy.kind import policy_case
from taktd.engines.kinds.registry import open_bundle
from taktd.engines.verify.cases import case_files, read_arrays
from taktd.robots import Chunk, Client
from taktd.runtime.launch import launch_daemon
from taktd.runtime.measuring.bench import summarize

ORACLE = Path(__file__).resolve().parents[1] / "tools/references/lerobot_oracle.py"
OPENVINO, PEAK_RATE = (Path(__file__).with_name(name) for name in ("openvino_peer.py", "peak_rate.c"))
TAKTD = (sys.executable, "-m", "taktd.runtime")
PRECISIONS = ("fp32", "int8")
# OpenMP's threads spin for up to this long after their work, which would slow the next contender.
SPINNING_S = 0.2

Timer = Callable[[], float]
"""Does one request, and returns its milliseconds."""
Peer = Callable[[Path], tuple[float, dict[str, Any]]]
"""Answers one case, and returns its milliseconds and what it found."""


def policy_in(checkpoint: Path) -> tuple[Path, list[str]]:
    """The policy's own folder, and the flags that it needs."""
    if not (variant := checkpoint / "variant.json").exists():
        return checkpoint, []
    hints = json.loads(variant.read_text())["hints"]
    return checkpoint / "policy", [f"--{flag}={value}" for flag, value in hints.items()]


def convert(
    checkpoint: Path, bundle: Path, precision: str, tolerances: list[str], target: str = "cpu"
) -> dict[str, float]:
    """Returns what that took. No calibration data is given, so calibration sees none of the cases."""
    policy, flags = policy_in(checkpoint)
    flags += [f"--tolerance={each}" for each in tolerances if precision != "fp32"]
    command = [
        *TAKTD,
        "convert",
        policy,
        bundle,
        *flags,
        f"--precision={precision}",
        f"--for={target}",
        "--no-timing",
        "--no-compile",
    ]
    started_s = time.perf_counter()
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"could not convert {policy} to {precision}")
    return {"seconds": time.perf_counter() - started_s, "peak_bytes": 1024 * usage.ru_maxrss}


def peer_commands(checkpoint: Path, portable: Path | None) -> dict[str, list[Any]]:
    policy, flags = policy_in(checkpoint)
    lerobot = [ORACLE.with_name("openpi_oracle.py") if (policy / "assets").is_dir() else ORACLE, "time", policy, *flags]
    if portable is None:
        return {"lerobot": lerobot}
    openvino = {f"openvino-{mode}": [OPENVINO, portable, mode] for mode in ("fp32", "int8", "int8-dynamic")}
    return {"lerobot": lerobot, "lerobot-compiled": [*lerobot, "--compile"], **openvino}


@contextmanager
def running_peer(command: list[Any]) -> Iterator[Peer]:
    """In its own process, and timed there: it pays for no transport."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def once(case: Path) -> tuple[float, dict[str, Any]]:
            print(case, file=process.stdin, flush=True)
            elapsed_ms, _, found = process.stdout.readline().strip().partition(" ")
            return float(elapsed_ms), json.loads(found or "{}")

        yield once


def peak_rates() -> dict[str, float] | None:
    """One core's GOP/s in each precision. None without a compiler, or without AVX2."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            command = ["cc", "-O2", PEAK_RATE, "-o", program := Path(scratch, "peak_rate")]
            subprocess.run(command, env=os.environ | {"LD_PRELOAD": ""}, check=True)  # hide_avx512.c crashes it.
            return json.loads(subprocess.check_output(program))
        except (OSError, subprocess.CalledProcessError):
            return None


def floor_ms(bundle: Path, rates: dict[str, float], threads: int) -> float:
    """The time of a request's matrix arithmetic alone, at the peak rates."""
    kernels = variant_for(open_bundle(bundle), "cpu").kernels
    return sum(kernel.operations / rates[kernel.precision] for kernel in kernels) / threads / 1e6


def ratios(theirs_ms: list[float], ours_ms: list[float]) -> dict[str, Any]:
    """Within a round, because a shared machine's speed drifts from one minute to the next."""
    speedups = np.divide(theirs_ms, ours_ms).tolist()
    return {"median": statistics.median(speedups), "quartiles": statistics.quantiles(speedups)[::2]}


def serve_echo(address: Connection) -> None:
    router = zmq.Context().socket(zmq.ROUTER)
    address.send(router.bind_to_random_port("tcp://127.0.0.1"))
    while True:
        router.send_multipart(router.recv_multipart(copy=False), copy=False)


@contextmanager
def echo_timer(frames: list[np.ndarray]) -> Iterator[Timer]:
    """Bare pyzmq in another process, sending the same frames back without copying them."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=serve_echo, args=(theirs,), daemon=True)
    process.start()
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.connect(f"tcp://127.0.0.1:{ours.recv()}")

        def once() -> float:
            started_s = time.perf_counter()
            dealer.send_multipart(frames, copy=False)
            dealer.recv_multipart(copy=False)
            return 1e3 * (time.perf_counter() - started_s)

        try:
            yield once
        finally:
            process.terminate()


def action_errors(actions: list[Any], cases: list[Case], sigma: np.ndarray) -> dict[str, Any]:
    errors = [(np.array(found) - case.answers["action"]) / sigma for found, case in zip(actions, cases, strict=True)]
    return {
        "action_max_sigma": float(np.abs(errors).max()),
        "action_rms_sigma": float(np.sqrt(np.mean(np.square(errors)))),
    }


def verified_drift(bundle: Path, flags: list[str], cases: Path) -> dict[str, Any]:
    """The daemon does not send latents."""
    command = [*TAKTD, "verify", bundle, *flags, "--backend=cpu", "--cases", cases, "--json"]
    verified = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    return {key: verified[key] for key in ("latent_drift", "yardsticks")}


def run(
    checkpoint: Path, bundles: dict[str, Path], commands: dict[str, list[Any]], rounds: int, threads: int
) -> dict[str, Any]:
    """The errors are those of the timed requests, so there should be as many rounds as cases, or more."""
    paths = case_files(checkpoint / "cases")
    paths = [paths[number % len(paths)] for number in range(rounds)]
    cases = [policy_case(path.name, read_arrays(path)) for path in paths]
    ours = {name: (bundle, []) for name, bundle in bundles.items()}
    if "int8" in bundles:
        ours["int8-onnxruntime"] = bundles["int8"], ["--no-native-kernels"]
    results = {name: verified_drift(*each, checkpoint / "cases") for name, each in ours.items()}
    with ExitStack() as stack:
        clients, peers = {}, {}
        for name, (bundle, flags) in ours.items():
            open_bundle(bundle).check_files()  # A warm start: the files are in the page cache.
            started_s = time.perf_counter()
            daemon = stack.enter_context(launch_daemon([str(bundle), *flags, "--backend=cpu", f"--threads={threads}"]))
            results[name]["ready_s"] = time.perf_counter() - started_s
            clients[name] = stack.enter_context(Client(daemon.endpoint, timeout_s=300))
        for name, command in commands.items():
            peers[name] = stack.enter_context(running_peer([*command, f"--threads={threads}"]))
            peers[name](paths[0])
        sent = (*cases[0].inputs.values(), cases[0].arguments.get("noise"))
        echo = stack.enter_context(echo_timer([value for value in sent if isinstance(value, np.ndarray)]))
        echo()

        echo_ms, rates = [], peak_rates()
        answers: dict[str, list[tuple[float, dict[str, Any]]]] = {name: [] for name in peers}
        chunks: dict[str, list[Chunk]] = {name: [] for name in clients}
        for number, (path, case) in enumerate(zip(paths, cases, strict=True), 1):
            print(f"round {number} of {rounds}", file=sys.stderr)
            for name, peer in peers.items():
                answers[name].append(peer(path))
                time.sleep(SPINNING_S)
            for name, client in clients.items():
                chunks[name].append(client.predict(case.inputs, noise=case.arguments.get("noise")))
                echo_ms.append(echo())
        sigma = np.array(client.describe()["models"][0]["outputs"][0]["statistics"]["std"])
        health = {name: client.health() for name, client in clients.items()}

    times_ms = {name: [elapsed_ms for elapsed_ms, _ in some] for name, some in answers.items()}
    times_ms |= {name: [chunk.timing.round_trip_ms for chunk in some] for name, some in chunks.items()}
    for name, some in answers.items():
        found = [each for _, each in some]
        results[name] = action_errors([each["action"] for each in found], cases, sigma) if found[0] else {}
        if "latent_drift" in found[0]:
            results[name]["latent_drift"] = max(each["latent_drift"] for each in found)
    for name, some in chunks.items():
        results[name] |= action_errors([chunk.actions for chunk in some], cases, sigma) | health[name]["memory"]
        results[name] |= {
            "cpu_kernels": health[name]["models"][0]["cpu_kernels"],
            "overhead_ms": statistics.median(chunk.timing.round_trip_ms - chunk.timing.engine_ms for chunk in some),
            "stages_ms": {stage: times["p50"] for stage, times in summarize(some)["stages_ms"].items()},
            "share_of_peak": rates and floor_ms(ours[name][0], rates, threads) / statistics.median(times_ms[name]),
        }
    for name, own_ms in times_ms.items():
        results[name] |= {"ms": statistics.median(own_ms), "over_lerobot": ratios(times_ms["lerobot"], own_ms)}
        if "int8" in times_ms:
            results[name]["int8_over_this"] = ratios(own_ms, times_ms["int8"])
    return {"rounds": rounds, "threads": threads, "peak_gop_s": rates, "echo_ms": statistics.median(echo_ms), **results}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--lerobot-python", required=True)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--tolerance", nargs="+", default=[], help="for int8; wide ones quantize every layer")
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--bundles", type=Path, help="keep the bundles here, and reuse those that are there")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint, folder = arguments.checkpoint, arguments.bundles or Path(scratch)
        bundles = {precision: folder / precision for precision in arguments.precisions}
        missing = (precision for precision, bundle in bundles.items() if not bundle.exists())
        conversions = {each: convert(checkpoint, bundles[each], each, arguments.tolerance) for each in missing}
        if (portable := folder / "portable" if arguments.peers else None) and not portable.exists():
            convert(checkpoint, portable, "fp32", [], "gpu")
        commands = {
            name: [arguments.lerobot_python, *words] for name, words in peer_commands(checkpoint, portable).items()
        }
        result = run(checkpoint, bundles, commands, arguments.rounds, arguments.threads)
    print(json.dumps(result | {"conversions": conversions}, indent=2))


if __name__ == "__main__":
    main()
