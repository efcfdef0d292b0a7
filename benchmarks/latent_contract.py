"""What NVFP4 does to a policy that reads the built-in world model's latents, by how the encoder was quantized.

    python -m benchmarks.latent_contract WORK_FOLDER

WORK_FOLDER is the one in which tools/training/sim_world/train.py made that model. NVFP4 is emulated. It needs
'.[sim,export]'.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.builtin import SIM_WORLD
from taktd.engines.convert.options import ConvertOptions
from taktd.engines.convert.pipeline import convert
from taktd.engines.errors import CheckpointError
from taktd.engines.kinds.policy.accuracy import DEFAULT_LIMITS
from taktd.engines.kinds.registry import kind_of, open_bundle
from taktd.engines.stepping import finish
from taktd.engines.verify.loaded import load_bundle
from taktd.engines.verify.run import verify_bundle
from taktd.robots.sim.graphics import require_simulator
from taktd.robots.sim.tasks import CAMERA, STATE
from tools.training.common import optimize
from tools.training.sim_world.bundle import AUTOENCODER_MANIFEST
from tools.training.sim_world.head import write_head
from tools.training.sim_world.networks import Decoder, Encoder, as_pixels
from tools.training.two_stage import PEAK_RATE, Pair, export_pair, rounded_directly, two_stage

_DEMONSTRATIONS, _BATCH, _UNSEEN_EPISODES = 1200, 16, 20
# So that even a pair that verification refuses can be served, and judged in closed loop.
_ANYTHING = 100


def jointly(pair: Pair, steps: int) -> Pair:
    """The usual quantization-aware training: both halves, on reconstruction alone."""
    rounded = rounded_directly(pair)

    def losses() -> dict[str, Tensor]:
        inputs, wanted = pair.draw()
        return {"reconstruction": pair.loss(rounded.decoder(rounded.encoder(*inputs.values())), wanted)}

    optimize([*rounded.encoder.parameters(), *rounded.decoder.parameters()], losses, steps, PEAK_RATE)
    return rounded


def demonstrations(folder: Path) -> dict[str, np.ndarray]:
    if not (path := folder / "demonstrations.npz").exists():
        from tools.training.sim_policy.demonstrations import collect

        np.savez(path, **collect(_DEMONSTRATIONS, processes=2))
    return dict(np.load(path))


def unseen_observations() -> list[dict]:
    from taktd.robots.sim.robot import SimRobot
    from tools.training.sim_policy.wandering import wander

    with SimRobot() as robot:
        return [
            robot.observe()
            for seed in range(_UNSEEN_EPISODES)
            for tick, _ in enumerate(wander(robot, seed, 100))
            if tick % 10 == 0
        ]


def latents_and_psnr(folder: Path, observations: list[dict]) -> tuple[np.ndarray, float]:
    bundle = open_bundle(folder)
    world = load_bundle(bundle, CpuBackend().suited_to(bundle)).model
    latents = np.stack([finish(world.encoding(observation), world.times) for observation in observations])
    error = finish(world.decoding(latents), world.times) - np.float32([item[CAMERA] for item in observations])
    return latents, 20 * np.log10(255 / np.sqrt(np.mean(error**2)))


def verdict(manifest: Path, head: Path) -> str:
    try:
        convert(
            str(manifest),
            manifest.with_name("judged"),
            ConvertOptions(replace=True, reference=SIM_WORLD, policies=(head,)),
        )
    except CheckpointError as error:
        print(error)
        return "refused"
    return "passed"


def successes(head: Path, world: Path, episodes: int) -> int:
    command = [sys.executable, "-m", "taktd.runtime", "eval", head, world, f"--episodes={episodes}", "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["successes"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1000, help="of joint training, and of each of the two stages")
    parser.add_argument("--episodes", type=int, default=200)
    arguments = parser.parse_args()
    require_simulator()
    folder, samples, encoder, decoder = arguments.folder, demonstrations(arguments.folder), Encoder(), Decoder()
    nn.ModuleList([encoder, decoder]).load_state_dict(torch.load(folder / "autoencoder.pt"))
    torch.manual_seed(0)
    manifest, head, lenient = (
        write_head(encoder, samples, folder / "head"),
        folder / "head/bundle",
        folder / "head/lenient",
    )
    for bundle, tolerance in ((head, None), (lenient, dict.fromkeys(DEFAULT_LIMITS["fp32"], _ANYTHING))):
        convert(manifest, bundle, ConvertOptions(cases=folder / "head/cases", tolerance=tolerance, replace=True))

    def draw() -> tuple[dict[str, Tensor], Tensor]:
        batch = torch.randint(len(samples["frames"]), (_BATCH,)).numpy()
        pixels = as_pixels(torch.from_numpy(samples["frames"][batch]))
        return {"pixels": pixels, "state": torch.from_numpy(samples["states"][batch])}, pixels

    pair, worlds = Pair(encoder, decoder, draw), {"float": (SIM_WORLD, "")}
    methods = {"direct": lambda pair, _: rounded_directly(pair), "joint": jointly, "two-stage": two_stage}
    for name, method in methods.items():
        if not (manifest := folder / name / "world.toml").exists():
            torch.manual_seed(0)
            export_pair(method(pair, arguments.steps), folder / name)
            manifest.write_text(AUTOENCODER_MANIFEST)
        figures = kind_of(open_bundle(SIM_WORLD)).default_limits("nvfp4").keys() - {"rollout_drift"}
        options = ConvertOptions(replace=True, reference=SIM_WORLD, tolerance=dict.fromkeys(figures, _ANYTHING))
        worlds[name] = convert(str(manifest), folder / name / "bundle", options)[0].folder, verdict(manifest, head)

    observations = [{name: item[name] for name in (CAMERA, STATE)} for item in unseen_observations()]
    exact = latents_and_psnr(SIM_WORLD, observations)[0]
    print(f"| Encoder | PSNR | Drift | Action RMS, σ | Successes of {arguments.episodes} | Verification |")
    for name, (world, judged) in worlds.items():
        latents, psnr = latents_and_psnr(world, observations)
        drift = np.linalg.norm(latents - exact) / np.linalg.norm(exact)
        report = verify_bundle(lenient, CpuBackend(), folder / "head/cases", encoder=world).report
        error = report.figures["action_rms_sigma"]
        won = successes(lenient, world, arguments.episodes)
        print(f"| {name} | {psnr:.1f} dB | {drift:.3f} | {error:.3f} | {won} | {judged} |", flush=True)


if __name__ == "__main__":
    main()
