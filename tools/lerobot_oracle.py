"""LeRobot as the judge: write a SmolVLA checkpoint in its format with its answers, or time it.

Needs Python 3.12 and `pip install "lerobot[smolvla]==0.6.1"`, in an environment of its own.

    lerobot_oracle.py make DIR [--cases N] [--set KEY=JSON ...]   a full-size checkpoint, and DIR/cases
    lerobot_oracle.py answer DIR CASES                            add LeRobot's answers to .npz observations
    lerobot_oracle.py time DIR CASE                               one timed prediction per line of input

`make` keeps the published SmolVLM2 backbone. The action expert and the statistics are seeded, not trained.
"""

import argparse
import json
import sys
import time
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.factory import make_policy_config, make_pre_post_processors
from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy

Case = dict[str, Any]
Statistics = dict[str, dict[str, torch.Tensor]]

TASKS = ["pick up the black bowl and place it on the plate", "open the drawer", "Stack the red cube on the blue one."]
STATE = "observation.state"


class Oracle:
    """A saved checkpoint, loaded as LeRobot's own tools load it, and run in float32."""

    def __init__(self, folder: Path, **changes: Any) -> None:
        self.config = PreTrainedConfig.from_pretrained(folder)
        vars(self.config).update(changes, device="cpu")
        self._policy = SmolVLAPolicy.from_pretrained(folder, config=self.config).eval().float()
        on_cpu = {"device_processor": {"device": "cpu"}}
        self._before, self._after = make_pre_post_processors(self.config, str(folder), preprocessor_overrides=on_cpu)

    @torch.no_grad()
    def predict(self, case: Case, **guidance: Any) -> np.ndarray:
        batch = {"task": str(case["task"])}
        for key in case:
            if key.startswith("observation."):
                value = torch.from_numpy(case[key])[None]
                batch[key] = value.movedim(-1, -3) / 255 if value.dtype == torch.uint8 else value.float().clone()
        self._policy.reset()
        noise = torch.from_numpy(case["noise"])[None]
        chunk = self._policy.predict_action_chunk(self._before(batch), noise=noise, **guidance)
        return self._after(chunk)[0].numpy()

    def answered(self, case: Case, rng: np.random.Generator) -> Case:
        """Adds `noise` if there is none, `action`, and the `value_cache` that the expert read, less padding."""
        shape = (self.config.chunk_size, self.config.max_action_dim)
        case = {"noise": rng.normal(size=shape).astype(np.float32)} | case
        model = self._policy.model
        denoise_step = model.denoise_step

        def recording_step(*, prefix_pad_masks: torch.Tensor, past_key_values: Any, **others: Any) -> torch.Tensor:
            values = torch.stack([layer.values[0].transpose(0, 1).flatten(1) for layer in past_key_values.layers])
            case["value_cache"] = values[:, prefix_pad_masks[0]].numpy()
            return denoise_step(prefix_pad_masks=prefix_pad_masks, past_key_values=past_key_values, **others)

        model.denoise_step = recording_step
        try:
            case["action"] = self.predict(case)
        finally:
            del model.denoise_step
        return case


def features(cameras: Mapping[str, tuple[int, int]], state: int, action: int) -> dict[str, PolicyFeature]:
    return {
        **{
            f"observation.images.{name}": PolicyFeature(FeatureType.VISUAL, (3, *size))
            for name, size in cameras.items()
        },
        STATE: PolicyFeature(FeatureType.STATE, (state,)),
        "action": PolicyFeature(FeatureType.ACTION, (action,)),
    }


def policy_config(declared: Mapping[str, PolicyFeature], **options: Any) -> PreTrainedConfig:
    inputs = {name: feature for name, feature in declared.items() if name != "action"}
    outputs = {"action": declared["action"]}
    options = {"load_vlm_weights": True, "pad_language_to": "max_length"} | options
    return make_policy_config("smolvla", input_features=inputs, output_features=outputs, device="cpu", **options)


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


def seeded_policy(config: PreTrainedConfig) -> SmolVLAPolicy:
    policy = SmolVLAPolicy(config)
    # Fresh norm layers are identities, which would hide a converter that skips them.
    for name, tensor in policy.state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point() and ".vlm." not in name:
            tensor += 0.05 * torch.randn_like(tensor)
    return policy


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
    config = policy_config(dataset, **options)
    statistics = seeded_statistics(rng, dataset)
    for part in (seeded_policy(config), *make_pre_post_processors(config, dataset_stats=statistics)):
        part.save_pretrained(arguments.folder)
    tasks = (TASKS[index % len(TASKS)] for index in range(arguments.cases))
    write_cases(arguments.folder, [observation(rng, dataset, statistics, task) for task in tasks], rng)


def answer(arguments: argparse.Namespace) -> None:
    oracle, rng = Oracle(arguments.folder), np.random.default_rng(0)
    for path in sorted(arguments.cases.glob("*.npz")):
        with np.load(path) as arrays:
            case = oracle.answered(dict(arrays), rng)
        partial = path.with_name(f".{path.name}")
        np.savez_compressed(partial, **case)
        partial.replace(path)


def measure(arguments: argparse.Namespace) -> None:
    """Prints milliseconds when asked, so that a benchmark can take turns between LeRobot and taktd."""
    torch.set_num_threads(arguments.threads)
    with redirect_stdout(sys.stderr):
        oracle = Oracle(arguments.folder)
    case = dict(np.load(arguments.case))
    for _ in sys.stdin:
        started_s = time.perf_counter()
        oracle.predict(case)
        print(1e3 * (time.perf_counter() - started_s), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    maker, answerer, timer = (commands.add_parser(name) for name in ("make", "answer", "time"))
    for command, run in ((maker, make), (answerer, answer), (timer, measure)):
        command.set_defaults(run=run)
        command.add_argument("folder", type=Path)
    maker.add_argument("--seed", type=int, default=0)
    maker.add_argument("--cases", type=int, default=6)
    maker.add_argument("--cameras", nargs="+", default=["top", "wrist"])
    maker.add_argument("--size", default="480x640", help="camera height x width")
    maker.add_argument("--joints", type=int, default=6)
    maker.add_argument("--set", nargs="+", default=[], metavar="KEY=JSON", help="fields of LeRobot's config")
    answerer.add_argument("cases", type=Path)
    timer.add_argument("case", type=Path)
    timer.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
