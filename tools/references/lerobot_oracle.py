"""LeRobot as the judge: write a checkpoint in its format with its answers, or time it.

Needs Python 3.12 and `pip install "lerobot[smolvla,diffusion,peft]==0.6.1" scikit-image`, in an environment of its own.

    lerobot_oracle.py make DIR [--family F] [--cases N] [--set KEY=JSON ...]   a full-size checkpoint, and DIR/cases
    lerobot_oracle.py time DIR                               time the case that each line of input names

`make` keeps SmolVLA's published backbone. All other weights, and the statistics, are seeded and not trained.
Every second case shows real photographs.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib import import_module
from pathlib import Path
from runpy import run_path
from typing import Any
from unittest import mock

import numpy as np
import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors
from lerobot.policies.pretrained import PreTrainedPolicy
from lerobot.processor import TokenizerProcessorStep
from transformers.initialization import no_init_weights

# By its path, since taktd need not be installed in LeRobot's environment.
LeRobotPolicy = run_path(str(Path(__file__).parents[2] / "engines/verify/proof/lerobot_answers.py"))["LeRobotPolicy"]

Case = dict[str, Any]
Statistics = dict[str, dict[str, torch.Tensor]]

TASKS = ["pick up the black bowl and place it on the plate", "open the drawer", "Stack the red cube on the blue one."]
STATE = "observation.state"
_WITHOUT_DOWNLOADS = {
    "smolvla": {"load_vlm_weights": True, "pad_language_to": "max_length"},
    "act": {"pretrained_backbone_weights": None},
    "diffusion": {"pretrained_backbone_weights": None},
}
_DEPTH_FILE = "depth_divisor.txt"


@contextmanager
def building(family: str | None, folder: Path) -> Iterator[None]:
    """Builds a π model with as few layers as `make --depth-divisor` gave it, which LeRobot has no setting for."""
    with ExitStack() as patches:
        if family in ("pi0", "pi05"):
            # LeRobot takes minutes to draw billions of weights, which are then overwritten.
            patches.enter_context(no_init_weights())
        if (folder / _DEPTH_FILE).exists():
            divisor = int((folder / _DEPTH_FILE).read_text())
            module = import_module(f"lerobot.policies.{family}.modeling_{family}")

            def gemma(variant: str, whole: Any = module.get_gemma_config) -> Any:
                (config := whole(variant)).depth //= divisor
                return config

            def paligemma(config: Any, kind: Any = module.PaliGemmaForConditionalGenerationWithPiGemma) -> Any:
                config.vision_config.num_hidden_layers //= divisor
                return kind(config=config)

            changes = {"get_gemma_config": gemma, "PaliGemmaForConditionalGenerationWithPiGemma": paligemma}
            patches.enter_context(mock.patch.multiple(module, **changes))
        yield


class Oracle(LeRobotPolicy):
    """The policy that `taktd convert --against` asks, which here also draws its own noise."""

    def __init__(self, folder: Path, **changes: Any) -> None:
        with building(json.loads((folder / "config.json").read_text()).get("type"), folder):
            super().__init__(str(folder), **changes)

    def answered(self, case: Case, rng: np.random.Generator) -> Case:
        """Adds `noise` if there is none, and the answers."""
        if shape := self._noise_shape():
            case = {"noise": rng.normal(size=shape).astype(np.float32)} | case
        return case | self.answers(case)

    def _noise_shape(self) -> tuple[int, ...]:
        config = self.config
        if config.type == "diffusion":
            draws = [1 + self.policy.diffusion.num_inference_steps] * (config.noise_scheduler_type == "DDPM")
            return *draws, config.horizon, *config.action_feature.shape
        return () if config.type == "act" else (config.chunk_size, config.max_action_dim)


def features(cameras: Mapping[str, tuple[int, int]], state: int, action: int) -> dict[str, PolicyFeature]:
    return {
        **{
            f"observation.images.{name}": PolicyFeature(FeatureType.VISUAL, (3, *size))
            for name, size in cameras.items()
        },
        STATE: PolicyFeature(FeatureType.STATE, (state,)),
        "action": PolicyFeature(FeatureType.ACTION, (action,)),
    }


def policy_config(declared: Mapping[str, PolicyFeature], family: str = "smolvla", **options: Any) -> PreTrainedConfig:
    inputs = {name: feature for name, feature in declared.items() if name != "action"}
    outputs = {"action": declared["action"]}
    options = _WITHOUT_DOWNLOADS.get(family, {}) | options
    return make_policy_config(family, input_features=inputs, output_features=outputs, device="cpu", **options)


def seeded_statistics(rng: np.random.Generator, dataset: Mapping[str, PolicyFeature]) -> Statistics:
    statistics = {}
    for name, feature in dataset.items():
        visual = feature.type is FeatureType.VISUAL
        mean = rng.uniform(0.4, 0.5, (3, 1, 1)) if visual else rng.uniform(-40, 40, feature.shape)
        std = rng.uniform(0.2, 0.3, (3, 1, 1)) if visual else rng.uniform(5, 30, feature.shape)
        # Lopsided, so that no two normalisation modes agree.
        sigmas = {"mean": 0, "min": -2.5, "max": 2.1, "q01": -1.8, "q99": 1.9, "q10": -1.1, "q90": 1.4}
        values = {key: mean + count * std for key, count in sigmas.items()} | {"std": std, "count": [1000]}
        statistics[name] = {key: torch.tensor(value, dtype=torch.float32) for key, value in values.items()}
    return statistics


def frame(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """A lit table with a few coloured discs and sensor noise: smooth areas and sharp edges."""
    y, x = np.mgrid[:height, :width]
    image = rng.uniform(60, 160, 3) + 50 * (x / width)[..., None] - 30 * (y / height)[..., None]
    for _ in range(8):
        cx, cy, radius = rng.uniform(0, width), rng.uniform(0, height), rng.uniform(0.03, 0.15) * height
        image[(x - cx) ** 2 + (y - cy) ** 2 < radius**2] = rng.uniform(0, 255, 3)
    return (image + rng.normal(0, 3, image.shape)).clip(0, 255).astype(np.uint8)


def observation(rng: np.random.Generator, sent: Mapping[str, PolicyFeature], statistics: Statistics, task: str) -> Case:
    case: Case = {name: frame(rng, *item.shape[1:]) for name, item in sent.items() if item.type is FeatureType.VISUAL}
    mean, std = (statistics[STATE][key].numpy() for key in ("mean", "std"))
    return case | {STATE: (mean + std * rng.normal(size=len(mean))).astype(np.float32), "task": task}


def observation_for(
    config: PreTrainedConfig,
    rng: np.random.Generator,
    sent: Mapping[str, PolicyFeature],
    statistics: Statistics,
    task: str,
) -> Case:
    """With a history for Diffusion Policy, and with no task for those that read none."""
    ticks = [
        observation(rng, sent, statistics, task) for _ in range(config.n_obs_steps if config.type == "diffusion" else 1)
    ]
    if config.type not in ("act", "diffusion"):
        return ticks[0]
    keys = ticks[0].keys() - {"task"}
    return {
        key: np.stack([tick[key] for tick in ticks]) if config.type == "diffusion" else ticks[0][key]
        for key in sorted(keys)
    }


def photographed(case: Case, first: int) -> Case:
    """With scikit-image's sample photographs in place of the generated frames."""
    from model_oracle import PHOTOGRAPHS, photograph

    cameras, names = [key for key in case if key.startswith("observation.images.")], list(PHOTOGRAPHS)
    return case | {
        key: np.zeros_like(case[key]) + photograph(names[index % len(names)], case[key].shape[-3:-1])
        for index, key in enumerate(cameras, first)
    }


def seeded_policy(config: PreTrainedConfig) -> PreTrainedPolicy:
    policy = get_policy_class(config.type)(config)
    # Fresh norm layers are identities, which would hide a converter that skips them.
    for name, tensor in policy.state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point() and ".vlm." not in name:
            tensor += 0.05 * torch.randn_like(tensor)
    return policy


def seeded_pi(config: PreTrainedConfig, folder: Path) -> PreTrainedPolicy:
    with building(config.type, folder):
        policy = get_policy_class(config.type)(config)
    for name, tensor in policy.state_dict().items():
        if tensor.ndim > 1 and tensor.is_floating_point():
            bound = min(0.035, (3 / tensor[0].numel()) ** 0.5)
            tensor.uniform_(-bound, bound)
        elif tensor.is_floating_point():  # Gemma stores its gains less one, and SigLIP does not.
            tensor.normal_(float("vision" in name and "norm" in name and name.endswith("weight")), 0.05)
    return policy


def write_processors(folder: Path, config: PreTrainedConfig, statistics: Statistics, tokenizer: str | None) -> None:
    """`tokenizer` stands in for PaliGemma's, which is gated."""
    with ExitStack() as patches:
        if tokenizer:
            module = f"lerobot.policies.{config.type}.processor_{config.type}"

            def step(**options: Any) -> TokenizerProcessorStep:
                return TokenizerProcessorStep(**options | {"tokenizer_name": tokenizer})

            patches.enter_context(mock.patch(f"{module}.TokenizerProcessorStep", step))
        for processor in make_pre_post_processors(config, dataset_stats=statistics):
            processor.save_pretrained(folder)


def write_cases(folder: Path, observations: list[Case], rng: np.random.Generator) -> None:
    oracle = Oracle(folder)
    (folder / "cases").mkdir(exist_ok=True)
    for index, case in enumerate(observations):
        np.savez_compressed(folder / "cases" / f"{index}.npz", **oracle.answered(case, rng))


def make(arguments: argparse.Namespace) -> None:
    rng = np.random.default_rng(arguments.seed)
    torch.manual_seed(arguments.seed)
    height, width = map(int, arguments.size.split("x"))
    dataset = features(dict.fromkeys(arguments.cameras, (height, width)), arguments.joints, arguments.joints)
    options = {key: json.loads(text) for key, text in (item.split("=", 1) for item in arguments.set)}
    config = policy_config(dataset, arguments.family, **options)
    statistics = seeded_statistics(rng, dataset)
    is_pi = arguments.family in ("pi0", "pi05")
    if is_pi and arguments.depth_divisor > 1:
        arguments.folder.mkdir(parents=True, exist_ok=True)
        (arguments.folder / _DEPTH_FILE).write_text(str(arguments.depth_divisor))
    (seeded_pi(config, arguments.folder) if is_pi else seeded_policy(config)).save_pretrained(arguments.folder)
    write_processors(arguments.folder, config, statistics, arguments.tokenizer)
    tasks = (TASKS[index % len(TASKS)] for index in range(arguments.cases))
    observations = [observation_for(config, rng, dataset, statistics, task) for task in tasks]
    observations[1::2] = [photographed(case, number) for number, case in enumerate(observations[1::2])]
    write_cases(arguments.folder, observations, rng)


def compile_regions(model: Any) -> None:
    """SmolVLA in the mode of LeRobot's `compile_model`, with the frozen weights that PyTorch advises for a CPU.

    That option compiles all solver steps as one graph. This compiles a step once, and the prefix and the image encoder.
    """
    os.environ.pop("LD_PRELOAD", None)  # The C++ compiler crashes under benchmarks/hide_avx512.c.
    import_module("torch._inductor.config").freezing = True
    both = model.vlm_with_expert
    both.embed_image, both.forward = (
        torch.compile(part, mode="max-autotune", dynamic=False) for part in (both.embed_image, both.forward)
    )


def measure(arguments: argparse.Namespace) -> None:
    """Prints milliseconds and the action when asked, so that a benchmark can take turns between LeRobot and taktd."""
    torch.set_num_threads(arguments.threads)
    robot = {"embodiment": arguments.embodiment, "action_size": arguments.joints}
    with redirect_stdout(sys.stderr):
        oracle = Oracle(arguments.folder, robot=robot)
    if arguments.compile:
        compile_regions(oracle.policy.model)
    for line in sys.stdin:
        case = dict(np.load(line.removesuffix("\n")))
        started_s = time.perf_counter()
        action = oracle.predict(case)
        print(1e3 * (time.perf_counter() - started_s), json.dumps({"action": action.tolist()}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    maker, timer = (commands.add_parser(name) for name in ("make", "time"))
    for command, run in ((maker, make), (timer, measure)):
        command.set_defaults(run=run)
        command.add_argument("folder", type=Path)
        command.add_argument("--joints", type=int, default=6)
    maker.add_argument("--family", choices=["smolvla", "act", "diffusion", "pi0", "pi05"], default="smolvla")
    maker.add_argument("--tokenizer", help="for pi0 and pi05: a folder to use in place of PaliGemma's")
    maker.add_argument("--depth-divisor", type=int, default=1, help="for pi0 and pi05: 3 keeps a third of the layers")
    maker.add_argument("--seed", type=int, default=0)
    maker.add_argument("--cases", type=int, default=6)
    maker.add_argument("--cameras", nargs="+", default=["top", "wrist"])
    maker.add_argument("--size", default="480x640", help="camera height x width")
    maker.add_argument("--set", nargs="+", default=[], metavar="KEY=JSON", help="fields of LeRobot's config")
    timer.add_argument("--embodiment", help="for a checkpoint in NVIDIA's layout")
    timer.add_argument("--compile", action="store_true", help="for SmolVLA: under torch.compile")
    timer.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
