"""A checkpoint as LeRobot itself runs it. This is a script for LeRobot's Python, and imports nothing of taktd.

It reads a line of JSON with the checkpoint, and then one with the path of each case, which it replaces by the answers.
Its libraries are imported late, so that a missing one is reported like any other error.
"""

import json
import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from importlib import import_module, metadata
from typing import Any
from unittest import mock


class LeRobotPolicy:
    """A saved checkpoint, loaded as LeRobot's own tools load it, and run in float32 on the CPU."""

    def __init__(self, checkpoint: str, backbone: str | None = None, base: str | None = None, **changes: Any) -> None:
        factory = import_module("lerobot.policies.factory")  # It registers the families' configurations.
        self._torch = import_module("torch")
        self.config = import_module("lerobot.configs.policies").PreTrainedConfig.from_pretrained(checkpoint)
        steps: dict[str, object] = {"device_processor": {"device": "cpu"}}
        if backbone:
            steps["tokenizer_processor"] = {"tokenizer_name": backbone}
        if self.config.type == "smolvla":  # The checkpoint has the backbone's weights too.
            changes |= {"vlm_model_name": backbone or self.config.vlm_model_name, "load_vlm_weights": False}
        elif self.config.type in ("act", "diffusion"):
            changes["pretrained_backbone_weights"] = None
        vars(self.config).update(changes, device="cpu", compile_model=False)
        kind = factory.get_policy_class(self.config.type)
        if getattr(self.config, "use_peft", False):
            peft = import_module("peft")
            base = base or peft.PeftConfig.from_pretrained(checkpoint).base_model_name_or_path
            adapted = peft.PeftModel.from_pretrained(kind.from_pretrained(base, config=self.config), checkpoint)
            self.policy = adapted.get_base_model().eval().float()
        else:
            self.policy = kind.from_pretrained(checkpoint, config=self.config).eval().float()
        self._before, self._after = factory.make_pre_post_processors(
            self.config, checkpoint, preprocessor_overrides=steps
        )

    @property
    def renamed(self) -> list[str]:
        """The names that the checkpoint's own processors change."""
        return [name for step in self._before.steps for name in getattr(step, "rename_map", ())]

    def predict(self, case: Mapping[str, Any], **guidance: Any) -> Any:
        """The chunk for an observation with no batch axis, whose frames are bytes with the channels last."""
        torch = self._torch
        batch = {"task": str(case["task"])} if "task" in case else {}
        for key in (key for key in case if key.startswith("observation.")):
            value = torch.from_numpy(case[key])[None]
            batch[key] = value.movedim(-1, -3) / 255 if value.dtype == torch.uint8 else value.float().clone()
        batch = self._before(batch)
        batch.setdefault("observation.state", torch.zeros(1, 0))  # An ACT without one still asks it for its device.
        self.policy.reset()
        with torch.no_grad(), ExitStack() as patches:
            return self._after(self._chunk(batch, case.get("noise"), patches, guidance))[0].numpy()

    def _chunk(self, batch: dict[str, Any], noise: Any, patches: ExitStack, guidance: dict[str, Any]) -> Any:
        """In ways that every release from 0.4 on has. Older ones would ignore noise that was passed to a π model."""
        if noise is None:
            return self.policy.predict_action_chunk(batch, **guidance)
        start, *later = self._torch.from_numpy(noise).reshape(-1, 1, *noise.shape[-2:])
        if self.config.type != "diffusion":
            patches.enter_context(mock.patch.object(self.policy.model, "sample_noise", return_value=start))
            return self.policy.predict_action_chunk(batch, **guidance)
        if later:  # DDPM draws at each step.
            patches.enter_context(mock.patch("diffusers.schedulers.scheduling_ddpm.randn_tensor", side_effect=later))
        frames = self._torch.stack([batch[name] for name in self.config.image_features], dim=-4)
        return self.policy.diffusion.generate_actions(batch | {"observation.images": frames}, noise=start)

    def answers(self, case: Mapping[str, Any]) -> dict[str, Any]:
        """The `action`, and as `value_cache` what the observation was encoded into."""
        found = {}
        if self.config.type == "act":
            owner, name = self.policy.model.encoder, "forward"
        elif self.config.type == "diffusion":
            owner, name = self.policy.diffusion, "_prepare_global_conditioning"
        else:
            owner, name = self.policy.model, "denoise_step"
        method = getattr(owner, name)

        def recording(*arguments: Any, **named: Any) -> Any:
            result = method(*arguments, **named)
            if name != "denoise_step":
                found["value_cache"] = result.reshape(1, -1, result.shape[-1]).numpy()
            elif layers := getattr(named.get("past_key_values"), "layers", None):  # Older releases have another cache.
                values = self._torch.stack([layer.values[0].transpose(0, 1).flatten(1) for layer in layers])
                present = named["prefix_pad_masks"][0]
                found["value_cache"] = values[:, : len(present)][:, present].numpy()
            return result

        with mock.patch.object(owner, name, recording):
            return {"action": self.predict(case)} | found


def main() -> None:
    # Libraries print, so only the replies get the real output.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    try:
        setup = json.loads(sys.stdin.readline())
        rename = setup.pop("rename")
        policy, numpy = LeRobotPolicy(**setup), import_module("numpy")
        rename = {sent: name for sent, name in rename.items() if sent not in policy.renamed}
        print(json.dumps({"version": metadata.version("lerobot")}), file=replies)
        for line in sys.stdin:
            with numpy.load(path := json.loads(line)["case"]) as arrays:
                case = {rename.get(key, key): value for key, value in arrays.items()}
            numpy.savez(path, **policy.answers(case))
            print("{}", file=replies)
    except ModuleNotFoundError as error:
        print(json.dumps({"missing": error.name}), file=replies)
    except Exception as error:
        print(json.dumps({"error": f"{type(error).__name__}: {error}"}), file=replies)


if __name__ == "__main__":
    main()
