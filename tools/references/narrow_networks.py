"""LeRobot fixes the widths of its ResNets and its Gemmas. This narrows them for the tests' checkpoints."""

from contextlib import ExitStack
from importlib import import_module
from typing import Any
from unittest import mock

import torch
import torchvision

VOCABULARY = 400
_CLASSES = (
    ("PaliGemmaForConditionalGenerationWithPiGemma", "PiGemmaForCausalLM"),
    ("PaliGemmaForConditionalGeneration", "GemmaForCausalLM"),  # Before 0.5.
)


class NarrowResNet(torchvision.models.ResNet):
    def _make_layer(self, block: Any, planes: int, *arguments: Any, **options: Any) -> torch.nn.Sequential:
        if planes == 64:
            self.inplanes, self.conv1, self.bn1 = 16, torch.nn.Conv2d(3, 16, 7, 2, 3, bias=False), self._norm_layer(16)
        layer = super()._make_layer(block, (32 if planes == 512 else 16) // block.expansion, *arguments, **options)
        self.outputs = self.inplanes
        return layer

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.fc = torch.nn.Linear(self.outputs, 1)


def narrow(patches: ExitStack) -> None:
    patches.enter_context(mock.patch("torchvision.models.resnet.ResNet", NarrowResNet))
    for family in ("pi0", "pi05"):
        module = import_module(f"lerobot.policies.{family}.modeling_{family}")
        sizes = {
            "gemma_2b": module.GemmaConfig(24, 7, 32, 2, 1, 8),
            "gemma_300m": module.GemmaConfig(16, 7, 24, 2, 1, 8),
        }
        patches.enter_context(mock.patch.object(module, "get_gemma_config", sizes.get))
        names = next(names for names in _CLASSES if hasattr(module, names[0]))
        whole, whole_expert = (getattr(module, name) for name in names)

        def paligemma(config: Any, kind: Any = whole) -> Any:
            vision = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "patch_size": 7}
            config.vision_config.update(vision | {"projection_dim": 24, "image_size": 28})
            config.text_config.vocab_size = VOCABULARY
            return kind(config=config)

        def expert(config: Any, kind: Any = whole_expert) -> Any:
            config.vocab_size = 8
            return kind(config=config)

        patches.enter_context(mock.patch.object(module, names[0], paligemma))
        patches.enter_context(mock.patch.object(module, names[1], expert))
