"""Each native kernel against NumPy in float64, for each instruction set that this processor has."""

import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

from support import ROOT
from support.native import FOLDER_VARIABLE, LIBRARIES, needs_kernels, with_each_library
from taktd.engines.backends.native.library import Activation, Norm, WeightShape, aligned_bytes

pytestmark = needs_kernels

LOWEST = np.finfo(np.float32).min
# Around a vector, a block, a group of rows, and a span of keys.
EDGES = st.sampled_from([1, 2, 3, 5, 7, 8, 9, 12, 13, 15, 16, 17, 31, 32, 33, 48, 50, 65, 72, 193, 255, 257])
SEEDS = st.integers(0, 2**32 - 1)
ACTIVATIONS = {
    Activation.NONE: lambda x: x,
    Activation.RELU: lambda x: np.maximum(x, 0),
    Activation.SILU: lambda x: x * (1 + np.tanh(x / 2)) / 2,
    Activation.TANH_GELU: lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
    Activation.ERF_GELU: lambda x: x * (1 + np.vectorize(math.erf)(x / np.sqrt(2))) / 2,
}


def call(library, operator, inputs, outputs=1, threads=2, **attributes):
    """`inputs` has None for one that is left out."""
    feeds = {name: x if x.dtype == np.uint8 else x.astype(np.float32) for name, x in inputs.items() if x is not None}
    results = [f"y{index}" for index in range(outputs)]
    node = helper.make_node(
        operator, [name * (name in feeds) for name in inputs], results, domain="taktd", **attributes
    )
    graph = helper.make_graph(
        [node],
        "kernel",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), None)
            for name, x in feeds.items()
        ],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in results],
    )
    model = helper.make_model(
        graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("taktd", 1)]
    )
    options = onnxruntime.SessionOptions()
    # An arena would hide a write beyond an output from AddressSanitizer.
    options.intra_op_num_threads, options.enable_cpu_mem_arena, options.log_severity_level = threads, False, 4
    options.register_custom_ops_library(str(library.path))
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(None, feeds)


def product(
    library, x, levels, *, scale=1, bias=0, widths=None, is_gated=False, vectors=(None,) * 3, residual=None, **options
):
    shape = WeightShape(len(levels), widths or [levels.shape[1] // (1 + is_gated)], is_gated)
    packed = aligned_bytes(library.packed_bytes(shape))
    scale, bias = (np.full(shape.columns, each, np.float32) for each in (scale, bias))
    assert library.pack(shape, np.ascontiguousarray(levels, np.int8), scale, bias, packed)
    inputs = {
        "x": x,
        "weights": packed,
        **dict(zip(("gain", "shift", "smoothing"), vectors, strict=True)),
        "residual": residual,
    }
    attributes = {"offset_bytes": 0, "norm": 0, "epsilon": 1e-5, "rotates": 0, "activation": 0} | options
    attributes |= {"input_width": shape.inputs, "widths": shape.widths, "is_gated": is_gated}
    return np.concatenate(call(library, "NativeProduct", inputs, len(shape.widths), **attributes), axis=-1)


def attention(library, query, key, value, heads, key_heads=None, mask=None, in_integers=False, **options):
    inputs = {"query": query, "key": key, "value": value, "mask": mask}
    options |= {"heads": heads, "key_heads": key_heads or heads, "in_integers": in_integers}
    return call(library, "NativeAttention", inputs, **options)[0]


def attention_in_numpy(query, key, value, heads, key_heads=None, mask=None):
    width = query.shape[2] // heads
    query, key, value = (x.reshape(*x.shape[:2], -1, width).swapaxes(1, 2) for x in (query, key, value))
    key, value = (x.repeat(heads // (key_heads or heads), axis=1) for x in (key, value))
    scores = query @ key.swapaxes(2, 3) / np.sqrt(width) + (0 if mask is None else mask)
    weights = np.exp(scores - scores.max(axis=3, keepdims=True))
    return (weights / weights.sum(axis=3, keepdims=True) @ value).swapaxes(1, 2).reshape(len(query), -1, heads * width)


def rounding_bound(x, levels):
    """Half a step for each input. A step is a 127th of the row's peak, or what keeps 16 products within 16 bits."""
    room = 0.99 * 32767 / (4 * max(np.abs(levels).max(), 1)) - 2
    return np.abs(x).max(axis=-1, keepdims=True) * max(1 / 127, 4 / room) / 2 * np.abs(levels).sum(axis=0)


@with_each_library
@settings(max_examples=60)
@given(EDGES, EDGES, st.lists(EDGES, min_size=1, max_size=4), st.sampled_from([1e-15, 1, 1e25]), SEEDS)
def test_a_product_of_any_shape_and_size_errs_only_by_its_rounding(library, rows, inputs, widths, size, seed):
    rng = np.random.default_rng(seed)
    x, levels = size * rng.standard_normal((1, rows, inputs)), rng.integers(-64, 65, (inputs, sum(widths)))
    scale = rng.uniform(0.5, 2, sum(widths))
    error = np.abs(product(library, x, levels, scale=scale, widths=widths) / scale - x @ levels)
    assert (error <= 1.001 * rounding_bound(x, levels)).all()
    assert error.size < 100 or np.linalg.norm(error) < 0.015 * np.linalg.norm(x @ levels)


@with_each_library
@settings(max_examples=60)
@given(EDGES, EDGES, EDGES, st.sampled_from(Norm), st.sampled_from(Activation), st.tuples(*[st.booleans()] * 4), SEEDS)
def test_the_steps_before_and_after_a_product(library, rows, inputs, width, norm, activation, choices, seed):
    rng, (smooths, rotates, is_gated, adds) = np.random.default_rng(seed), choices
    inputs = -(-inputs // 16) * 16 if rotates else inputs + 2
    x, levels = 1 + 3 * rng.standard_normal((2, rows, inputs)), rng.integers(-64, 65, (inputs, width * (1 + is_gated)))
    gain, shift, smoothing = rng.uniform(0.5, 2, (3, inputs))
    vectors = gain if norm else None, shift if norm == Norm.LAYER else None, smoothing if smooths else None
    scale, bias = 0.01 / np.sqrt(inputs), rng.standard_normal(levels.shape[1])
    residual = rng.standard_normal((2, rows, width)) if adds else None

    seen = x - x.mean(axis=2, keepdims=True) * (norm == Norm.LAYER)
    if norm:
        seen = seen / np.sqrt(np.mean(seen**2, axis=2, keepdims=True) + 0.5) * gain + shift * (norm == Norm.LAYER)
    seen = seen * (smoothing if smooths else 1)
    if rotates:
        seen = (seen.reshape(-1, 16) @ np.kron(0.5 - np.eye(4), 0.5 - np.eye(4))).reshape(x.shape)
    y = seen @ levels * scale + bias
    # An input's rounding has a deviation of 0.29 steps, and 16-bit sums can make a step about twice as coarse.
    noise = 0.29 * 2 * np.abs(seen).max() / 127 * np.sqrt(inputs) * 64 * scale
    expected = ACTIVATIONS[activation](y[..., :width]) * (y[..., width:] if is_gated else 1) + (residual if adds else 0)
    options = {"norm": norm, "epsilon": 0.5, "rotates": rotates, "activation": activation, "is_gated": is_gated}
    found = product(library, x, levels, scale=scale, bias=bias, vectors=vectors, residual=residual, **options)
    np.testing.assert_allclose(found, expected, rtol=0, atol=3 * noise * (1 + is_gated * np.abs(y).max()))


@with_each_library
@pytest.mark.parametrize("pair", [(64, 64), (-64, -64), (127, -127), (127, 1), (-128, 0), (-128, 127)])
@pytest.mark.parametrize("inputs", [32, 100, 65536])
def test_no_sum_overflows_even_with_inputs_that_line_up_with_the_largest_weights(library, pair, inputs):
    levels = np.tile(pair, inputs // 2)[:, None] * np.array([1, 0, 1])
    x = np.array([sign * row for row in (levels[:, 0], np.sign(levels[:, 0])) for sign in (1.0, -1.0)])
    # At the coarsest an input is 15 levels, so it is off by a thirtieth. An overflow would be off by more than all.
    np.testing.assert_allclose(product(library, x, levels), x @ levels, rtol=1 / 30)


@with_each_library
@pytest.mark.parametrize("pair", [(65, 64), (-128, -1), (127, 127)])
def test_weights_that_could_saturate_are_refused_without_vnni(library, pair):
    levels, shape, ones = np.zeros((70, 19), np.int8), WeightShape(70, [19]), np.ones(19, np.float32)
    levels[68:, 18] = pair
    assert library.pack(shape, levels, ones, ones, aligned_bytes(library.packed_bytes(shape))) == (
        "vnni" in library.instruction_set
    )


@with_each_library
@pytest.mark.parametrize("activation", Activation)
def test_an_activation_is_right_over_all_of_float32(library, activation):
    x = np.concatenate([np.linspace(-30, 30, 6001), *(sign * np.geomspace(1e-30, 3e38, 200) for sign in (1, -1))])
    x = x.astype(np.float32).astype(np.float64)
    found = product(library, np.zeros((1, 1)), np.zeros((1, len(x))), bias=x, activation=activation)
    np.testing.assert_allclose(found[0], ACTIVATIONS[activation](x), rtol=5e-6, atol=5e-6)


@with_each_library
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("activation", Activation)
def test_a_token_that_is_not_finite_stays_so_and_spoils_no_other(library, bad, activation):
    x, levels = np.ones((14, 48)), np.full((48, 20), -3)
    x[5, 47], x[6] = bad, 0
    for options in ({}, {"norm": Norm.LAYER, "rotates": 1, "vectors": (np.ones(48), np.ones(48), None)}):
        is_finite = np.isfinite(product(library, x, levels, activation=activation, **options))
        np.testing.assert_array_equal(is_finite, np.tile(np.arange(14)[:, None] != 5, 20))


@with_each_library
@pytest.mark.parametrize("shape", [(), (5,), (1, 1, 5), (3, 1), (4, 3, 5), (2, 1, 1, 1), (0, 3, 5)])
def test_a_residual_is_broadcast_as_onnx_does(library, shape):
    rng = np.random.default_rng(0)
    x, levels, residual = rng.standard_normal((1, 3, 8)), rng.integers(-9, 9, (8, 5)), rng.standard_normal(shape)
    found, alone = product(library, x, levels, residual=residual), product(library, x, levels)
    np.testing.assert_array_equal(found, alone + residual.astype(np.float32), strict=True)


@with_each_library
def test_no_rows_give_no_results(library):
    assert product(library, np.ones((1, 0, 8)), np.ones((8, 5))).shape == (1, 0, 5)
    assert attention(library, np.ones((1, 0, 8)), np.ones((1, 3, 8)), np.ones((1, 3, 8)), 2).shape == (1, 0, 8)


def attention_inputs(rng, batch, queries, keys, key_heads, group, width):
    shapes = [(batch, queries, key_heads * group * width), *[(batch, keys, key_heads * width)] * 2]
    return [rng.standard_normal(shape).astype(np.float32).astype(np.float64) for shape in shapes]


COUNTS = st.tuples(st.sampled_from([1, 2, 17]), st.integers(1, 2), st.integers(1, 3))


@with_each_library
@settings(max_examples=50)
@given(EDGES, EDGES | st.just(600), EDGES, COUNTS, st.none() | st.tuples(*[st.booleans()] * 3), SEEDS)
def test_float_attention_of_any_shape_with_any_mask(library, queries, keys, width, counts, mask_axes, seed):
    rng, (batch, key_heads, group), mask = np.random.default_rng(seed), counts, None
    queries = queries if batch < 3 else queries % 20 + 1
    query, key, value = attention_inputs(rng, batch, queries, keys, key_heads, group, width)
    if mask_axes:
        shape = [
            size if varies else 1 for size, varies in zip((batch, key_heads * group, queries), mask_axes, strict=True)
        ]
        mask = np.where(rng.random((*shape, keys)) < 0.5, rng.standard_normal((*shape, keys)), LOWEST)
    arguments = 2 * query, key, value, key_heads * group, key_heads, mask
    np.testing.assert_allclose(attention(library, *arguments), attention_in_numpy(*arguments), rtol=0, atol=5e-5)


@with_each_library
@pytest.mark.parametrize("seen", [slice(0, 3), slice(300, 520), slice(599, 600)])
def test_masked_keys_count_for_nothing_even_if_they_fill_a_span(library, seen):
    query, key, value = attention_inputs(np.random.default_rng(0), 1, 7, 600, 1, 2, 16)
    mask, loud = np.full((1, 600), LOWEST), np.full(value.shape, 1e30)
    mask[:, seen], loud[:, seen] = 0, value[:, seen]
    expected = attention_in_numpy(query, key[:, seen], value[:, seen], 2, 1)
    np.testing.assert_allclose(attention(library, query, key, loud, 2, 1, mask), expected, atol=2e-5)


@with_each_library
@settings(max_examples=50)
@given(EDGES, EDGES | st.just(1025), EDGES, COUNTS, st.sampled_from([0, 1, 2]), SEEDS)
def test_integer_attention_of_any_shape_despite_offsets_and_uneven_channels(
    library, queries, keys, width, counts, sharpness, seed
):
    rng, (batch, key_heads, group) = np.random.default_rng(seed), counts
    query, key, value = attention_inputs(rng, batch % 3, queries, keys, key_heads, group, width)
    sizes = np.exp(rng.normal(0, 3, width))
    by_query, by_key = np.tile(sizes, key_heads * group), np.tile(sizes, key_heads)
    arguments = sharpness * query / by_query, (key + 20) * by_key, (value + 5) * by_key, key_heads * group, key_heads
    error = (attention(library, *arguments, in_integers=True) - attention_in_numpy(*arguments)) / by_query
    # In units of each channel's spread, the values alone round to steps of 3.3/64: a noise of 0.015.
    assert np.sqrt(np.mean(np.square(error))) < 0.03


@with_each_library
@pytest.mark.parametrize("width", [32, 1024])
def test_no_sum_of_attention_overflows_with_every_level_at_its_largest(library, width):
    signs = np.repeat([1.0, -1.0], 256)[None, :, None] * np.ones(width)
    query = np.array([1.0, 0.0, -1.0])[None, :, None] * np.ones(width)
    found = attention(library, 1e6 * query, 1e6 * signs, 1e30 * signs, 1, in_integers=True)
    np.testing.assert_allclose(found / 1e30, query, atol=0.02)


@with_each_library
@pytest.mark.parametrize("in_integers", [False, True])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("token", [0, 299])
def test_attention_hides_nothing_that_is_not_finite(library, in_integers, bad, operand, token):
    inputs = attention_inputs(np.random.default_rng(0), 1, 300, 300, 2, 1, 24)
    inputs[operand][0, token, 23] = bad
    with np.errstate(all="ignore"):
        expected = np.isfinite(attention_in_numpy(*inputs, 2))
    found = np.isfinite(attention(library, *inputs, 2, in_integers=in_integers))
    assert not found[~expected].any() and found[..., 24:].all()


@with_each_library
def test_the_number_of_threads_changes_no_bit(library):
    rng = np.random.default_rng(0)
    inputs, levels = attention_inputs(rng, 1, 401, 300, 2, 2, 24), rng.integers(-64, 65, (96, 300))
    for run in (
        lambda threads: product(library, inputs[0], levels, threads=threads),
        lambda threads: attention(library, *inputs, 4, 2, threads=threads),
        lambda threads: attention(library, *inputs, 4, 2, in_integers=True, threads=threads),
    ):
        np.testing.assert_array_equal(run(1), run(5))


ONES = np.ones((1, 3, 8))


@with_each_library
@pytest.mark.parametrize(
    ("run", "phrase"),
    [
        (lambda library: product(library, ONES, np.ones((9, 4))), "width is not the weight's"),
        (lambda library: product(library, ONES, np.ones((8, 4)), offset_bytes=64), "too short"),
        (lambda library: product(library, ONES, np.ones((8, 4)), offset_bytes=-64), "out of range"),
        (lambda library: product(library, ONES, np.ones((8, 4)), rotates=1), "multiple of 16"),
        (lambda library: product(library, ONES, np.ones((8, 4)), activation=5), "unknown norm or activation"),
        (lambda library: product(library, ONES, np.ones((8, 4)), norm=1), "go together"),
        (lambda library: product(library, ONES, np.ones((8, 4)), vectors=(None, None, np.ones(7))), "for each input"),
        (lambda library: product(library, ONES, np.ones((8, 4)), residual=np.ones((2, 4))), "does not fit"),
        (lambda library: attention(library, ONES, ONES, ONES, 3), "must divide"),
        (lambda library: attention(library, ONES, ONES, ONES, 2, 1), "keys do not fit"),
        (lambda library: attention(library, ONES, ONES[:, :0], ONES[:, :0], 2), "keys do not fit"),
        (lambda library: attention(library, ONES, ONES, ONES[:, :2], 2), "values do not fit"),
        (lambda library: attention(library, ONES[0], ONES, ONES, 2), "attention needs"),
        (lambda library: attention(library, ONES, ONES, ONES, 2, mask=np.ones((2, 3))), "mask does not fit"),
        (lambda library: attention(library, ONES, ONES, ONES, 2, mask=np.ones(3), in_integers=True), "takes no mask"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(library, run, phrase):
    with pytest.raises(Exception, match=phrase):
        run(library)


@pytest.mark.heavy
def test_all_of_these_pass_under_the_address_and_undefined_behaviour_sanitizers(tmp_path):
    sanitize = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    flags = {"avx2": [], "avx-vnni": ["-mavxvnni"], "avx512-vnni": ["-mavx512vnni", "-mavx512bw", "-mavx512dq"]}

    def build(name):
        command = f"gcc -std=gnu2x -O1 -Wall -Wextra -Werror -shared -fPIC -fno-strict-aliasing -mavx2 -mfma {sanitize}"
        sources = (ROOT / "engines/backends/native/src").glob("*.c")
        subprocess.run(
            [*command.split(), *flags[name], *sources, "-o", tmp_path / f"kernels-{name}.abi3.so"], check=True
        )

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(build, (library.instruction_set for library in LIBRARIES)))
    # Without the C++ library, the sanitizer cannot follow ONNX Runtime's exceptions.
    preloaded = (
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so.6")
    )
    variables = {FOLDER_VARIABLE: str(tmp_path), "LD_PRELOAD": " ".join(preloaded), "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-m", "pytest", __file__, "-q", "-s", "-m", "not heavy", "-p", "no:cacheprovider"]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout[-3000:] + result.stderr[:5000]
