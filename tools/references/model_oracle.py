"""Answers from transformers' SAM 2, diffusers' Wan VAE and LeRobot's TD-MPC, as cases for `--cases`.

    model_oracle.py sam2 facebook/sam2.1-hiera-tiny FOLDER     real photographs, from scikit-image
    model_oracle.py wan FOLDER                                 full size, with seeded weights
    model_oracle.py tdmpc FOLDER                               the same
    model_oracle.py tests                                      small ones, into tests/data/models

It needs Python 3.12 and: pip install 'lerobot[smolvla,diffusion]==0.6.1' scikit-image. It does not import taktd.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import skimage.data
import torch
from PIL import Image

TEST_DATA = Path(__file__).parents[2] / "tests/data/models"
SAM = "facebook/sam2.1-hiera-tiny"
# Points and boxes on whole objects. The prompts are model-chosen, and were fixed before any mask was seen.
PHOTOGRAPHS = {
    "astronaut": ([[225, 120], [400, 430]], [[20, 15, 365, 511], [355, 0, 470, 290]]),
    "coffee": ([[290, 140], [160, 300]], [[170, 18, 412, 305], [322, 62, 428, 330]]),
    "chelsea": ([[172, 115], [262, 245]], [[130, 82, 212, 150], [0, 0, 410, 299]]),
    "rocket": ([[322, 280], [200, 330]], [[305, 125, 340, 410], [0, 0, 100, 426]]),
    "stereo_motorcycle": ([[400, 210], [590, 370]], [[90, 75, 690, 455], [115, 230, 285, 405]]),
}


def photograph(name: str, size: tuple[int, int] | None = None) -> np.ndarray:
    picture = getattr(skimage.data, name)()
    picture = picture[0] if isinstance(picture, tuple) else picture
    return picture if size is None else np.array(Image.fromarray(picture).resize(size[::-1]))


def stirred(model: Any) -> Any:
    """Fresh models have zeros and ones in places where a converter's mistake would then not show."""
    for weight in model.parameters():
        if weight.min() == weight.max():
            weight.data += 0.15 * torch.randn_like(weight)
    return model.eval()


def save_cases(folder: Path, cases: list[dict[str, Any]]) -> None:
    (folder / "cases").mkdir(parents=True, exist_ok=True)
    for number, case in enumerate(cases):
        np.savez_compressed(folder / f"cases/{number}.npz", **case)


class Sam:
    def __init__(self, source: str) -> None:
        from transformers import Sam2Model, Sam2Processor

        self.model, self.processor = Sam2Model.from_pretrained(source).eval(), Sam2Processor.from_pretrained(source)

    def masks(
        self, frame: np.ndarray, several: bool, features: Any = None, **prompt: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        inputs = self.processor(images=frame, return_tensors="pt", **{f"input_{k}": v for k, v in prompt.items()})
        if features is not None:
            inputs["image_embeddings"], inputs["pixel_values"] = features, None
        outputs = self.model(**inputs, multimask_output=several)
        masks = self.processor.post_process_masks(outputs.pred_masks, inputs["original_sizes"])
        return masks[0][0].numpy(), outputs.iou_scores[0, 0].numpy()

    def case(self, frame: np.ndarray, points: list[Any], boxes: list[Any]) -> dict[str, Any]:
        """`chosen` is what a user of transformers would take: the best of three for a point, else its single mask."""
        features = self.model.get_image_embeddings(self.processor(images=frame, return_tensors="pt").pixel_values)
        decoder, masks, scores, chosen = self.model.mask_decoder, [], [], []
        for prompt in [
            *({"points": [[[point]]], "labels": [[[1]]]} for point in points),
            *({"boxes": [[box]]} for box in boxes),
        ]:
            usual, three = (self.masks(frame, several, features, **prompt) for several in (False, True))
            chosen.append(three[0][three[1].argmax()] if "points" in prompt else usual[0][0])
            decoder.dynamic_multimask_via_stability = False
            first = self.masks(frame, False, features, **prompt)
            decoder.dynamic_multimask_via_stability = True
            masks.append(np.concatenate([first[0], three[0]]))
            scores.append(np.concatenate([first[1], three[1]]))
        mixed = self.masks(frame, False, features, points=[[points]], labels=[[[1, 0]]], boxes=[boxes[:1]])[0][0]
        answers = {"masks": masks, "scores": scores, "latents": features[-1][0].flatten(1).T.numpy()}
        return {"frame": frame, "points": points, "boxes": boxes, **answers, "chosen": chosen, "mixed": mixed}

    def photographs(self) -> list[dict[str, Any]]:
        return [self.case(photograph(name), *prompts) for name, prompts in PHOTOGRAPHS.items()]


def time_sam(source: str, threads: int) -> None:
    """For each line of input, which is a case's path: the seconds from its frame and first box to the mask."""
    torch.set_num_threads(threads)
    sam = Sam(source)
    for line in sys.stdin:
        case = dict(np.load(line.strip()))
        started_s = time.perf_counter()
        sam.masks(case["frame"], False, boxes=[case["boxes"][:1].tolist()])
        print(time.perf_counter() - started_s, flush=True)


def write_small_sam(folder: Path) -> None:
    from transformers import Sam2Config, Sam2ImageProcessor, Sam2Model, Sam2Processor

    widths = [8, 16, 32, 64]
    backbone = {"hidden_size": 8, "embed_dim_per_stage": widths, "blocks_per_stage": [1, 2, 3, 1], "mlp_ratio": 2.0}
    backbone |= {"global_attention_blocks": [5], "window_size_per_stage": [8, 4, 6, 3], "image_size": [128, 128]}
    vision = {"backbone_config": backbone, "backbone_channel_list": widths[::-1], "fpn_hidden_size": 32}
    config = Sam2Config(
        vision_config=vision | {"backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]]},
        prompt_encoder_config={"hidden_size": 32, "image_size": 128},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 32, "num_attention_heads": 2, "iou_head_hidden_dim": 16},
    )
    model = Sam2Model(config)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d | torch.nn.ConvTranspose2d | torch.nn.Embedding):
            module.reset_parameters()
    stirred(model).half().save_pretrained(folder)
    Sam2Processor(Sam2ImageProcessor(size={"height": 128, "width": 128})).save_pretrained(folder)
    sam = Sam(str(folder))
    sam.model.float()
    sizes = {"coffee": (60, 90), "astronaut": (150, 140)}
    save_cases(
        folder,
        [sam.case(photograph(name, size), [[30, 20], [70.5, 41]], [[5, 8, 60, 50]]) for name, size in sizes.items()],
    )


def write_wan(folder: Path, size: tuple[int, int], lengths: list[int], **config: Any) -> None:
    from diffusers import AutoencoderKLWan

    model = stirred(AutoencoderKLWan(**config))
    model.half().save_pretrained(folder / "vae")
    model.float()
    cases = []
    for name, length in zip(PHOTOGRAPHS, lengths, strict=False):
        clip = np.stack([np.roll(photograph(name, size), 3 * shift, 1) for shift in range(length)])
        latents = model.encode(torch.tensor(clip).permute(3, 0, 1, 2)[None] / 127.5 - 1).latent_dist.mode()
        pixels = 127.5 * (model.decode(latents).sample[0].permute(1, 2, 3, 0) + 1)
        cases.append({"video": clip, "latents": latents[0].transpose(0, 1).numpy(), "pixels": pixels.numpy()})
    save_cases(folder, cases)


def write_tdmpc(folder: Path, inputs: dict[str, tuple[int, ...]], modes: dict[str, str], **sizes: int) -> None:
    from lerobot.configs.types import FeatureType, NormalizationMode, PolicyFeature
    from lerobot.policies.factory import make_pre_post_processors
    from lerobot.policies.tdmpc.configuration_tdmpc import TDMPCConfig
    from lerobot.policies.tdmpc.modeling_tdmpc import TDMPCPolicy

    rng = np.random.default_rng(0)
    kinds = {name: "VISUAL" if "image" in name else "ENV" if "environment" in name else "STATE" for name in inputs}
    config = TDMPCConfig(
        input_features={name: PolicyFeature(FeatureType(kinds[name]), shape) for name, shape in inputs.items()},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (4,))},
        device="cpu",
        **sizes,
    )
    config.normalization_mapping |= {kind: NormalizationMode(mode) for kind, mode in modes.items()}
    statistics = {}
    for name, shape in (inputs | {"action": (4,)}).items():
        mean, std = (torch.tensor(rng.uniform(0.3, 0.6, (3, 1, 1) if len(shape) == 3 else shape)).float() for _ in "ms")
        statistics[name] = {"mean": mean, "std": std, "min": mean - 3 * std, "max": mean + 2 * std}
    policy = stirred(TDMPCPolicy(config))
    before, after = make_pre_post_processors(config, dataset_stats=statistics)
    for part in (policy, before, after):
        part.save_pretrained(folder)
    cases = []
    for picture in list(PHOTOGRAPHS)[:2]:
        case = {
            name: photograph(picture, shape[1:]) if len(shape) == 3 else np.float32(rng.normal(0.5, 0.4, shape))
            for name, shape in inputs.items()
        }
        sent = {
            name: torch.tensor(value).permute(2, 0, 1) / 255 if value.ndim == 3 else torch.tensor(value)
            for name, value in case.items()
        }
        actions = np.float32(rng.uniform(-0.5, 1, (3, 5, 4)))
        batch = before(sent | {"action": torch.tensor(actions)})
        latent = policy.model.encode(batch)
        case |= {"actions": actions, "latents": latent[0].numpy()}
        latent, rows = latent.expand(len(actions), -1), []
        for action in batch["action"].unbind(1):
            latent, reward = policy.model.latent_dynamics_and_reward(latent, action)
            rows.append((latent, reward, policy.model.V(latent)))
        columns = (torch.stack(column, 1).numpy() for column in zip(*rows, strict=True))
        cases.append(case | dict(zip(("future", "rewards", "values"), columns, strict=True)))
    save_cases(folder, cases)


def write_test_data() -> None:
    write_small_sam(TEST_DATA / "sam2")
    write_wan(
        TEST_DATA / "wan",
        (16, 24),
        [9, 1],
        base_dim=4,
        z_dim=4,
        dim_mult=[1, 2, 2, 4],
        num_res_blocks=1,
        latents_mean=[0.0] * 4,
        latents_std=[1.0] * 4,
    )
    small = {
        "image_encoder_hidden_dim": 4,
        "state_encoder_hidden_dim": 16,
        "latent_dim": 16,
        "mlp_dim": 32,
        "q_ensemble_size": 1,
    }
    write_tdmpc(TEST_DATA / "tdmpc", {"observation.image": (3, 48, 48), "observation.state": (4,)}, {}, **small)
    vectors = {"observation.environment_state": (6,), "observation.state": (2,)}
    write_tdmpc(TEST_DATA / "tdmpc_no_camera", vectors, {"STATE": "MEAN_STD", "ENV": "MIN_MAX"}, **small)
    cases = Sam(SAM).photographs()
    kept = {
        f"{name}.{key}": case[key]
        for name, case in zip(PHOTOGRAPHS, cases, strict=True)
        for key in ("points", "boxes", "chosen", "mixed")
    }
    np.savez_compressed(TEST_DATA / "sam2.1-hiera-tiny.npz", **kept)
    for path in TEST_DATA.rglob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text())))


def main() -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    match sys.argv[1:]:
        case ["sam2", source, folder]:
            save_cases(Path(folder), Sam(source).photographs())
        case ["time-sam2", source, threads]:
            time_sam(source, int(threads))
        case ["wan", folder]:
            write_wan(Path(folder), (128, 128), [9, 5, 1])
        case ["tdmpc", folder]:
            write_tdmpc(
                Path(folder), {"observation.image": (3, 84, 84), "observation.state": (4,)}, {"VISUAL": "MEAN_STD"}
            )
        case ["tests"]:
            write_test_data()
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
