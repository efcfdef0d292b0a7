"""A kind of model and a backend are each added to a copy of taktd as one file and one line, and then served."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zmq

from support import DATA, ROOT, read_policy_case, taktd
from support.model import toy_latent
from taktd.engines.builtin import SIM_POLICY
from taktd.robots import Client
from taktd.robots.wire import Message
from taktd.runtime.launch import launch_daemon

KIND = "kinds", "toy_kind.py", "_LOCATIONS = [", '"taktd.engines.kinds.toy_kind:TintKind",'
BACKEND = (
    "backends",
    "toy_backend.py",
    "BACKENDS = {",
    '"evaluator": BackendEntry("taktd.engines.backends.toy_backend:EvaluatorBackend", graphs_for="cuda"),',
)
MIX = np.random.default_rng(0).uniform(0.5, 1, (48, 16)).astype(np.float32)

# What a family does: it turns a checkpoint into a recipe. Serving needs none.
CONVERT = """
import sys
import numpy as np
import onnx_ir as ir
from taktd.engines.families import FAMILIES
from taktd.engines.families.blocks.layers import affine
from taktd.engines.families.recipe import Recipe, StageRecipe
from taktd.engines.graph.builder import Graph
from taktd.engines.kinds.toy_kind import TintSpec
from taktd.runtime.cli import main

def read(repository, hints):
    def build(portable):
        graph = Graph.new("look", portable=portable)
        frame = graph.op("Cast", graph.input("frame", [4, 4, 3], ir.DataType.UINT8), to=ir.DataType.FLOAT)
        mixed = affine(graph, graph.reshape(frame, 1, 1, 48), np.load(repository.folder / "mix.npy").T)
        graph.output("tint", graph.reshape(mixed, 16), [16])
        return graph

    spec = TintSpec(frame={"size": {"height": 4, "width": 4}, "resize": "exact"})
    return Recipe("tinter", spec, [StageRecipe("look", "look", build)], None)

FAMILIES["tinter"] = read
main()
"""


def taktd_with(folder, *additions):
    """The environment in which `taktd` is a copy with those files, and with a line for each in its registry."""
    package = shutil.copytree(
        ROOT / ".pkg/taktd", folder / "taktd", copy_function=os.symlink, ignore=shutil.ignore_patterns("__pycache__")
    )
    for part, file, table, line in additions:
        shutil.copy(Path(__file__).with_name(file), package / "engines" / part)
        registry = package / "engines" / part / "registry.py"
        text = registry.read_text()
        registry.unlink()
        registry.write_text(text.replace(f"\n{table}\n", f"\n{table}\n    {line}\n"))
    return os.environ | {"PYTHONPATH": str(folder)}


def ask(endpoint, header, **arrays):
    request = Message({"id": 1} | header)
    request.header |= {name: request.attach(name, array) for name, array in arrays.items()}
    with zmq.Context() as context, context.socket(zmq.REQ) as socket:
        socket.rcvtimeo, socket.linger = 30_000, 0
        socket.connect(endpoint)
        socket.send_multipart(request.encode())
        return Message.decode(socket.recv_multipart())


@pytest.mark.parametrize(("precision", "backend", "rtol"), [("int8", "cpu", 0.02), ("fp32", "evaluator", 1e-5)])
def test_a_new_kind_is_converted_verified_and_served(tmp_path, precision, backend, rtol):
    environment, bundle = taktd_with(tmp_path / "copy", KIND, *[BACKEND] * (backend != "cpu")), tmp_path / "bundle"
    (tmp_path / "config.json").write_text('{"type": "tinter"}')
    np.save(tmp_path / "mix.npy", MIX)
    arguments = ["convert", tmp_path, bundle, "--precision", precision, "--no-timing", "--no-compile"]
    subprocess.run([sys.executable, "-c", CONVERT, *arguments], env=environment, check=True)
    verified = json.loads(taktd("verify", bundle, "--backend", backend, "--json", env=environment).stdout)
    assert verified["passed"] and verified["tint_error"] < rtol

    frame = np.random.default_rng(1).integers(0, 256, (4, 4, 3), np.uint8)
    with launch_daemon([str(bundle), "--backend", backend], environment=environment) as daemon:
        reply = ask(daemon.endpoint, {"op": "look"}, frame=frame)
        np.testing.assert_allclose(reply.value("tint", reply.header["tint"]), frame.ravel() @ MIX, rtol)
        assert ask(daemon.endpoint, {"op": "look"}, frame=frame[:2]).header["error"]["code"] == "invalid_observation"
        assert ask(daemon.endpoint, {"op": "look"}).header["error"]["code"] == "bad_message"
        with Client(daemon.endpoint) as client:
            (health,) = client.health()["models"]
    assert (health["kind"], health["backend"], health["answered"]) == ("tint", backend, 1)
    assert "expected one of 'policy', 'segmentation', 'world', got 'tint'" in taktd("inspect", bundle).stderr


def test_a_new_backend_serves_bundles_that_were_written_before_it(tmp_path):
    bundles = [SIM_POLICY["fp32"], DATA / "bundle_v3/world"]
    case, frame = read_policy_case(bundles[0] / "cases/0.npz"), np.full((4, 4, 3), 51, np.uint8)
    arguments, environment = [*map(str, bundles), "--backend", "evaluator"], taktd_with(tmp_path, BACKEND)
    with launch_daemon(arguments, environment=environment) as daemon, Client(daemon.endpoint, 60) as client:
        assert {model["backend"] for model in client.health()["models"]} == {"evaluator"}
        actions = client.predict(case.inputs, noise=case.arguments["noise"]).actions
        latent = client.encode({"observation.images.top": frame}).latent
    np.testing.assert_allclose(actions, case.answers["action"], atol=1e-4)  # PyTorch's, from training.
    np.testing.assert_allclose(latent, toy_latent(frame), atol=1e-5)
