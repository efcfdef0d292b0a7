"""OpenVINO as a contender in against_lerobot.py. It needs `pip install openvino nncf` beside taktd.

    openvino_peer.py BUNDLE fp32|int8|int8-dynamic --threads N

It runs the float32 graphs of BUNDLE's GPU variant, which have only standard operators and fixed shapes, with the hint
for latency. `int8` is NNCF's preset for transformers, calibrated on the cases that taktd calibrates on. `int8-dynamic`
is its compression of the weights, with which OpenVINO rounds the activations at run time. What NNCF makes is kept
beside BUNDLE. For each case that a line of input names, it prints the milliseconds and what it found.
"""

import argparse
import itertools
import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import onnx
import openvino

from taktd.engines.backends.executor import HostExecutor, LoadedStage
from taktd.engines.backends.registry import variant_for
from taktd.engines.bundle.manifest import Stage
from taktd.engines.bundle.store import Bundle
from taktd.engines.kinds.base import Model
from taktd.engines.kinds.cases import drift
from taktd.engines.kinds.policy.kind import policy_case
from taktd.engines.kinds.registry import kind_of, open_bundle
from taktd.engines.verify.cases import read_arrays
from taktd.engines.verify.selection import SYNTHETIC_CALIBRATION_CASES

LARGE_BYTES = 10**6


class OpenVinoGraph:
    """One compiled stage, which can keep its inputs for calibration."""

    def __init__(self, path: Path, source: Path, threads: int, keeps_inputs: bool) -> None:
        # On a processor with bfloat16, OpenVINO would take that for float32.
        hints = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
        self._model = openvino.Core().compile_model(path, "CPU", hints)
        graph = onnx.load(source, load_external_data=False).graph  # OpenVINO gives a tensor several names.
        self.inputs, self.outputs = (
            {value.name: tuple(size.dim_value or None for size in value.type.tensor_type.shape.dim) for value in values}
            for values in (graph.input, graph.output)
        )
        self.seen: list[dict[str, np.ndarray]] | None = [] if keeps_inputs else None

    def run(self, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        inputs = {name: tensors[name] for name in self.inputs}
        if self.seen is not None:
            self.seen.append(inputs)
        return dict(zip(self.outputs, self._model(inputs, share_inputs=True).values(), strict=True))


def load(bundle: Bundle, paths: Mapping[Stage, Path], threads: int, keeps_inputs: bool = False) -> Model:
    kind = kind_of(bundle)
    stages = [
        LoadedStage(stage, OpenVinoGraph(path, bundle.folder / stage.file, threads, keeps_inputs))
        for stage, path in paths.items()
    ]
    return kind.model(HostExecutor(stages, kind.plan))


def quantize(
    bundle: Bundle, floats: Mapping[Stage, Path], wanted: Mapping[Stage, Path], mode: str, threads: int
) -> None:
    os.environ["NNCF_CI"] = os.environ["CI"] = "true"  # Or it would send usage statistics.
    import nncf

    seen: dict[Stage, Sequence[dict[str, np.ndarray]]] = {}
    if mode == "int8":
        model = load(bundle, floats, threads, keeps_inputs=True)
        for case in itertools.islice(kind_of(bundle).synthetic_cases(0), SYNTHETIC_CALIBRATION_CASES):
            model.answer(case)
        seen = {loaded.stage: loaded.graph.seen for loaded in model.executor.stages}
    for stage, path in wanted.items():
        graph = openvino.Core().read_model(floats[stage])
        if mode == "int8":
            # OpenVINO 2026.5 cannot compile the prefix once NNCF has quantized its attention, 0.3% of the arithmetic.
            products = (node for node in graph.get_ops() if node.get_type_name() == "MatMul" and stage.name == "prefix")
            attention = [node.friendly_name for node in products if len(node.get_input_partial_shape(1)) > 2]
            options = {"model_type": nncf.ModelType.TRANSFORMER, "subset_size": len(seen[stage])}
            graph = nncf.quantize(
                graph, nncf.Dataset(seen[stage]), ignored_scope=nncf.IgnoredScope(attention), **options
            )
        else:
            graph = nncf.compress_weights(graph, mode=nncf.CompressWeightsMode.INT8_ASYM)
        openvino.save_model(graph, path, compress_to_fp16=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("mode", choices=["fp32", "int8", "int8-dynamic"])
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    bundle, mode = open_bundle(arguments.bundle), arguments.mode
    paths = {stage: bundle.folder / stage.file for stage in variant_for(bundle, "tensorrt").stages}
    if mode != "fp32":
        folder = bundle.folder.with_name(f"openvino-{mode}")
        quantized = {stage: folder / f"{stage.name}.xml" for stage in paths if stage.weight_bytes > LARGE_BYTES}
        if missing := {stage: path for stage, path in quantized.items() if not path.exists()}:
            with redirect_stdout(sys.stderr):
                quantize(bundle, paths, missing, mode, arguments.threads)
        paths |= quantized
    model = load(bundle, paths, arguments.threads)
    for line in sys.stdin:
        case = policy_case(line, read_arrays(Path(line.removesuffix("\n"))))
        started_s = time.perf_counter()
        found = model.answer(case)
        elapsed_ms = 1e3 * (time.perf_counter() - started_s)
        results = {"action": found["action"].tolist(), "latent_drift": drift(case, "value_cache", found["value_cache"])}
        print(elapsed_ms, json.dumps(results), flush=True)


if __name__ == "__main__":
    main()
