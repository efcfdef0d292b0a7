"""Writes encoder.onnx and step.onnx into a folder: a tiny flow policy that stands for your own export.

The encoder's context is the state plus the picture's mean level. The flow leads any noise straight to it.
"""

import sys
from pathlib import Path

import onnx
import onnx.parser

GRAPHS = """
encoder (float[1, 3, 32, 32] image, float[1, 2] state) => (float[1, 2] goal) {
    level = ReduceMean<keepdims = 0>(image)
    goal = Add(state, level)
}

step (float[1, 8, 2] x, float[1] t, float[1, 2] context) => (float[1, 8, 2] velocity) {
    away = Sub(x, context)
    velocity = Div(away, t)
}
"""

for text in GRAPHS.strip().split("\n\n"):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]>\n{text}')
    onnx.save(model, Path(sys.argv[1], f"{model.graph.name}.onnx"))
