"""Graphs in ONNX Runtime against JAX, for each rule and for each method's scoring."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnx_ir
import onnxruntime
import pytest

from hidc_tce_jax.deployment.onnx_graph import to_onnx
from hidc_tce_jax.methods import check_settings, taskmod
from hidc_tce_jax.scoring.scorer import Scorer

from ..methods.test_every_method import TRAINED
from ..methods.transcription import TASK, small_config

RANDOM = np.random.RandomState(0)
KERNEL, TABLE = np.float32(RANDOM.randn(3, 2, 3, 4)), np.float32(RANDOM.randn(4, 5))


def convert(function, shape):
    batch = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *shape), np.float32)
    count = len(jax.eval_shape(function, batch))
    return onnx_ir.to_proto(to_onnx(function, {"x": batch}, [f"y{n}" for n in range(count)]))


def assert_converts(function, shape):
    onnx.checker.check_model(model := convert(function, shape), full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    x = np.float32(np.random.RandomState(0).randn(7, *shape))
    expected = jax.jit(function)(x)
    for count in (7, 1):
        for found, wanted in zip(session.run(None, {"x": x[:count]}), expected, strict=True):
            wanted = np.asarray(wanted)[:count]
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5, strict=True)
    return expected


def arithmetic(x):
    whole, positive = (5 * x).astype(int), abs(x)
    return [
        *(f(x) for f in (jnp.sin, jnp.cos, jnp.floor, jnp.ceil, jnp.expm1, jnp.sign, jnp.tanh)),
        *(f(positive) for f in (jnp.log1p, jax.lax.rsqrt, jnp.square)),
        *(jax.nn.gelu(x, approximate=False), jax.nn.leaky_relu(x), jax.nn.sigmoid(x)),
        *(x**3, positive**x, jax.lax.clamp(-0.5, x, 1.0), jnp.maximum(x, 0), *divmod(whole, 3)),
        jnp.isfinite(jnp.log(x) / whole),
        jnp.where(x > 0, whole != 2, (x <= -1) | ~(x < -0.2)),
    ]


def reductions(x):
    return [
        *(f(x, axis=(1, 3)) for f in (jnp.sum, jnp.prod, jnp.max, jnp.min)),
        *(f(x > 0, axis=3) for f in (jnp.any, jnp.all)),
        *(f(jnp.floor(x), axis=2) for f in (jnp.argmax, jnp.argmin)),  # Of ties, the first.
        *jax.lax.top_k(jnp.floor(x), 2),
    ]


def layout(x):
    return [
        *(x[:, 1], x[:, 1:, :2], x[:, ::-1], x[:, :, None, -2:], jnp.moveaxis(x, 1, 3)),
        *(*jnp.split(x, [1, 3], axis=2), *jnp.unstack(x, axis=3), jnp.stack([x, -x], axis=2)),
        jnp.concatenate([x[:, :0], x, jnp.ones_like(x)], axis=1),
        jnp.pad(x, ((0, 0), (1, 0), (0, 2), (0, 0)), constant_values=3),
        jnp.tile(x, (1, 2, 1, 3)),
        jax.lax.dynamic_slice_in_dim(x, 9, 2, axis=2),
        jax.lax.cond(jnp.float32(1) > 0, jnp.exp, jnp.sin, x),
    ]


@jax.vmap
def indexing(x):
    rows, columns = x[0].argmax(axis=0) % 4, x[1].argmax(axis=0)
    return [
        *(x[rows], x[rows, columns], x[:, columns], x[rows, :, rows % 3], x[rows[0]]),
        *(jnp.asarray(TABLE)[rows], x[:, np.array([[4, 0], [0, -1]])], x[rows + 9], x[1:, ::2]),
        jnp.take_along_axis(x, x.argmin(axis=1, keepdims=True), axis=1),
        x.at[:, np.array([1, 3, 1, 5])].add(x[:, 1:]),
        jax.lax.map(lambda rows: rows[0] * rows[1][:, None] + x[0], (x, TABLE)),
    ]


def products(x):
    axes = "NHWC", "HWIO", "NHWC"
    window = (1, 3, 2, 1), (1, 2, 1, 1), ((0, 0), (1, 0), (0, 1), (0, 0))
    return [
        *(jnp.einsum("bhwc,hw->bc", x, TABLE), jnp.einsum("bhwc,bkwc->bchk", x, x[:, 1:])),
        jax.lax.conv_general_dilated(x, KERNEL, (2, 1), ((1, 0), (2, 1)), None, (1, 2), axes),
        jax.lax.reduce_window(x, -np.inf, jax.lax.max, *window),
    ]


@pytest.mark.parametrize("function", [arithmetic, reductions, layout, indexing, products])
def test_the_rules_agree_with_jax(function):
    assert_converts(function, (4, 5, 3))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (jnp.sort, "JAX's sort"),
        (lambda x: jax.lax.scan(lambda total, y: (total + y, y), x[:, 0], x.T)[0], "form of scan"),
        (jax.vmap(lambda x: jax.lax.dynamic_slice(x, [x.argmax()], [2])), "form of indexing"),
    ],
)
def test_an_operation_without_a_rule_is_named(function, cause):
    with pytest.raises(NotImplementedError, match=cause):
        convert(lambda x: [function(x)], (4,))


def test_a_weight_is_stored_once_and_what_is_unused_not_at_all():
    model = convert(lambda x: [(x @ (2 * TABLE), x @ TABLE + x @ TABLE.copy())[1]], (4,))
    assert [tensor.dims for tensor in model.graph.initializer].count([4, 5]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("method", TRAINED)
def test_every_methods_scores(method, monkeypatch):
    monkeypatch.setattr(taskmod, "_CPU_FLOATS_PER_BLOCK", 300)  # Its pairs then come in blocks.
    scorer = Scorer.create(check_settings(small_config(f"{method}.py:mit_states")), TASK)
    random = np.random.RandomState(0)

    def made_up(array):
        is_float = array.dtype == np.float32
        values = random.uniform(-0.5 * (array.ndim > 1), 0.6, array.shape) if is_float else 1
        return np.full(array.shape, values, array.dtype)

    weights = jax.device_put(jax.tree.map(made_up, scorer.abstract_weights()))
    score = scorer.as_function(weights, TASK.listed_pairs)
    (scores,) = assert_converts(jax.vmap(lambda x: [score(x[None])[0]]), (TASK.feature_size,))
    assert np.ptp(scores, axis=0).max() > 1e-3
