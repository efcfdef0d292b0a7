"""A toy backend on ONNX's reference evaluator, which is slow and exact. It is the example in docs/extending.md."""

import onnx
from onnx.reference import ReferenceEvaluator

from taktd.engines.backends.base import Backend
from taktd.engines.backends.executor import HostExecutor, LoadedStage


class EvaluatedGraph:
    def __init__(self, path):
        model = onnx.load(path)
        self._evaluator = ReferenceEvaluator(model)
        self.inputs, self.outputs = (
            {value.name: tuple(size.dim_value or None for size in value.type.tensor_type.shape.dim) for value in side}
            for side in (model.graph.input, model.graph.output)
        )

    def run(self, tensors):
        return dict(
            zip(self.outputs, self._evaluator.run(None, {name: tensors[name] for name in self.inputs}), strict=True)
        )


class EvaluatorBackend(Backend):
    name = "evaluator"

    def load(self, stages, folder, plan, progress):
        return HostExecutor([LoadedStage(stage, EvaluatedGraph(folder / stage.file)) for stage in stages], plan)
