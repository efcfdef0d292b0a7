"""The trained network as a checkpoint that `taktd convert` reads, with PyTorch's answers to hold the result to."""

import contextlib
import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file

from taktd.engines.builtin import SIM_CALIBRATION, SIM_POLICY
from taktd.engines.convert.options import ConvertOptions
from taktd.engines.convert.pipeline import convert
from taktd.engines.families.checkpoint.config import Hints
from taktd.engines.families.keypoint_flow import KeypointFlowSizes
from taktd.engines.kinds.cases import Case
from taktd.engines.kinds.policy.kind import policy_case
from taktd.engines.verify.cases import case_files, read_arrays, write_case
from taktd.robots.sim.tasks import CAMERA, FRAME_PX, HZ, JOINTS, STATE, STATE_NAMES, TASKS
from tools.training.sim_policy.network import KeypointFlow

VOCABULARY = ["[UNK]", *sorted({word for task in TASKS for word in task.instruction.split()})]
SIZES = KeypointFlowSizes(
    convolutions=[(16, 5, 2), (32, 3, 2), (32, 3, 1), (16, 1, 1)],
    keypoint_range=4,
    vocabulary=len(VOCABULARY),
    word_width=16,
    width=256,
    context_blocks=2,
    step_blocks=3,
    time_waves=8,
)
_SOLVER_STEPS, _EXECUTE_ROWS = 10, 8
_CASES = {"cases": 3, "calibration": 64}


@dataclass(frozen=True)
class Normalizers:
    of_state: dict[str, np.ndarray]
    of_action: dict[str, np.ndarray]

    @classmethod
    def of(cls, samples: dict[str, np.ndarray]) -> "Normalizers":
        def statistics(values: np.ndarray) -> dict[str, np.ndarray]:
            rows = values.reshape(-1, values.shape[-1]).astype(np.float64)
            return {name: getattr(rows, name)(0).astype(np.float32) for name in ("mean", "std", "min", "max")}

        return cls(statistics(samples["states"]), statistics(samples["chunks"]))

    def state(self, states: np.ndarray) -> np.ndarray:
        return (states - self.of_state["mean"]) / self.of_state["std"]

    def actions(self, actions: np.ndarray) -> np.ndarray:
        return (actions - self.of_action["mean"]) / self.of_action["std"]


def word_ids() -> torch.Tensor:
    """One row per task. The padding is the unknown word, whose embedding stays zero."""
    rows = [torch.tensor([VOCABULARY.index(word) for word in task.instruction.split()]) for task in TASKS]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def write_checkpoint(
    folder: Path, network: KeypointFlow, normalizers: Normalizers, samples: dict[str, np.ndarray]
) -> None:
    (folder / "meta").mkdir(parents=True)
    tensors = {name: tensor.contiguous().numpy() for name, tensor in network.state_dict().items()}
    tensors |= {f"normalize_inputs.buffer_observation_state.{k}": v for k, v in normalizers.of_state.items()}
    tensors |= {f"unnormalize_outputs.buffer_action.{k}": v for k, v in normalizers.of_action.items()}
    save_file(tensors, folder / "model.safetensors")
    for name, document in _documents(chunk_rows=samples["chunks"].shape[1]).items():
        (folder / name).write_text(json.dumps(document, indent=2))
    rng = np.random.default_rng(0)
    for name, count in _CASES.items():
        for number, index in enumerate(rng.choice(len(samples["frames"]), count, replace=False)):
            sample = {key: values[index] for key, values in samples.items()}
            write_case(folder / name / f"{number}.npz", _answered(network, normalizers, sample, rng))


def write_package_bundles(checkpoint: Path) -> None:
    with contextlib.chdir(checkpoint.parent):  # The manifest records its source, which should not be a local path.
        here = Path(checkpoint.name)
        for precision, bundle in SIM_POLICY.items():
            hints = Hints(dataset=str(here), action_space="velocity")
            calibration = None if precision == "fp32" else here / "calibration"
            # The GPU's float32 variant shares its weights, and gives every other precision on demand.
            only_for = None if precision == "fp32" else "cpu"
            options = ConvertOptions(precision, calibration, here / "cases", None, True, hints, only_for)
            report = convert(str(here), bundle, options)[1]
            print(f"{bundle}: RMS error {report.figures['action_rms_sigma']:.2g} σ against PyTorch")
        for path in case_files(here / "calibration"):
            write_case(SIM_CALIBRATION / path.name, replace(policy_case(path.name, read_arrays(path)), answers={}))


@torch.inference_mode()
def _answered(
    network: KeypointFlow, normalizers: Normalizers, sample: dict[str, np.ndarray], rng: np.random.Generator
) -> Case:
    noise = rng.standard_normal(sample["chunks"].shape, np.float32)
    frame, state = torch.tensor(sample["frames"]), torch.tensor(normalizers.state(sample["states"]))
    context = network.encode(frame[None], word_ids()[sample["tasks"]][None], state[None])
    chunk = network.solve(context, torch.tensor(noise).reshape(1, -1), _SOLVER_STEPS).reshape(noise.shape).numpy()
    observation = {CAMERA: sample["frames"], STATE: sample["states"], "task": TASKS[sample["tasks"]].instruction}
    actions = chunk * normalizers.of_action["std"] + normalizers.of_action["mean"]
    return Case("", observation, {"action": actions, "value_cache": context[None].numpy()}, {"noise": noise})


def _documents(chunk_rows: int) -> dict[str, object]:
    frame = [3, FRAME_PX, FRAME_PX]
    config = {
        "type": "keypoint_flow",
        "input_features": {
            CAMERA: {"type": "VISUAL", "shape": frame},
            STATE: {"type": "STATE", "shape": [len(STATE_NAMES)]},
        },
        "output_features": {"action": {"type": "ACTION", "shape": [len(JOINTS)]}},
        "normalization_mapping": {"STATE": "MEAN_STD", "ACTION": "MEAN_STD"},
        "sizes": SIZES.model_dump(),
        "chunk_size": chunk_rows,
        "n_action_steps": _EXECUTE_ROWS,
        "num_steps": _SOLVER_STEPS,
        "tokenizer_max_length": 48,
    }
    features = {
        CAMERA: {"dtype": "image", "shape": frame},
        STATE: {"dtype": "float32", "shape": [len(STATE_NAMES)], "names": STATE_NAMES},
        "action": {"dtype": "float32", "shape": [len(JOINTS)], "names": JOINTS},
    }
    vocabulary = {word: index for index, word in enumerate(VOCABULARY)}
    tokenizer = dict.fromkeys(("truncation", "padding", "post_processor", "decoder")) | {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": VOCABULARY[0]},
    }
    return {"config.json": config, "meta/info.json": {"fps": HZ, "features": features}, "tokenizer.json": tokenizer}
