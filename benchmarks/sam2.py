"""SAM 2.1 through the daemon, against transformers: masks on real photographs, and speed side by side.

    python benchmarks/sam2.py WORK_FOLDER --oracle-python PYTHON

PYTHON has what tools/references/model_oracle.py needs. Both sides go from a new frame and a box to a mask at the
frame's size.
"""

import argparse
import subprocess
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from taktd.engines.convert.options import ConvertOptions
from taktd.engines.convert.pipeline import convert
from taktd.engines.families.checkpoint.config import Hints
from taktd.engines.verify.cases import case_files, read_arrays
from taktd.robots import Client, Prompt
from taktd.runtime.launch import launch_daemon

ORACLE = Path(__file__).parents[1] / "tools/references/model_oracle.py"
SAM = "facebook/sam2.1-hiera-tiny"
PRECISIONS = ("fp32", "int8")


def overlaps(client: Client, case: dict[str, np.ndarray]) -> list[float]:
    points, boxes = case["points"], case["boxes"]
    prompts = [*map(Prompt, points), *(Prompt(box=box) for box in boxes), Prompt(points[0], points[1], boxes[0])]
    pairs = zip(client.segment(case["frame"], prompts), [*case["chosen"], case["mixed"]], strict=True)
    return [(mask.pixels & theirs).sum() / (mask.pixels | theirs).sum() for mask, theirs in pairs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--oracle-python", required=True)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    folder, oracle = arguments.folder, [arguments.oracle_python, ORACLE]
    if not (folder / "cases").exists():
        subprocess.run([*oracle, "sam2", SAM, folder], check=True)
    for precision in PRECISIONS:
        if not (folder / precision).exists():  # Calibrated on generated scenes, so the photographs are unseen.
            convert(SAM, folder / precision, ConvertOptions(precision, only_for="cpu", hints=Hints(memory_frames=0)))
    paths = case_files(folder / "cases")
    cases = list(map(read_arrays, paths))

    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        theirs = stack.enter_context(subprocess.Popen([*oracle, "time-sam2", SAM, str(arguments.threads)], **pipes))
        settings = ["--backend=cpu", f"--threads={arguments.threads}"]
        daemons = {name: stack.enter_context(launch_daemon([str(folder / name), *settings])) for name in PRECISIONS}
        plain = [str(folder / "int8"), *settings, "--no-native-kernels"]
        daemons["int8-onnxruntime"] = stack.enter_context(launch_daemon(plain))
        clients = {name: stack.enter_context(Client(daemon.endpoint, 120)) for name, daemon in daemons.items()}
        ious = {name: [iou for case in cases for iou in overlaps(client, case)] for name, client in clients.items()}
        seconds: dict[str, list[float]] = {name: [] for name in ("transformers", *clients, "another prompt")}
        for path, case in [*zip(paths, cases, strict=True)] * arguments.rounds:
            print(path, file=theirs.stdin, flush=True)
            seconds["transformers"].append(float(theirs.stdout.readline()))
            for name, client in (clients | {"another prompt": clients["int8"]}).items():
                seconds[name].append(client.segment(case["frame"], box=case["boxes"][0]).timing.round_trip_ms / 1e3)
        memory = {name: client.health()["memory"]["peak_resident_bytes"] for name, client in clients.items()}

    for name, times in seconds.items():
        ratio = np.median(np.divide(seconds["transformers"], times))
        print(f"{name}: {np.median(times):.3f} s, {ratio:.2f}x")
    for name, values in ious.items():
        print(f"{name}: IoU of {len(values)} masks: mean {np.mean(values):.4f}, worst {np.sort(values)[:3].round(4)}")
        print(f"{name}: {memory[name] / 1e9:.2f} GB at the peak")


if __name__ == "__main__":
    main()
