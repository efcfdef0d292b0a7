"""How often a policy that `lerobot-train` has trained succeeds: in LeRobot, and through taktd in each precision.

    $LEROBOT_PYTHON -m benchmarks.trained_policy WORK_FOLDER

That Python needs LeRobot, taktd and the plugin, as `make test-export` installs them. The datasets, the training and the
evaluations in WORK_FOLDER are used again, so delete what should be made anew.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from taktd.engines.bundle.manifest import Precision
from taktd.engines.kinds.policy.accuracy import DEFAULT_LIMITS
from taktd.robots import Client
from taktd.runtime.evaluation.sweep import wilson_interval
from taktd.runtime.launch import launch_daemon

ROOT = Path(__file__).parents[1]
# No two of them share a seed.
DEMONSTRATIONS, HELD_OUT, FIRST_EVALUATED = range(400), range(1000, 1032), 2000
ENVIRONMENTS = 10
ADDED_ERRORS_SIGMA = (0.02, 0.04, 0.08, 0.16)
JUDGED_STEPS = (500, 1500)
"""The earlier checkpoint misses narrowly in some episodes, so a small error shows in its successes."""
POLICY = """
    --policy.type=act --policy.device=cpu --policy.push_to_hub=false --policy.pretrained_backbone_weights=null
    --policy.chunk_size=8 --policy.n_action_steps=4 --policy.dim_model=128 --policy.n_heads=4
    --policy.dim_feedforward=512 --policy.n_encoder_layers=2 --policy.use_vae=false --policy.dropout=0
"""
TRAINING = """
    --use_policy_training_preset=false --optimizer.type=adamw --optimizer.lr=3e-4 --optimizer.weight_decay=1e-4
    --optimizer.grad_clip_norm=1 --scheduler.type=diffuser --scheduler.name=cosine --scheduler.num_warmup_steps=50
    --steps=1500 --batch_size=16 --num_workers=0 --save_freq=250 --log_freq=25 --seed=0
"""
FIGURES = {"action_max_sigma": "Largest error, σ", "action_rms_sigma": "RMS, σ", "latent_drift": "Drift"}


@dataclass(frozen=True)
class Form:
    """A precision, on the CPU or as the CPU's emulation of the GPU's graphs."""

    precision: Precision
    is_emulated: bool

    @property
    def name(self) -> str:
        return f"{self.precision}-emulated" if self.is_emulated else self.precision

    @property
    def flags(self) -> list[str]:
        return ["--threads=1", "--emulate" if self.is_emulated else "--backend=cpu"]


FORMS = [
    *(Form(precision, False) for precision in ("fp32", "int8")),
    *(Form(precision, True) for precision in ("fp16", "int8", "fp8", "int4", "nvfp4")),
]


@dataclass(frozen=True)
class Episodes:
    """What `lerobot-eval` reports of each episode, in the order of their seeds."""

    successes: np.ndarray
    rewards: np.ndarray


def run(program: str, *arguments: object) -> str:
    """Runs a command of this Python's environment on one thread, and gives its output."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    command = [str(Path(sys.executable).with_name(program)), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if result.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{result.stdout[-2000:]}{result.stderr[-4000:]}")
    return result.stdout


def train(dataset: Path, output: Path, *flags: str) -> Path:
    """Gives the folder of checkpoints."""
    if not output.exists():
        data = f"--dataset.repo_id=local/{dataset.name}", f"--dataset.root={dataset}"
        run("lerobot-train", *data, f"--output_dir={output}", *POLICY.split(), *flags)
    return output / "checkpoints"


def evaluate(output: Path, episodes: int, *policy: str, environments: int = ENVIRONMENTS) -> Episodes:
    if not (report := output / "eval_info.json").exists():
        task = "--env.discover_packages_path=benchmarks.reach", "--env.type=reach", f"--seed={FIRST_EVALUATED}"
        sizes = f"--eval.n_episodes={episodes}", f"--eval.batch_size={environments}", "--eval.use_async_envs=false"
        run("lerobot-eval", *policy, *task, *sizes, f"--output_dir={output}")
    metrics = json.loads(report.read_text())["per_task"][0]["metrics"]
    return Episodes(np.array(metrics["successes"]), np.array(metrics["sum_rewards"]))


def convert(work: Path, checkpoint: Path, bundle: Path, form: Form) -> dict[str, float]:
    """Converts whatever the errors are, and gives them, on episodes that neither training nor calibration has seen.

    fp32 is held to LeRobot, and the others to the fp32 bundle beside them, which saves loading LeRobot each time.
    """
    cases = "--cases", work / "held_out"
    if not bundle.exists():
        target = "--precision", form.precision, "--for", "gpu" if form.is_emulated else "cpu"
        limits = (f"--tolerance={name}=100" for name in FIGURES)
        data = "--calibration", work / "demonstrations", *cases
        run("taktd", "convert", checkpoint, bundle, *data, *target, *limits, "--no-compile", "--no-timing")
    judge = ("--against", checkpoint) if form.precision == "fp32" else ("--reference", bundle.with_name("fp32"))
    report = json.loads(run("taktd", "verify", bundle, *cases, *judge, "--json", *form.flags))
    return {name: report[name] for name in FIGURES}


def successes_with_error(client: Client, error_sigma: float, episodes: int) -> int:
    """Each chunk is shifted by one Gaussian draw of that RMS, to show what an error as large as a limit would cost."""
    from benchmarks.reach import STEPS, Reach

    action, env, rng = client.describe_model()["outputs"][0], Reach(), np.random.default_rng(0)
    rows, sigma, successes = action["execute_rows"], np.array(action["statistics"]["std"]), 0
    for seed in range(FIRST_EVALUATED, FIRST_EVALUATED + episodes):
        seen, info = env.reset(seed=seed)
        for tick in range(STEPS):
            if tick % rows == 0:
                observation = {"observation.images.top": seen["pixels"]["top"], "observation.state": seen["agent_pos"]}
                chunk = client.predict(observation).actions + error_sigma * sigma * rng.normal(size=len(sigma))
            seen, *_, info = env.step(chunk[tick % rows])
        successes += info["is_success"]
    return successes


def success_cells(ours: Episodes, lerobots: Episodes) -> list[str]:
    count, total = int(ours.successes.sum()), len(ours.successes)
    low, high = wilson_interval(count, total)
    lost, won = (lerobots.successes & ~ours.successes).sum(), (ours.successes & ~lerobots.successes).sum()
    return [f"{count}", f"{low:.0%} to {high:.0%}", f"{lost}, {won}", f"{ours.rewards.mean():.3f}"]


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def compare(work: Path, checkpoint: Path, folder: Path, episodes: int) -> None:
    results = folder / f"evaluations-{episodes}"
    lerobots = evaluate(results / "lerobot", episodes, f"--policy.path={checkpoint}")
    heads = [f"Successes of {episodes}", "95% interval", "Lost, won", "Mean reward", *FIGURES.values(), "Limits"]
    print_row(folder.name, *heads)
    print_row("---", *["--:"] * len(heads))
    print_row("LeRobot", *success_cells(lerobots, lerobots), *[""] * (len(FIGURES) + 1))
    for form in FORMS:
        figures = convert(work, checkpoint, bundle := folder / form.name, form)
        with launch_daemon([str(bundle), *form.flags]) as daemon:
            policy = "--policy.type=taktd", f"--policy.endpoint={daemon.endpoint}"
            ours = evaluate(results / form.name, episodes, *policy)
        passes = all(figures[name] <= limit for name, limit in DEFAULT_LIMITS[form.precision].items())
        errors = (f"{figure:.2g}" for figure in figures.values())
        print_row(form.name, *success_cells(ours, lerobots), *errors, "pass" if passes else "refuse")
    with launch_daemon([str(folder / "fp32"), *FORMS[0].flags]) as daemon, Client(daemon.endpoint) as client:
        counts = [f"{successes_with_error(client, error, episodes)} at {error} σ" for error in ADDED_ERRORS_SIGMA]
    print(f"\nSuccesses of fp32 with an error added: {', '.join(counts)}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, metavar="WORK_FOLDER")
    parser.add_argument("--episodes", type=int, default=100, help="for each precision")
    parser.add_argument("--step", type=int, action="append", help=f"a checkpoint to judge; by default {JUDGED_STEPS}")
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    for name, seeds in (("demonstrations", DEMONSTRATIONS), ("held_out", HELD_OUT)):
        if not (work / name).exists():
            from benchmarks.reach import record  # Late: it takes seconds to import LeRobot.

            record(work / name, seeds)
    checkpoints = train(work / "demonstrations", work / "training", *TRAINING.split())
    for step in arguments.step or JUDGED_STEPS:
        (folder := work / f"step-{step}").mkdir(exist_ok=True)
        compare(work, checkpoints / f"{step:06}/pretrained_model", folder, arguments.episodes)


if __name__ == "__main__":
    main()
