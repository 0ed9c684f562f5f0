"""Each baseline's terms and scores against NumPy, one example at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.linalg import inv, norm

from feature_extraction.common.compilation import compiler_options
from hidc_tce_jax import InputError, load_config
from hidc_tce_jax.methods import check_settings, taskmod
from hidc_tce_jax.methods.contract import Task
from hidc_tce_jax.methods.labelembed import Draws as MatchDraws
from hidc_tce_jax.scoring.scorer import weights_of
from hidc_tce_jax.training.trainer import TrainData, Trainer

from ..training.support import trainer_and_runs
from .transcription import BATCH, COUNTS, SEEN, TASK, build, with_counts

X, A, O, ROWS = map(np.asarray, BATCH[:4])  # noqa: E741
EVERY = np.indices((4, 4)).reshape(2, -1).T
NO_DROPOUT = {"model.dropout": 0}


class Case:
    """A method with random weights and running statistics, which `p` holds as NumPy arrays."""

    def __init__(self, name, changes=None, **buffers):
        self.model, weights, self.draws = build(name, changes)
        random = np.random.RandomState(1)

        def shake(path, x):
            if path[-1].key in ("mean", "var"):
                return np.float32(random.uniform(0.5, 1.5, x.shape))
            return x

        self.weights = weights._replace(
            params=jax.tree.map(
                lambda x: np.float32(x + 0.3 * random.randn(*x.shape)), weights.params
            ),
            buffers=jax.tree.map_with_path(shake, weights.buffers) | buffers,
        )
        self.weights = jax.tree.map(jnp.asarray, self.weights)
        self.p, self.b = jax.tree.map(np.asarray, self.weights)

    def terms(self, params=None, epoch=None, batch=BATCH):
        """With the running statistics, under which the examples do not depend on each other."""

        @jax.jit
        def compute(weights):
            method = self.model.bind(weights)
            method.eval()
            if epoch is not None:
                method.begin_epoch(jnp.int32(epoch), jax.random.key(0))
            return method.loss(batch, self.draws).terms

        with jax.default_matmul_precision("highest"):
            return compute(self.weights._replace(params=params or self.weights.params))

    def assert_terms(self, example, **options):
        """`example(i)` gives the terms of the batch's i-th example."""
        terms, wanted = self.terms(**options), [example(i) for i in range(len(X))]
        assert terms.keys() == wanted[0].keys()
        for name, values in terms.items():
            assert np.any(values), name
            # A small cross-entropy is a difference of logits as large as the other examples'.
            rounding = 2e-5 + 2e-7 * float(np.abs(values).max())
            expected = [own[name] for own in wanted]
            np.testing.assert_allclose(values, expected, 2e-4, rounding, err_msg=name)

    def assert_scores(self, score):
        (scores,) = self.model.score_chunks(self.weights, X, EVERY)
        wanted = [[score(x, a, o) for a, o in EVERY] for x in X]
        np.testing.assert_allclose(scores, wanted, 2e-4, 2e-5)


def relu(x):
    return np.maximum(x, 0)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x - np.max(x)) / np.exp(x - np.max(x)).sum()


def ce(logits, label):
    return np.logaddexp.reduce(np.float64(logits)) - logits[label]


def cosine(x, y):
    return x @ y / norm(x) / norm(y)


def triplet(anchor, positive, negative, margin):
    return relu(norm(anchor - positive) - norm(anchor - negative) + margin)


def dense(layer, x):
    return x @ layer["kernel"] + layer.get("bias", 0)


def joined(layer, a, o):
    kernel = np.concatenate([layer["attribute"]["kernel"], layer["object"]["kernel"]])
    return np.concatenate([a, o]) @ kernel + layer["attribute"].get("bias", 0)


def mlp(net, x):
    for position, layer in net["layers"].items():
        x = dense(layer, relu(x) if position else x)
    return x


def pair_mlp(net, a, o, slope=0.0):
    x = joined(net["first"], a, o)
    for layer in net.get("layers", {}).values():
        x = dense(layer, np.maximum(slope * x, x))
    return x


def normed_mlp(net, x):
    for position, own in net["norms"].items():
        x = dense(net["layers"][position], x)
        x = relu((x - x.mean()) / np.sqrt(x.var() + 1e-5) * own["scale"] + own["bias"])
    return dense(net["layers"][len(net["norms"])], x)


def batch_norm(params, statistics, x):
    x = (x - statistics["mean"]) / np.sqrt(statistics["var"] + 1e-5)
    return x * params["scale"] + params.get("bias", 0)


def words(p, a, o):
    return p["attribute_embeddings"][a], p["object_embeddings"][o]


def aux(p, x, a, o):
    return ce(dense(p["classifiers"]["attribute"], x), a) + ce(
        dense(p["classifiers"]["object"], x), o
    )


def test_visprod_multiplies_two_classifiers():
    case = Case("visprod_mlp.py")

    def logits(x):
        return mlp(case.p["attribute_classifier"], x), mlp(case.p["object_classifier"], x)

    case.assert_terms(
        lambda i: {"attribute": ce(logits(X[i])[0], A[i]), "object": ce(logits(X[i])[1], O[i])}
    )
    case.assert_scores(lambda x, a, o: softmax(logits(x)[0])[a] * softmax(logits(x)[1])[o])


def test_labelembed_composes_the_negative_pair_where_the_label_is_zero():
    case = Case("labelembed.py")
    case.draws = MatchDraws(jnp.array([True, False, False, True]), jnp.array([1, 2, 7, 0]))

    def chance(x, a, o):
        vectors = TASK.attribute_vectors[a], TASK.object_vectors[o]
        return sigmoid(np.float64(x @ pair_mlp(case.p["composer"], *vectors, slope=0.1)))

    def example(i):
        if case.draws.is_positive[i]:
            return {"match": -np.log(chance(X[i], A[i], O[i]))}
        return {"match": -np.log1p(-chance(X[i], *SEEN[case.draws.negative_rows[i]]))}

    case.assert_terms(example)
    case.assert_scores(chance)
    draw = case.model.bind(case.weights).sampler(TASK)
    many = jax.vmap(lambda key: draw(key, BATCH))(jax.random.split(jax.random.key(0), 2000))
    assert many.is_positive.mean() == pytest.approx(0.25, abs=0.02)
    assert (many.negative_rows != ROWS[None]).all()


def test_labelembed_plus():
    case = Case("labelembed_plus.py", {"model.aux_weight": 3, "model.margin": 2})
    p = case.p

    def pair(a, o):
        return relu(pair_mlp(p["composer"], *words(p, a, o)))

    def example(i):
        image, true = relu(mlp(p["image_encoder"], X[i])), pair(A[i], O[i])
        negative = pair(*SEEN[case.draws[i]])
        return {"triplet": triplet(image, true, negative, 2), "aux": 3 * aux(p, true, A[i], O[i])}

    case.assert_terms(example)
    case.assert_scores(lambda x, a, o: -norm(relu(mlp(p["image_encoder"], x)) - pair(a, o)))


def test_attr_as_op_and_its_four_regularisers():
    weights = {"aux": 2, "inverse": 3, "commutative": 5, "antonym": 7}
    changes = {f"model.{name}_weight": weight for name, weight in weights.items()}
    case = Case("attr_as_op.py", changes | {"model.antonyms": [("dry", "wet")], "model.margin": 4})
    p, (negatives, swaps, commuters) = case.p, jax.device_get(case.draws)
    objects = p["object_embeddings"]

    def apply(a, v):
        return relu(p["operators"][a] @ v)

    def example(i):
        a, b, c, o = A[i], swaps[i], commuters[i], objects[O[i]]
        image = relu(mlp(p["image_encoder"], X[i]))
        undone = relu(inv(p["operators"][a]) @ image)
        # Two of the four examples have an antonym, and the term is the mean over those.
        antonym = 2 * norm(apply(3 - a, image) - undone) ** 2 if a in (0, 3) else 0
        negative = apply(negatives[i, 0], objects[negatives[i, 1]])
        return {
            "triplet": triplet(image, apply(a, o), negative, 4),
            "aux": 2 * aux(p, apply(a, o), a, O[i]),
            "inverse": 3 * triplet(apply(b, undone), apply(b, o), apply(a, o), 4),
            "commutative": 5 * norm(apply(a, apply(c, o)) - apply(c, apply(a, o))) ** 2,
            "antonym": 7 * antonym,
        }

    case.assert_terms(example)
    case.assert_scores(
        lambda x, a, o: -norm(relu(mlp(p["image_encoder"], x)) - apply(a, objects[o]))
    )


@pytest.mark.slow
def test_attr_as_op_inverts_nothing_for_a_term_that_is_off():
    case = Case("attr_as_op.py", {"model.inverse_weight": 0})
    singular = case.weights.params | {"operators": jnp.zeros((4, 5, 5))}
    gradients = jax.grad(lambda params: sum(case.terms(params).values()).sum())(singular)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


def test_attr_as_op_starts_at_the_identity_and_checks_its_antonyms():
    model, _, _ = build("attr_as_op.py")
    assert (model.initial_weights(jax.random.key(0)).params["operators"] == np.eye(5)[None]).all()
    with pytest.raises(InputError, match=r"'wett', which is no attribute\. Did you mean wet"):
        build("attr_as_op.py", {"model.antonyms": [("dry", "wett")]})
    with pytest.raises(InputError, match="antonym_weight needs pairs"):
        build("attr_as_op.py", {"model.antonym_weight": 1})


@pytest.mark.parametrize("negatives", [3, 600, "all"])
def test_taskmod_gates_its_modules_by_the_pair(negatives, monkeypatch):
    # Scoring then takes several blocks of images and of pairs.
    monkeypatch.setattr(taskmod, "_MOST_IMAGES_PER_TILE", 24)
    monkeypatch.setattr(taskmod, "_CPU_FLOATS_PER_BLOCK", 3 * 24 * 9)
    changes = {"model.modules": 3, "model.layers": 3, "model.size": 2, "model.negatives": negatives}
    case = Case("taskmod.py", changes)
    p, b = case.p, case.b

    def score(x, a, o):
        hidden = np.concatenate(words(p, a, o)) @ p["gate"]["hidden"]
        edges = relu(batch_norm(p["gate"]["norm"], b["gate"]["norm"], hidden)) @ p["gate"]["output"]
        entering = [softmax(edges[start : start + 3]) for start in range(0, 21, 3)]
        x = relu(batch_norm(p["first_norm"], b["first_norm"], dense(p["first_layer"], x)))
        for depth, layer in p["body"].items():
            x = np.concatenate([entering[3 * depth + m] @ x.reshape(3, 2) for m in range(3)])
            x = batch_norm(layer["before"], b["body"][depth]["before"], x).reshape(3, 2)
            x = np.concatenate([x[m] @ layer["kernels"][m] for m in range(3)])
            x = relu(batch_norm(layer["after"], b["body"][depth]["after"], x))
        x = batch_norm(p["head_norm"], b["head_norm"], entering[6] @ x.reshape(3, 2))
        return dense(p["head"], x)[0]

    def example(i):
        others = case.draws[:, i].tolist() if negatives == 3 else np.delete(np.arange(8), ROWS[i])
        assert len(others) == (3 if negatives == 3 else 7)
        assert ROWS[i] not in others
        return {"pair": ce([score(X[i], *SEEN[row]) for row in (ROWS[i], *others)], 0)}

    case.assert_terms(example)
    case.assert_scores(score)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("negatives", "layers", "dropout"), [("all", 2, 0), (4, 3, 0), ("all", 3, 0.4), (3, 1, 0.4)]
)
def test_taskmod_in_tiles_has_the_statistics_of_the_whole_batch(
    negatives, layers, dropout, monkeypatch
):
    changes = {"model.modules": 3, "model.layers": layers, "model.size": 2}
    # Dropout leaves out the pairs 1, 3 and 4, and so the second image.
    places = np.array([2, 6, 0, 5, 7, 4, 1, 3]) if dropout else np.arange(8)
    case = Case(
        "taskmod.py",
        changes | {"model.negatives": negatives, "model.pair_dropout": dropout},
        **({"places": places} if dropout else {}),
    )
    # Three tiles a block, which divides neither 8 nor 5.
    monkeypatch.setattr(taskmod, "_CPU_FLOATS_PER_BLOCK", 3 * len(X) * 9)
    kept = np.argsort(places)[: 5 if dropout else 8]
    used = np.flatnonzero(np.isin(ROWS, kept))
    draws = case.model.bind(case.weights).sampler(TASK)(jax.random.key(2), BATCH)
    true = places[ROWS[used]]
    rows = (true + np.arange(len(kept))[:, None]) % len(kept)
    if negatives != "all":
        rows = np.vstack([true, draws[:, used]])
        assert (rows[1:] != true).all()

    def in_tiles(method):
        return method.loss(BATCH, draws).terms["pair"].mean()

    def at_once(method):
        """Flax's own norms see every image with every candidate."""

        def normed(norm, x):
            return norm(x.reshape(*x.shape[:2], -1)).reshape(*x.shape[:2], -1, 2)

        gates = method.gate(method.embed_pairs(jnp.asarray(SEEN[kept])))[rows]
        x = jax.nn.relu(normed(method.first_norm, method.first_layer(BATCH.features[used][None])))
        for depth, layer in enumerate(method.body):
            x = normed(layer.before, gates[:, :, 3 * depth : 3 * depth + 3] @ x)
            x = jax.nn.relu(
                normed(layer.after, jnp.einsum("pnmi,mio->pnmo", x, layer.kernels[...]))
            )
        scores = method.head(method.head_norm(gates[:, :, -1:] @ x))[..., 0, 0]
        return -jax.nn.log_softmax(scores, axis=0)[0].mean()

    def step(mean_loss):
        def loss(params):
            method = case.model.bind(case.weights._replace(params=params))
            value = mean_loss(method)
            return value, (value, weights_of(method).buffers)

        with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
            return jax.jit(jax.grad(loss, has_aux=True))(case.weights.params)

    actual, expected = step(in_tiles), step(at_once)
    assert all(np.any(gradient) for gradient in jax.tree.leaves(expected[0]))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 2e-4, 2e-5), actual, expected)


@pytest.mark.parametrize("most", [3, 9])
def test_taskmods_tiles_hold_each_wanted_pair_and_image_once(most):
    random = np.random.RandomState(0)
    is_wanted = np.zeros((9, 100), bool)
    is_wanted[random.choice(9, (most, 100), p=[0.6, 0] + [0.4 / 7] * 7), np.arange(100)] = True
    pairs, columns = jax.jit(taskmod._tiles, static_argnums=(1, 2))(is_wanted, most, 400)
    counts = np.zeros((9, 101), int)
    np.add.at(counts, (pairs[..., None], columns), 1)
    np.testing.assert_array_equal(counts[:, :100], is_wanted)


def test_taskmod_drops_other_pairs_in_each_epoch():
    model, weights, _ = build("taskmod.py", {"model.pair_dropout": 0.25})
    method, dropped = model.bind(weights), set()
    for epoch in range(3):
        method.begin_epoch(jnp.int32(epoch), jax.random.key(epoch))
        dropped.add(tuple(np.flatnonzero(method.places[...] >= method.num_kept)))
    assert [len(rows) for rows in dropped] == [2, 2, 2]
    with pytest.raises(InputError, match="pair_dropout must be at least 0 and below 1, not 1"):
        build("taskmod.py", {"model.pair_dropout": 1.0})


@pytest.mark.slow
def test_taskmods_preset_trains_on_700_seen_pairs_in_little_memory():
    pairs, vectors = np.stack(np.divmod(np.arange(700), 28), axis=1), np.ones((28, 300), np.float32)
    task = Task(28, 28, 512, pairs, vectors, vectors, pairs, tuple(map(str, range(28))))
    trainer, runs = trainer_and_runs(check_settings(load_config("taskmod:mit_states")), task)
    data = TrainData(jnp.zeros((256, 512)), jnp.zeros(256, int))
    inputs = trainer, trainer.abstract(runs), runs, jnp.int32(0), jnp.int32(1), data
    run = jax.jit(Trainer.run_epochs.__wrapped__, compiler_options=compiler_options(True))
    # That is four arrays of a layer, each a sixteenth larger for its appended 1.
    assert run.lower(*inputs).compile().memory_analysis().temp_size_in_bytes < 1.3e9


@pytest.mark.parametrize("negatives", ["any", "seen"])
def test_advfg_draws_every_allowed_wrong_pair_and_no_other(negatives):
    model, weights, _ = build("advfg.py", {"model.negatives": negatives})
    draw = model.bind(weights).sampler(TASK)
    keys = jax.random.split(jax.random.key(0), 300)
    many = np.asarray(jax.jit(jax.vmap(lambda key: draw(key, BATCH)))(keys))
    allowed = SEEN if negatives == "seen" else EVERY
    for kind, differs in enumerate([(True, False), (False, True), (True, True)]):
        for i in range(len(X)):
            wanted = {(a, o) for a, o in allowed if (a != A[i], o != O[i]) == differs}
            assert set(map(tuple, many[:, kind, i])) == wanted


@pytest.mark.parametrize("method", ["labelembed", "pairae"])
def test_negatives_may_follow_the_pairs_frequency(method):
    changes = {"model.negatives": "root_frequency", "model.frequency_root": 1}
    model, weights, _ = build(f"{method}.py", changes)
    draw = model.bind(with_counts(model, weights)).sampler(TASK)
    many = jax.vmap(lambda key: draw(key, BATCH))(jax.random.split(jax.random.key(0), 4000))
    for drawn, row in zip(many.negative_rows.T, ROWS, strict=True):
        odds = COUNTS * (np.arange(len(SEEN)) != row)
        shares = np.bincount(drawn, minlength=len(SEEN)) / len(drawn)
        np.testing.assert_allclose(shares, odds / odds.sum(), atol=0.025)
        assert shares[row] == 0


@pytest.mark.parametrize("activation", ["relu", "none"])
def test_advfg_and_whom_each_term_teaches(activation):
    last = {"relu": relu, "none": np.asarray}[activation]
    changes = {"model.margin": 3, "model.aux_weight": 2, "model.adversarial_weight": 5}
    changes |= {"model.activation": activation, "model.semi_positive_weight": 7}
    case = Case("advfg.py", changes | {"model.negatives": "seen"})
    p = case.p

    def pair(a, o):
        return last(pair_mlp(p["generator"], *words(p, a, o)))

    def example(i):
        a, o = A[i], O[i]
        image, true = last(mlp(p["image_encoder"], X[i])), pair(a, o)
        not_a, not_o = np.asarray(case.draws)[2, i]
        halves = pair(not_a, o), pair(a, not_o)
        wrong = [pair(*drawn) for drawn in np.asarray(case.draws)[:, i]]
        real, fake = (sigmoid(np.float64(mlp(p["discriminator"], x)[0])) for x in (image, true))
        return {
            "quintuplet": np.dot([0.5, 0.5, 1], [triplet(image, true, w, 3) for w in wrong]),
            "semi_positive": 7 * sum(triplet(image, half, wrong[2], 3) for half in halves),
            "aux": 2 * aux(p, true, a, o),
            "generator": -5 * np.log(fake),
            "discriminator": -np.log(real) - np.log1p(-fake),
        }

    case.assert_terms(example)
    case.assert_scores(lambda x, a, o: -norm(last(mlp(p["image_encoder"], x)) - pair(a, o)))

    def taught(term):
        gradients = jax.grad(lambda params: case.terms(params)[term].sum())(case.weights.params)
        return {
            name for name, group in gradients.items() if any(map(np.any, jax.tree.leaves(group)))
        }

    assert taught("discriminator") == {"discriminator"}
    assert taught("generator") == {"generator", "attribute_embeddings", "object_embeddings"}


def test_pairae_reconstructs_the_feature_from_both_sides():
    weights = {"match": 2, "triplet": 3, "cls": 5, "rec": 7}
    changes = {f"model.{name}_weight": weight for name, weight in weights.items()}
    case = Case("pairae.py", changes | NO_DROPOUT | {"model.margin": 4})
    p = case.p

    def pair(a, o):
        return pair_mlp(p["pair_encoder"], *words(p, a, o))

    def example(i):
        image, true = relu(mlp(p["image_encoder"], X[i])), pair(A[i], O[i])
        return {
            "match": 2 * np.mean((image - true) ** 2),
            "triplet": 3 * triplet(image, true, pair(*SEEN[case.draws.negative_rows[i]]), 4),
            "cls": 5 * aux(p, image, A[i], O[i]),
            "rec": 7 * sum(np.mean((dense(p["decoder"], z) - X[i]) ** 2) for z in (image, true)),
        }

    case.assert_terms(example)
    case.assert_scores(lambda x, a, o: -norm(relu(mlp(p["image_encoder"], x)) - pair(a, o)))


def test_symnet_and_its_group_axioms():
    weights = {"attribute": 2, "object": 3, "triplet": 5, "symmetry": 7, "axiom": 11}
    changes = {f"model.{name}_weight": weight for name, weight in weights.items()}
    class_weights = np.float32([0.5, 1, 2, 3])
    changes |= {"model.margin": 4, "model.move_scale": 0.5}
    case = Case("symnet.py:mit_states", changes, class_weights=class_weights)

    def net(p, b, x):
        for position, layer in p["layers"].items():
            x = dense(layer, relu(x) if position else x)
            x = batch_norm(p["norms"][position], b["norms"][position], x)
        return x

    def part(name, x):
        return net(case.p[name], case.b[name], x)

    def transform(name):
        p, b = case.p[name], case.b[name]

        def apply(attribute, f):
            e = case.b["attribute_vectors"][attribute]
            hidden = joined(p["hidden"], e, f * (1 + sigmoid(net(p["gate"], b["gate"], e))))
            return net(p["output"], b["output"], relu(batch_norm(p["norm"], b["norm"], hidden)))

        return apply

    c, d = transform("add"), transform("remove")

    def moves(f):
        return np.array([[norm(t(attribute, f) - f) for attribute in range(4)] for t in (c, d)])

    def example(i):
        f, a, b, o = part("image_encoder", X[i]), A[i], case.draws[i], O[i]
        chances = softmax(np.float64(part("attribute_classifier", d(a, f))))
        attribute = ce(part("attribute_classifier", f), a) - np.log(np.delete(chances, a).sum())
        attribute += ce(-moves(f)[0], a) + ce(moves(f)[1], a)
        object_ = sum(ce(part("object_classifier", x), o) for x in (f, d(a, f), c(b, f)))
        closure = norm(d(a, c(a, f)) - d(a, f)) + norm(c(b, d(b, f)) - c(b, f))
        inverse = norm(c(a, d(a, f)) - f) + norm(d(b, c(b, f)) - f)
        return {
            "attribute": 2 * attribute,
            "object": 3 * class_weights[o] * object_,
            "triplet": 5 * (triplet(f, c(a, f), d(a, f), 4) + triplet(f, d(b, f), c(b, f), 4)),
            "symmetry": 7 * (norm(c(a, f) - f) + norm(d(b, f) - f)),
            "axioms": 11 * (closure + inverse + norm(d(b, c(a, f)) - c(a, d(b, f)))),
            "object_scorer": class_weights[o] * ce(part("object_scorer", X[i]), o),
        }

    def score(x, a, o):
        adding, removing = moves(part("image_encoder", x))
        return softmax(0.5 * (removing - adding))[a] * softmax(part("object_scorer", x))[o]

    case.assert_terms(example)
    case.assert_scores(score)


def compcos(changes):
    case = Case("compcos.py", NO_DROPOUT | {"model.scale": 3} | changes)
    p, seen = case.p, SEEN.tolist()
    attributes, objects = p["attribute_embeddings"], p["object_embeddings"]

    def score(x, a, o):
        return cosine(normed_mlp(p["image_encoder"], x), joined(p["composer"], *words(p, a, o)))

    def feasibility(a, o):
        by_object = max(cosine(objects[o], objects[j]) for i, j in seen if i == a)
        return (
            by_object + max(cosine(attributes[a], attributes[i]) for i, j in seen if j == o)
        ) / 2

    return case, score, feasibility


def test_compcos_in_the_closed_world():
    case, score, _ = compcos({})
    case.assert_terms(lambda i: {"pair": ce([3 * score(X[i], *pair) for pair in SEEN], ROWS[i])})
    case.assert_scores(score)


@pytest.mark.parametrize(("epoch", "margin"), [(0, None), (1, 0.2), (9, 0.8)])
def test_compcos_pushes_unseen_pairs_by_their_feasibility_after_a_warm_up(epoch, margin):
    changes = {"model.open_world": True, "model.feasibility_margin": 0.8, "model.warmup_epochs": 4}
    case, score, feasibility = compcos(changes)

    def logit(x, a, o):
        if [a, o] in SEEN.tolist():
            return 3 * score(x, a, o)
        return -np.inf if margin is None else 3 * (score(x, a, o) - margin * feasibility(a, o))

    case.assert_terms(
        lambda i: {"pair": ce([logit(X[i], *pair) for pair in EVERY], 4 * A[i] + O[i])}, epoch=epoch
    )


def test_compcos_rules_out_unseen_pairs_below_the_threshold():
    _, _, feasibility = compcos({})
    values = {(a, o): feasibility(a, o) for a, o in EVERY if [a, o] not in SEEN.tolist()}
    threshold = float(np.mean(list(values.values())))
    case, score, _ = compcos({"model.feasibility_threshold": threshold})
    case.assert_scores(
        lambda x, a, o: -np.inf if values.get((a, o), 1) < threshold else score(x, a, o)
    )


def test_cge_equals_a_graph_convolution_with_the_whole_adjacency_matrix():
    case = Case("cge.py", NO_DROPOUT)
    p, inputs = case.p, [*TASK.attribute_vectors, *TASK.object_vectors]
    adjacency = np.eye(8 + 16)
    for node, (a, o) in enumerate(EVERY, start=8):
        inputs.append((inputs[a] + inputs[4 + o]) / 2)
        adjacency[node, [a, 4 + o]] = 1
        if [a, o] in TASK.listed_pairs.tolist():
            adjacency[np.ix_([a, 4 + o], [a, 4 + o, node])] = 1
    adjacency /= adjacency.sum(axis=1, keepdims=True)
    hidden = relu(dense(p["first_convolution"], adjacency @ np.array(inputs)))
    nodes = dense(p["second_convolution"], adjacency @ hidden)

    def score(x, a, o):
        classifier = nodes[8 + 4 * a + o]
        return relu(normed_mlp(p["image_encoder"], x)) @ classifier / norm(classifier)

    case.assert_terms(lambda i: {"pair": ce([score(X[i], *pair) for pair in SEEN], ROWS[i])})
    case.assert_scores(score)


def test_deca_mixes_three_cosines():
    case = Case("deca.py", NO_DROPOUT | {"model.scale": 3, "model.part_share": 0.3})
    p = case.p

    def cosines(x, a, o):
        prototypes = *words(p, a, o), pair_mlp(p["composer"], *words(p, a, o))
        images = (normed_mlp(p[f"{part}_encoder"], x) for part in ("attribute", "object", "pair"))
        return np.array(list(map(cosine, images, prototypes)))

    def example(i):
        return {
            "attribute": 0.5 * ce([3 * cosines(X[i], a, 0)[0] for a in range(4)], A[i]),
            "object": 0.5 * ce([3 * cosines(X[i], 0, o)[1] for o in range(4)], O[i]),
            "pair": ce([3 * cosines(X[i], *pair)[2] for pair in SEEN], ROWS[i]),
        }

    case.assert_terms(example)
    case.assert_scores(lambda x, a, o: cosines(x, a, o) @ [0.3, 0.3, 0.7])


@pytest.mark.parametrize("main_effects", [False, True])
def test_analogous_attr_keeps_seen_svms_and_completes_the_rest(main_effects):
    random = np.random.RandomState(2)
    known = np.float32([1, 1, 1, 0, 1, 1, 1, 1])
    shapes = {"weights": (8, 7), "slopes": (8,), "offsets": (8,), "feature_factors": (5, 7, 6)}
    shapes |= dict.fromkeys(["attribute_factors", "object_factors"], (5, 4, 6))
    if main_effects:
        shapes |= dict.fromkeys(["attribute_effects", "object_effects"], (4, 7))
    b = {name: np.float32(random.randn(*shape)) for name, shape in shapes.items()}
    trained_on = np.float32(random.rand(30, 7))
    b |= {"feature_mean": trained_on.mean(axis=0), "feature_covariance": np.cov(trained_on.T)}
    changes = {"model.samples": 5, "model.clip": 0.7, "model.main_effects": main_effects}
    case = Case("analogous_attr.py", changes, **b, known=known, sweeps=np.int32(6))

    def score(x, a, o):
        if [a, o] in SEEN[known > 0].tolist():
            row = SEEN.tolist().index([a, o])
            return sigmoid(b["slopes"][row] * (b["weights"][row] @ x) + b["offsets"][row])
        u, v, t = (b[f"{part}_factors"][:3] for part in ("attribute", "object", "feature"))
        completed = np.einsum("sr,sr,sjr->sj", u[:, a], v[:, o], t).mean(axis=0)
        if main_effects:
            completed += b["attribute_effects"][a] + b["object_effects"][o]
        completed = completed.clip(-0.7, 0.7)
        seen_logits = (b["slopes"] * (trained_on @ b["weights"].T) + b["offsets"])[:, known > 0]
        values = trained_on @ completed
        z = (completed @ x - values.mean()) / values.std(ddof=1)
        return sigmoid(seen_logits.mean() + z * seen_logits.std(axis=0, ddof=1).mean())

    case.assert_scores(score)


@pytest.mark.parametrize("name", ["pairae", "compcos", "cge", "deca"])
def test_dropout_acts_in_training(name):
    with_dropout, without = (
        sum(Case(f"{name}.py", {"model.dropout": rate}).terms().values()) for rate in (0.5, 0)
    )
    assert not np.allclose(with_dropout, without)
