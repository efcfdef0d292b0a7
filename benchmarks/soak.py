"""Eight clients against one daemon, with clients killed, garbage mixed in, reloads, keys and the recorder.

    python -m benchmarks.soak [--requests N] [--reloads N]

The clients speak the wire format themselves, so that a second reply, or another client's, would be seen. Most requests
go to the echo policy, whose answer names its sender. One in twenty goes to the built-in policy, which each reload swaps
between float32 and INT8, and whose answers are known beforehand.
"""

import argparse
import multiprocessing
import os
import random
import signal
import socket
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import zmq

from taktd.engines.backends.base import BackendOptions, select_backend
from taktd.engines.builtin import SIM_POLICY
from taktd.engines.kinds.registry import describe, open_bundle
from taktd.engines.verify.loaded import load_bundle
from taktd.robots import Client
from taktd.robots.observations import made_up_observation
from taktd.robots.transport.keys import read_key, write_new_keys
from taktd.robots.wire import TAG, Message
from taktd.runtime.launch import launch_daemon
from tools.references.echo_policy import echo_policy, observation

_CLIENTS, _KILL_PERIOD_S, _PATIENCE_MS = 8, 2.0, 30_000
_FATES = ("answered", "typed error", "wrong or second reply", "no reply", "garbage refused")


def connect(context: zmq.Context, endpoint: str, folder: Path) -> zmq.Socket:
    peer, own = context.socket(zmq.DEALER), read_key(folder / "arm.key_secret", with_secret=True)
    peer.curve_publickey, peer.curve_secretkey, peer.linger = own.public, own.secret, 0
    peer.curve_serverkey = read_key(folder / "daemon.key").public
    peer.connect(endpoint)
    return peer


def request(identifier: int, model: str, values: dict, noise: np.ndarray | None = None) -> list:
    message = Message({"id": identifier, "op": "predict", "model": model})
    message.header["observation"] = {name: message.attach(name, value) for name, value in values.items()}
    message.header["noise"] = None if noise is None else message.attach("noise", noise)
    return message.encode()


def garbage(rng: random.Random, good: list) -> list:
    spoilt = bytearray(good[1])
    spoilt[0] = rng.choice([0xC1, 0x91, 0xDF])
    return rng.choice(
        [[rng.randbytes(40)], [TAG], [TAG, spoilt], good[:-1], [TAG, b"\x91" * 3000], [*good, *[b""] * 100]]
    )


def ask(number: int, endpoint: str, folder: Path, known: tuple, counts, stop) -> None:
    """`counts` is shared memory without a lock, since this process may be killed at any moment."""
    rng, (sim_observation, noise, sim_answers) = random.Random(os.getpid()), known
    with zmq.Context() as context, connect(context, endpoint, folder) as peer:
        while not stop.value:
            identifier, mark, dice = rng.getrandbits(62), [1000.0 * number, rng.randrange(10_000)], rng.random()
            frames = request(identifier, "echo", observation(*mark))
            if dice < 0.05:
                frames = request(identifier, "sim", sim_observation, noise)
            peer.send_multipart(garbage(rng, frames) if dice > 0.97 else frames)
            if not peer.poll(_PATIENCE_MS):
                fate = "no reply"
            elif (reply := peer.recv_multipart()) and dice > 0.97:
                fate = "garbage refused" if b"error" in b"".join(reply[:2]) else "wrong or second reply"
            elif (header := (message := Message.decode(reply)).header)["id"] != identifier:
                fate = "wrong or second reply"
            elif "error" in header:
                fate = "typed error"
            else:
                actions = message.value("actions", header["actions"])
                expected = sim_answers[header["fingerprint"]] if dice < 0.05 else mark
                fate = "answered" if np.allclose(actions, expected, 0, 1e-5 if dice < 0.05 else 0.02) else _FATES[2]
            counts[number * len(_FATES) + _FATES.index(fate)] += 1
        counts[number * len(_FATES) + 2] += bool(peer.poll(200))


def known_answers() -> tuple:
    bundles = [open_bundle(folder) for folder in SIM_POLICY.values()]
    values = made_up_observation(describe(bundles[0])["inputs"])
    noise = np.random.default_rng(0).standard_normal(bundles[0].manifest.spec.noise_shape, np.float32)
    models = [load_bundle(bundle, select_backend("cpu", BackendOptions(threads=1))) for bundle in bundles]
    return values, noise, {loaded.bundle.fingerprint: loaded.model.predict(values, noise).actions for loaded in models}


def usage(pid: int) -> tuple[float, int, int]:
    resident_mb = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6
    return resident_mb, *(len(list(Path(f"/proc/{pid}/{part}").iterdir())) for part in ("fd", "task"))


def point(link: Path, target: Path) -> None:
    (new := link.with_suffix(".new")).symlink_to(target)
    new.replace(link)


def soak(folder: Path, requests: int, reloads: int) -> None:
    for name in ("daemon", "arm"):
        write_new_keys(folder / name)
    echoes, sims = [echo_policy(folder / f"echo{rows}", rows=rows) for rows in (50, 49)], list(SIM_POLICY.values())
    point(folder / "echo", echoes[0])
    point(folder / "sim", sims[0])
    arguments = [f"{folder}/echo", f"{folder}/sim", "--threads=1", f"--record={folder}/ring", "--record-limit-mb=50"]
    arguments += [
        f"--key={folder}/daemon.key_secret",
        f"--allowed-clients={folder}/arm.key",
        f"--bind=ipc://{folder}/s",
    ]
    processes, known, rng = multiprocessing.get_context("forkserver"), known_answers(), random.Random(0)
    processes.set_forkserver_preload(["taktd.runtime.launch", "tools.references.echo_policy"])
    counts, stop = processes.RawArray("q", _CLIENTS * len(_FATES)), processes.RawValue("b")

    def fates() -> dict[str, int]:
        return {fate: sum(counts[index :: len(_FATES)]) for index, fate in enumerate(_FATES)}

    with launch_daemon(arguments) as daemon, Client(f"ipc://{folder}/s") as engineer:

        def start(number: int):
            (
                process := processes.Process(target=ask, args=(number, daemon.endpoint, folder, known, counts, stop))
            ).start()
            return process

        engineer.health()
        at_rest, began_s = usage(daemon.process.pid), time.monotonic()
        clients, samples, asked_for, kills = [start(number) for number in range(_CLIENTS)], [], 0, 0
        try:
            while (done := sum(fates().values()) - fates()["garbage refused"]) < requests:
                time.sleep(0.1)
                report = engineer.health()["reload"]
                if not report["under_way"] and report["succeeded"] + report["failed"] == asked_for:
                    samples.append((done / requests, usage(daemon.process.pid)[0], asked_for))
                    if asked_for < reloads and done > requests * (asked_for + 0.5) / reloads:
                        asked_for += 1
                        point(folder / "echo", echoes[asked_for % 2])
                        point(folder / "sim", sims[asked_for % 2])
                        daemon.process.send_signal(signal.SIGHUP)
                if time.monotonic() - began_s > (kills + 1) * _KILL_PERIOD_S:
                    victim, kills = rng.randrange(_CLIENTS), kills + 1
                    clients[victim].kill()
                    clients[victim].join()
                    clients[victim] = start(victim)
                    with socket.create_connection(("127.0.0.1", int(daemon.endpoint.rpartition(":")[2]))) as stray:
                        stray.sendall(rng.randbytes(300))
        finally:
            stop.value = True
            for process in clients:
                process.join()
        took_s = time.monotonic() - began_s
        time.sleep(1)
        health, after = engineer.health(), usage(daemon.process.pid)
    done = sum(fates().values()) - fates()["garbage refused"]  # With those that were under way at the stop.
    print(f"{done} well-formed requests in {took_s:.0f} s, {kills} clients killed: {fates()}")
    print(f"reloads: {health['reload']}\nrecorder: {health['recorder']}\nexit status: {daemon.process.returncode}")
    tenths = [statistics.median(mb for share, mb, _ in samples if int(10 * share) == tenth) for tenth in range(10)]
    print("resident MB, the median of each tenth:", *(f"{mb:.1f}" for mb in tenths))
    print(f"growth from the second tenth to the last: {tenths[-1] / tenths[1] - 1:+.1%}")
    print(f"descriptors before and after: {at_rest[1]}, {after[1]} (one is the open recording)")
    print(f"threads before and after: {at_rest[2]}, {after[2]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=200_000)
    parser.add_argument("--reloads", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        soak(Path(scratch), options.requests, options.reloads)
