"""A real ONNX policy whose answers are arithmetic, for tests and benchmarks of the daemon around it.

Every row is state + offset + 0.001 * noise + 0.001 * the frame's mean level, with levels from 0 to 1.
A first joint above LOOPS_FROM makes it loop a thousand times for each unit more, so it can be made slow, or hang.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from taktd.engines.convert.options import ConvertOptions
from taktd.engines.convert.pipeline import convert
from taktd.robots import Joint, Limits

CAMERA, STATE = "observation.images.top", "observation.state"
ROWS, JOINTS = 50, ("pan", "lift")
LOOPS_FROM = 1e6
LIMITS = Limits([Joint(name, low=-100, high=100, max_speed=1e3, max_acceleration=1e6) for name in JOINTS])

_GRAPH = """
<ir_version: 10, opset_import: ["" : 19]>
echo (float[1, 3, 4, 4] image, float[1, 2] state, float[1, {rows}, 2] noise) => (float[1, {rows}, 2] actions)
<float offset = {{{offset}}}, float small = {{0.001}}, float start = {{{start}}}, float many = {{1000}},
 int64 first = {{0}}, int64[1] flat = {{-1}}, bool go = {{1}}>
{{
    joints = Reshape(state, flat)
    pan = Gather(joints, first)
    beyond = Sub(pan, start)
    positive = Relu(beyond)
    scaled = Mul(positive, many)
    trips = Cast<to = 7>(scaled)
    kept = Loop(trips, go, state) <body = idle (int64 n, bool going, float[1, 2] old) => (bool on, float[1, 2] new) {{
        on = Identity(going)
        new = Identity(old)
    }}>
    level = ReduceMean<keepdims = 0>(image)
    seen = Add(noise, level)
    wobble = Mul(seen, small)
    moved = Add(kept, offset)
    actions = Add(wobble, moved)
}}
"""
_MANIFEST = """
format_version = 1
file = "echo.onnx"
precision = "fp32"
inputs.noise = {{ kind = "noise", shape = [1, {rows}, 2], law = "normal" }}
inputs.state = {{ kind = "state", name = "{state}", shape = [1, 2], size = 2, mean = 0, std = 1, joints = {joints} }}

[inputs.image]
kind = "image"
shape = [1, 3, 4, 4]
cameras = ["{camera}"]
layout = "channels_first"
resize = "stretch"
mean = 0
std = 1

[outputs.actions]
kind = "actions"
shape = [1, {rows}, 2]
size = 2
mean = 0
std = 1
joints = {joints}
fps = 50
space = "absolute"
"""


def echo_policy(bundle: Path, offset: float = 0.0, joints: tuple[str, str] = JOINTS, rows: int = ROWS) -> Path:
    with tempfile.TemporaryDirectory() as scratch:
        graph = _GRAPH.format(rows=rows, offset=float(offset), start=LOOPS_FROM)
        onnx.save(onnx.parser.parse_model(graph), Path(scratch, "echo.onnx"))
        manifest = Path(scratch, "echo.toml")
        manifest.write_text(_MANIFEST.format(rows=rows, state=STATE, camera=CAMERA, joints=list(joints)))
        return convert(manifest, bundle, ConvertOptions(replace=True))[0].folder


def observation(pan: float = 0.0, lift: float = 0.0) -> dict[str, np.ndarray]:
    return {CAMERA: np.zeros((8, 8, 3), np.uint8), STATE: np.array([pan, lift], np.float32)}
