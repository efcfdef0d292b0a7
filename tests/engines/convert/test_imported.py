"""Engines that users already have. Expected values come from ONNX's reference evaluator, with numpy around it."""

import json
import re
import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.helper import make_node as node
from onnx.reference import ReferenceEvaluator

from doubles.gpu import ADA, ORIN
from support import STATE, TOP, WRIST, load
from support.gpu import TOY_MANIFEST, TOY_OBSERVATION, loaded_on, save_onnx, toy_onnx
from taktd.engines.backends.cpu import CpuBackend, EmulatingBackend
from taktd.engines.backends.tensorrt.plan_cache import cache_folder, read_entry
from taktd.engines.convert.imported.draft import write_draft
from taktd.engines.convert.options import ConvertOptions
from taktd.engines.convert.pipeline import convert
from taktd.engines.errors import BackendError, BundleError, CheckpointError, FormatError, InputError
from taktd.engines.kinds.policy.solver import Prefix
from taktd.engines.verify.loaded import load_bundle
from taktd.engines.verify.run import verify_bundle

MEAN, STD = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.3, 0.4])
ANSWERS = {
    "inputs.pixel_values": {"cameras": [WRIST, TOP], "resize": "exact", "mean": MEAN.tolist(), "std": STD.tolist()},
    "inputs.state": {"size": 3, "mean": [1, 2, 3], "std": 2},
    "inputs.input_ids": {"shape": [1, 4], "tokenizer": "words.json", "pad_id": 3},
    "inputs.attention_mask": {"shape": [1, 4]},
    "inputs.noise": {"law": "uniform"},
    "outputs.actions": {"size": 3, "mean": 10, "std": [1, 2, 4], "fps": 30, "space": "absolute"},
}


@pytest.fixture
def exported(tmp_path):
    """A policy with Q/DQ nodes where NVIDIA's Model Optimizer puts them, a free batch axis and a text length."""
    rng = np.random.default_rng(0)
    nodes = [
        node("Flatten", ["pixel_values"], ["seen"]),
        node("Cast", ["attention_mask"], ["mask"], to=TensorProto.FLOAT),
        node("Gather", ["table", "input_ids"], ["words"]),
        node("Concat", ["seen", "state", "words", "mask"], ["features"], axis=1),
        node("QuantizeLinear", ["features", "step", "zero"], ["q"]),
        node("DequantizeLinear", ["q", "step", "zero"], ["x"]),
        node("QuantizeLinear", ["weight", "steps", "zeros"], ["wq"], axis=1),
        node("DequantizeLinear", ["wq", "steps", "zeros"], ["w"], axis=1),
        node("MatMul", ["x", "w"], ["flat"]),
        node("Reshape", ["flat", "chunk"], ["drift"]),
        node("Add", ["drift", "noise"], ["actions"]),
    ]
    inputs = {
        "pixel_values": (TensorProto.FLOAT, ["batch", 2, 3, 4, 6]),
        "state": (TensorProto.FLOAT, ["batch", 4]),
        "input_ids": (TensorProto.INT32, ["batch", "tokens"]),
        "attention_mask": (TensorProto.BOOL, ["batch", "tokens"]),
        "noise": (TensorProto.FLOAT, ["batch", 5, 4]),
    }
    outputs = {"features": (TensorProto.FLOAT, ["batch", 156]), "actions": (TensorProto.FLOAT, ["batch", 5, 4])}
    constants = {
        "table": np.float32([0.5, 1, -1, 2]),
        "weight": rng.normal(0, 0.1, (156, 20)).astype(np.float32),
        "chunk": np.array([-1, 5, 4]),
        **{"step": np.float32(0.0301), "zero": np.int8(0)},
        **{"steps": rng.uniform(0.003, 0.004, 20).astype(np.float32), "zeros": np.zeros(20, np.int8)},
    }
    words = {"type": "WordLevel", "vocab": {"[UNK]": 0, "open": 1, "door": 2}, "unk_token": "[UNK]"}
    unset = dict.fromkeys(("truncation", "padding", "normalizer", "post_processor", "decoder"))
    tokenizer = unset | {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": words}
    (tmp_path / "words.json").write_text(json.dumps(tokenizer))
    return save_onnx(tmp_path / "policy.onnx", nodes, inputs, outputs, constants, external=True)


def filled_in(model, answers=ANSWERS):
    """The draft, with a user's edits."""
    write_draft(model, path := model.with_suffix(".toml"))
    sections = path.read_text().split("\n\n")
    for index, section in enumerate(sections):
        for key, value in answers.get(re.sub(r'["\[\]]', "", section.split("\n")[0]) if index else "", {}).items():
            sections[index] = re.sub(rf"(?m)^{key} = .*", f"{key} = {json.dumps(value)}", sections[index])
    path.write_text("\n\n".join(sections))
    return path


def training_case(model, seed=0):
    rng = np.random.default_rng(seed)
    frames, state = rng.integers(0, 256, (2, 4, 6, 3), np.uint8), rng.normal(size=3).astype(np.float32)
    noise = rng.uniform(-1, 1, (5, 4)).astype(np.float32)
    feeds = {
        "pixel_values": np.float32((frames / 255 - MEAN) / STD).transpose(0, 3, 1, 2)[None],
        "state": np.float32([[*(state - [1, 2, 3]) / 2, 0]]),
        "input_ids": np.int32([[1, 2, 3, 3]]),
        "attention_mask": np.array([[True, True, False, False]]),
        "noise": noise[None],
    }
    actions = ReferenceEvaluator(onnx.load(model)).run(["actions"], feeds)[0][0, :, :3] * [1, 2, 4] + 10
    return {TOP: frames[1], WRIST: frames[0], STATE: state, "task": "open door"}, noise, actions


def test_a_draft_is_refused_until_what_the_file_cannot_tell_is_filled_in(exported, tmp_path):
    with pytest.raises(CheckpointError, match=r"fill in each.*inputs\.pixel_values\.resize.*inputs\.input_ids\.shape"):
        convert(filled_in(exported, {}), tmp_path / "bundle")
    assert 'precision = "int8"' in exported.with_suffix(".toml").read_text()
    with pytest.raises(CheckpointError, match="exists, and is left alone"):
        write_draft(exported, exported.with_suffix(".toml"))


def test_a_q_dq_file_gives_its_training_answers_emulated_and_on_tensorrt(gpu, exported, tmp_path):
    bundle, _ = convert(filled_in(exported), tmp_path / "bundle")
    assert bundle.manifest.variants[0].backends == ["tensorrt", "emulation"]
    assert "nothing has shown that the manifest matches training" in bundle.manifest.notes[-1]
    observation, noise, expected = training_case(exported)
    with loaded_on("tensorrt", bundle.folder) as on_gpu:
        for loaded in (on_gpu, load_bundle(bundle, EmulatingBackend())):
            np.testing.assert_allclose(loaded.model.predict(observation, noise).actions, expected, atol=1e-4)
        guided = on_gpu.model.predict(observation, noise, Prefix(np.zeros((2, 3)), delay_rows=2)).actions
        np.testing.assert_allclose(guided, [[0] * 3, [0] * 3, *expected[2:]], atol=1e-4)
        with pytest.raises(InputError, match="expected a frame of 4x6, got 8x12"):
            on_gpu.model.predict(observation | {TOP: np.zeros((8, 12, 3), np.uint8)})


def test_cases_catch_a_manifest_that_differs_from_training(exported, tmp_path):
    observation, noise, actions = training_case(exported)
    (cases := tmp_path / "cases").mkdir()
    np.savez(cases / "0.npz", **observation, noise=noise, action=actions)
    manifest = filled_in(exported)
    assert (
        convert(manifest, tmp_path / "right", ConvertOptions(cases=cases))[0].manifest.cases[0].answers_from == "given"
    )
    manifest.write_text(manifest.read_text().replace(json.dumps([WRIST, TOP]), json.dumps([TOP, WRIST])))
    with pytest.raises(CheckpointError, match=r"does not give the answers.*order of the cameras"):
        convert(manifest, tmp_path / "wrong", ConvertOptions(cases=cases))
    assert not (tmp_path / "wrong").exists()


def test_a_model_without_noise_is_held_to_cases_without_noise(tmp_path):
    manifest, cases = toy_onnx(tmp_path).with_suffix(".toml"), tmp_path / "cases"
    cases.mkdir()
    np.savez(cases / "0.npz", **TOY_OBSERVATION, action=np.ones((1, 2)))
    bundle, _ = convert(manifest, tmp_path / "bundle", ConvertOptions(cases=cases))
    np.savez(cases / "0.npz", **TOY_OBSERVATION, action=np.full((1, 2), 6.0))
    assert verify_bundle(bundle.folder, CpuBackend(), cases).report.figures["action_max_sigma"] == 5
    with pytest.raises(CheckpointError, match="does not give the answers"):
        convert(manifest, tmp_path / "wrong", ConvertOptions(cases=cases))
    np.savez(cases / "0.npz", **TOY_OBSERVATION, actions=np.ones((1, 2)))
    with pytest.raises(CheckpointError, match="lack 'action'"):
        convert(manifest, tmp_path / "wrong", ConvertOptions(cases=cases))


def test_the_draft_does_not_guess_between_outputs_and_scalars_have_a_place(tmp_path):
    nodes = [node("Mul", ["state", "gain"], ["action_mean"]), node("ReduceSum", ["state"], ["action_sum"], keepdims=0)]
    shapes = {"image": [1, 3, 4, 4], "state": [1, 32], "gain": []}, {"action_sum": [], "action_mean": [1, 32]}
    sides = [{name: (TensorProto.FLOAT, shape) for name, shape in side.items()} for side in shapes]
    write_draft(save_onnx(tmp_path / "toy.onnx", nodes, *sides), manifest := tmp_path / "toy.toml")
    assert manifest.read_text().count('kind = "?"') == 3
    extra = '[inputs.gain]\nkind = "constant"\nshape = []\nvalue = 3\n[outputs.action_sum]\nkind = "unused"\nshape = []'
    manifest.write_text(TOY_MANIFEST.replace("outputs.actions", "outputs.action_mean") + extra)
    policy = load(convert(manifest, tmp_path / "bundle")[0]).model
    assert policy.predict(TOY_OBSERVATION).actions.tolist() == [[3, 3]]

    nodes[0] = node("RandomNormalLike", ["state"], ["action_mean"])
    save_onnx(tmp_path / "toy.onnx", nodes, *sides)
    with pytest.raises(CheckpointError, match="draws its own noise"):
        convert(manifest, tmp_path / "random")


def test_bytes_in_channels_last_order_reach_the_model_unchanged(tmp_path):
    nodes = [node("Cast", ["frame"], ["levels"], to=TensorProto.FLOAT), node("Reshape", ["levels", "rows"], ["out"])]
    inputs = {"frame": (TensorProto.UINT8, [1, 16, 16, 3]), "joints": (TensorProto.FLOAT16, [1, 2])}
    model = save_onnx(tmp_path / "m.onnx", nodes, inputs, {"out": (TensorProto.FLOAT, [256, 3])}, {"rows": [256, 3]})
    raw = {"mean": 0, "std": 1, "fps": 30, "space": "absolute"}
    manifest = filled_in(model, {"inputs.frame": {"resize": "exact"}, "inputs.joints": raw, "outputs.out": raw})
    frame = (np.arange(768) % 256).astype(np.uint8).reshape(16, 16, 3)
    policy = load(convert(manifest, tmp_path / "bundle")[0]).model
    prediction = policy.predict({"observation.images.frame": frame, STATE: np.zeros(2), "task": "unread"})
    np.testing.assert_array_equal(prediction.actions, frame.reshape(256, 3))
    assert prediction.warnings == ["ignored 'task', which the model does not read"]


@pytest.mark.parametrize(
    ("encoding", "line_end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\n"), ("utf-8", "\r")]
)
def test_a_manifest_saved_another_way_gives_the_same_bundle(tmp_path, encoding, line_end):
    manifest = toy_onnx(tmp_path).with_suffix(".toml")
    expected = convert(manifest, tmp_path / "plain")[0].manifest.spec
    manifest.write_bytes(TOY_MANIFEST.replace("\n", line_end).encode(encoding))
    assert convert(manifest, tmp_path / "other")[0].manifest.spec == expected


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ("format_version = 1", "format_version = 2", "Upgrade taktd"),
        ('"toy.onnx"', '"gone.onnx"', "gone.onnx is not a file"),
        ('"toy.onnx"', '"toy.toml"', "ends in .onnx"),
        ('"fp32"', '"int8"', "but toy.onnx is fp32"),
        ("inputs.image", "inputs.picture", "has the inputs 'image', 'state', not 'picture'"),
        ("[1, 3, 4, 4]", "[1, 3, 8, 8]", r"has the shape \[1, 3, 4, 4\]"),
        ("channels_first", "channels_last", "not that of 1 channels_last RGB images"),
        ('["observation.images.top"]', '["observation.state"]', "a name of its own"),
        ('"stretch"', '"crop"', "resize: Input should be"),
        ('"stretch"', '"stretch"\nflip = true', "does not know the field"),
        ('"stretch"\nmean = 0', '"stretch"\nmean = [0, 0]', "or 3 of each"),
        ('"stretch"\nmean = 0\nstd = 1', '"stretch"\nmean = 0\nstd = 0', "greater than 0"),
        ('state"\nsize = 2', 'state"\nsize = 33', "more than its shape"),
        ("32]\nsize = 2", '32]\nsize = 2\njoints = ["a"]', "names has 1 entries, expected 2"),
        ("32]\nsize = 2", "32]\nsize = 2\nexecute_rows = 2", "more than the chunk's 1 rows"),
        ("32]\nsize = 2", "32]\nsize = 2\nfps = true", "fps: Input should be a valid number"),
        ('"stretch"\nmean = 0', '"stretch"\nmean = [123, 116, 103]', "divide yours by 255"),
        ('"observation.state"', '"action"', "a name of its own"),
        ("[outputs.actions]", "[outputs.actions", "not valid TOML"),
    ],
)
def test_a_wrong_manifest_is_refused_by_its_cause(tmp_path, old, new, phrase):
    manifest = toy_onnx(tmp_path).with_suffix(".toml")
    manifest.write_text(TOY_MANIFEST.replace(old, new))
    with pytest.raises(CheckpointError, match=phrase):
        convert(manifest, tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()


def test_files_that_cannot_be_read_or_that_tensorrt_would_refuse(exported, tmp_path):
    manifest, model = filled_in(exported), onnx.load(exported)
    next(tensor for tensor in model.graph.initializer if tensor.name == "zero").raw_data = b"\x05"
    onnx.save(model, exported)
    with pytest.raises(CheckpointError, match=r"zero point.*Model Optimizer"):
        convert(manifest, tmp_path / "bundle")
    toy_onnx(tmp_path).with_suffix(".data").unlink()
    for name, content in (("toy.onnx", None), ("junk.onnx", b"\xff" * 99), ("empty.onnx", b"")):
        if content is not None:
            (tmp_path / name).write_bytes(content)
        with pytest.raises(CheckpointError, match=name):
            write_draft(tmp_path / name, tmp_path / "draft.toml")


@pytest.fixture
def plan(gpu, tmp_path):
    """A desktop's plan of y = 2x, with its manifest."""
    gpu.set(**ADA)
    manifest = toy_onnx(tmp_path / "desktop", gain=2).with_suffix(".toml")
    with loaded_on("tensorrt", convert(manifest, tmp_path / "source")[0].folder):
        plans = (bytes(read_entry(path)) for path in cache_folder().glob("*.plan"))
        (tmp_path / "toy.engine").write_bytes(next(plan for plan in plans if b"MatMul" in plan))
    shutil.rmtree(cache_folder())
    (tmp_path / "toy.toml").write_text(TOY_MANIFEST.replace("toy.onnx", "toy.engine"))
    return tmp_path / "toy.engine"


def test_a_plan_becomes_a_bundle(plan, tmp_path):
    write_draft(plan, tmp_path / "draft.toml")
    assert re.search(
        r'precision = "\?".*inputs."image".*\[1, 3, 4, 4\]', (tmp_path / "draft.toml").read_text(), re.DOTALL
    )
    bundle, _ = convert(plan.with_suffix(".toml"), tmp_path / "bundle")
    with loaded_on("tensorrt", bundle.folder) as loaded:
        assert loaded.self_test().passed
        assert loaded.model.predict(TOY_OBSERVATION).actions.tolist() == [[2, 2]]
    with pytest.raises(BundleError, match="no variant for the cpu backend"):
        load(bundle)


@pytest.mark.parametrize(
    ("host", "phrase"),
    [({**ORIN, "tensorrt": ADA["tensorrt"]}, r"Orin \(sm_87"), ({"tensorrt": "10.3.0"}, "TensorRT 10.3.0")],
)
def test_f23_a_plan_for_another_host_is_refused_before_it_is_deserialised(gpu, plan, tmp_path, host, phrase):
    bundle, _ = convert(plan.with_suffix(".toml"), tmp_path / "bundle")
    gpu.set(**host)
    gpu.calls.clear()
    with (
        pytest.raises(FormatError, match=rf"sm_89.*11\.4.*this is.*{phrase}.*trtexec --onnx"),
        loaded_on("tensorrt", bundle.folder),
    ):
        pass
    assert gpu.calls["deserialize"] == 0
    with pytest.raises(
        FormatError, match=r"does not load on.*(expecting compute 8.7 got compute 8.9|this version).*trtexec"
    ):
        write_draft(plan, tmp_path / "draft.toml")


@pytest.mark.parametrize(
    ("change", "phrase"),
    [('"format": "CHW32"', "vectorised"), ('"is_shape": true', "is a shape"), ('"dtype": "BF16"', "BF16")],
)
def test_a_plan_with_tensors_that_cannot_be_fed_is_refused(plan, tmp_path, change, phrase):
    plan.write_bytes(plan.read_bytes().replace(b'"FLOAT"}', b'"FLOAT", ' + change.encode() + b"}", 1))
    with pytest.raises(BundleError, match=f"'image'.*{phrase}"):
        write_draft(plan, tmp_path / "draft.toml")


def test_a_plan_needs_a_gpu(tmp_path):
    (tmp_path / "policy.plan").write_bytes(b"plan")
    with pytest.raises(BackendError, match="opens only on the kind of GPU"):
        write_draft(tmp_path / "policy.plan", tmp_path / "draft.toml")
