"""What the training scripts share."""

import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

_REPORTS = 20


def optimize(
    parameters: Iterable[nn.Parameter], losses: Callable[[], Mapping[str, Tensor]], steps: int, peak_rate: float
) -> None:
    """Minimise the sum of the losses, which draw their own batch."""
    trained = list(parameters)
    optimizer = torch.optim.AdamW(trained, betas=(0.9, 0.99), weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, peak_rate, steps, pct_start=0.05, cycle_momentum=False)
    started_s, period, recent = time.monotonic(), max(steps // _REPORTS, 1), []
    for step in range(1, steps + 1):
        terms = losses()
        optimizer.zero_grad()
        torch.stack(list(terms.values())).sum().backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        recent.append([term.item() for term in terms.values()])
        if step % period == 0:
            means = (f"{name} {mean:.4f}" for name, mean in zip(terms, torch.tensor(recent).mean(0), strict=True))
            print(f"{time.monotonic() - started_s:5.0f} s  step {step}  {'  '.join(means)}", flush=True)
            recent.clear()


def export(module: nn.Module, path: Path, inputs: Mapping[str, Tensor], outputs: Sequence[str]) -> None:
    """To ONNX, with the shapes of the example inputs."""
    with warnings.catch_warnings():
        # The older exporter needs no further package, and leaves no paths of this machine in the file.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=list(outputs),
            opset_version=20,
            dynamo=False,
        )
