"""Compares a method with its equations, written out for one example at a time."""

import jax
import jax.numpy as jnp
import numpy as np

from hidc_tce_jax import load_config
from hidc_tce_jax.methods import check_settings
from hidc_tce_jax.methods.contract import Batch, Examples, Task
from hidc_tce_jax.scoring.scorer import Scorer
from hidc_tce_jax.settings import with_hyperparameters

from ..support import small_sizes

SEEN = np.array([[0, 0], [0, 1], [1, 1], [1, 2], [2, 0], [2, 3], [3, 2], [3, 3]])
COUNTS = np.array([1, 4, 9, 1, 25, 4, 16, 100])  # Of each seen pair's images.
ROWS = np.array([0, 3, 5, 6])
_random = np.random.RandomState(0)
BATCH = Batch(
    jnp.float32(_random.randn(len(ROWS), 7)),
    *jnp.array(SEEN[ROWS].T),
    jnp.array(ROWS),
    jnp.ones(len(ROWS), bool),
    jnp.array(SEEN[ROWS]),
)
# The first two attributes share a vector, as five of UT-Zappos's do.
TASK = Task(
    4,
    4,
    7,
    SEEN,
    np.float32(_random.randn(3, 5))[[0, 0, 1, 2]],
    np.float32(_random.randn(4, 5)),
    listed_pairs=np.unique(np.concatenate([SEEN, [[0, 2], [3, 1]]]), axis=0),
    attribute_names=("dry", "new", "old", "wet"),
)


def small_config(name, changes=None):
    return load_config(f"configs/{name}", {**small_sizes(name, 6), **(changes or {})})


def build(name, changes=None):
    """A small model, random weights for it, and one step's draws."""
    model = Scorer.create(check_settings(small_config(name, changes)), TASK)
    # Doubled, so that the hinges are open for some examples and shut for others.
    weights = model.initial_weights(jax.random.key(1))
    weights = weights._replace(params=jax.tree.map(lambda x: 2 * x, weights.params))
    return model, weights, model.bind(weights).sampler(TASK)(jax.random.key(2), BATCH)


def with_counts(model, weights):
    rows = np.repeat(np.arange(len(SEEN)), COUNTS)
    examples = Examples(_random.randn(len(rows), 7), *SEEN[rows].T, rows)
    settings = with_hyperparameters(model.network.settings, jax.tree.map(float, model.numbers))
    fitted = model.network.kind.fit(settings, TASK, examples)
    return weights._replace(buffers=weights.buffers | jax.tree.map(jnp.asarray, fitted))


def d(x, y):
    return jnp.sqrt(jnp.sum((x - y) ** 2))


def hinge(x):
    return jnp.maximum(0, x)


def dense(layer, x):
    layer = layer["layers"][0] if "layers" in layer else layer
    return x @ layer["kernel"] + layer["bias"]


def dense_on_concatenation(layer, attribute, object_):
    kernel = jnp.concatenate([layer["attribute"]["kernel"], layer["object"]["kernel"]])
    return jnp.concatenate([attribute, object_]) @ kernel + layer["attribute"]["bias"]


def activate(name, x):
    return {
        "none": x,
        "relu": hinge(x),
        "leaky_relu": jnp.maximum(0.1 * x, x),
        "tanh": jnp.tanh(x),
    }[name]


def cross_entropy(logits, label):
    return jnp.log(jnp.sum(jnp.exp(logits))) - logits[label]


def assert_same_terms_and_gradients(model, weights, draws, slow_terms):
    """`slow_terms(params)` gives each term's mean over the batch. Returns the values."""

    def fast_terms(params):
        terms = model.bind(weights._replace(params=params)).loss(BATCH, draws).terms
        return {name: term.mean() for name, term in terms.items()}

    def with_gradients(terms):
        return jax.jacrev(lambda params: (terms(params),) * 2, has_aux=True)

    with jax.default_matmul_precision("highest"):
        fast = jax.jit(with_gradients(fast_terms))(weights.params)
        slow = with_gradients(slow_terms)(weights.params)
    assert jax.tree.structure(fast) == jax.tree.structure(slow)
    for (path, got), wanted in zip(
        jax.tree.leaves_with_path(fast), jax.tree.leaves(slow), strict=True
    ):
        assert np.isfinite(wanted).all()
        tolerance = 1e-4 * max(np.abs(wanted).max(), 0.1)
        np.testing.assert_allclose(got, wanted, atol=tolerance, err_msg=str(path))
    return slow[1]
