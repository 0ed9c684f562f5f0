"""The evaluator against definitions that rank the whole score matrix anew for every bias."""

import json

import numpy as np
import pytest

from hidc_tce_jax import evaluate_scores
from hidc_tce_jax.data.labels import Vocabulary, rows_of
from hidc_tce_jax.evaluation.candidates import Candidates
from hidc_tce_jax.evaluation.curves import best_bias
from hidc_tce_jax.evaluation.protocols import closed_world_protocols, open_world_protocols
from hidc_tce_jax.evaluation.summary import summarise

VOCABULARY = Vocabulary.of_pairs(tuple("abcde"), tuple("uvwxyz"))
PAIRS = VOCABULARY.all_pairs()


def hm(x, y):
    return 2 * x * y / (x + y) if x + y else 0.0


class Case:
    """Random scores over 30 pairs: 12 seen, 6 unseen in test, 2 in validation, 10 unlisted."""

    def __init__(self, k, ties=False):
        random = np.random.RandomState(k)
        order = random.permutation(len(PAIRS))
        ends = {"seen": 12, "closed_world": 18, "listed": 20, "open_world": 30}
        self.sets = {name: np.isin(np.arange(30), order[:end]) for name, end in ends.items()}
        self.sets["unseen"] = self.sets["closed_world"] & ~self.sets["seen"]
        self.k, self.labels = k, random.choice(order[:18], 200)
        self.is_seen = self.sets["seen"][self.labels]
        self.scores = random.randn(200, 30) + 0.5 * self.sets["seen"] - 4
        self.scores[np.arange(200), self.labels] += 1.5
        if ties:
            self.scores = self.scores.round()
        listed = {"train": order[:12], "val": order[[0, 18, 19]], "test": order[6:18]}
        listed = {name: PAIRS[rows] for name, rows in listed.items()}
        candidates = Candidates.for_split(VOCABULARY, listed, "test", open_world=True)
        chunks = np.array_split(self.scores[:, rows_of(candidates.pairs, PAIRS)], 3)
        self.summary = summarise(
            chunks, rows_of(PAIRS[self.labels], candidates.pairs), candidates, k
        )
        figures = closed_world_protocols(self.summary, 0.25) | open_world_protocols(
            self.summary, 0.25
        )
        self.got = {p: {name: f.value for name, f in own.items()} for p, own in figures.items()}

    def top(self, candidates, bias=0.0):
        unseen = np.broadcast_to(~self.sets["seen"], self.scores.shape)
        scores = np.where(self.sets[candidates], self.scores + unseen * bias, -np.inf)
        return np.lexsort((unseen, -scores))[:, : self.k]

    def right(self, candidates, bias=0.0):
        return (self.top(candidates, bias) == self.labels[:, None]).any(axis=1)

    def point(self, candidates, bias=0.0):
        right = self.right(candidates, bias)
        return right[self.is_seen].mean(), right[~self.is_seen].mean()

    def parts(self, candidates, images):
        matches = PAIRS[self.top(candidates)] == PAIRS[self.labels][:, None]
        return dict(zip(("attr_acc", "obj_acc"), matches.any(1)[images].mean(0), strict=True))

    def sweep(self, candidates, biases):
        seen, unseen = np.array([self.point(candidates, bias) for bias in biases]).T
        return {
            "auc": np.sum(np.diff(unseen) * (seen[1:] + seen[:-1]) / 2),
            "best_hm": max(map(hm, seen, unseen)),
            "best_seen": seen.max(),
            "best_unseen": unseen.max(),
        }


@pytest.fixture(
    scope="module", params=[(1, False), (2, False), (3, False), (1, True), (3, True)], ids=str
)
def case(request):
    return Case(*request.param)


WORLDS = pytest.mark.parametrize(
    ("world", "prefix"), [("closed_world", ""), ("open_world", "open_world.")]
)


@WORLDS
def test_the_standard_protocol(case, world, prefix):
    reachable = case.right(world, 1000) & ~case.is_seen
    kth_seen = np.sort(case.scores[:, case.sets["seen"]])[:, -case.k]
    gaps = np.sort((kth_seen - case.scores[np.arange(200), case.labels] - 1e-4)[reachable])
    expected = case.sweep(world, [*gaps[:: max(len(gaps) // 20, 1)], 1000])
    expected["seen_at_zero_bias"], expected["unseen_at_zero_bias"] = case.point(world)
    assert case.got[prefix + "standard"] == pytest.approx(expected | case.parts(world, slice(None)))


@WORLDS
def test_the_exact_curve_and_the_chosen_bias(case, world, prefix):
    differences = case.scores[np.arange(200), case.labels][:, None] - case.scores
    crossings = np.unique(np.where(case.is_seen[:, None], differences, -differences))
    expected = case.sweep(world, [-99, *(crossings[1:] + crossings[:-1]) / 2, 99])
    assert case.got[prefix + "exact"] == pytest.approx(expected)
    assert hm(*case.point(world, best_bias(case.summary, world))) == pytest.approx(
        expected["best_hm"]
    )
    seen, unseen = case.point(world, 0.25)
    at_bias = {"seen": seen, "unseen": unseen, "hm": hm(seen, unseen)}
    assert case.got[prefix + "validation_bias"] == pytest.approx(at_bias)


def test_hidcs_protocol(case):
    closed, open_ = case.point("unseen")[1], case.point("listed")[1]
    expected = {"closed": closed, "open": open_, "h_mean": hm(closed, open_)}
    assert case.got["hidc"] == pytest.approx(expected | case.parts("listed", ~case.is_seen))


def test_tces_protocol(case):
    closed, as_written = case.point("closed_world")[1], case.point("unseen")[1]
    seen, unseen = case.point("listed")
    top = np.abs(case.scores[:, case.sets["listed"]].max(axis=1, keepdims=True))
    expected = {
        "closed_unseen": closed,
        "closed_unseen_as_written": as_written,
        "open_unseen": unseen,
        "open_seen": seen,
        "unseen_hm": hm(closed, unseen),
        "unseen_hm_as_written": hm(as_written, unseen),
        "all_hm": hm(seen, unseen),
        "auc": case.sweep("listed", [share * top for share in np.linspace(-1, 1, 100)])["auc"],
    }
    assert case.got["tce"] == pytest.approx(expected | case.parts("listed", slice(None)))


@pytest.mark.parametrize("name", ["ut_closed_cosine", "ut_closed_distance", "ut_open_cosine"])
@pytest.mark.parametrize("k", [1, 2, 3])
def test_equal_to_the_fields_evaluator(reference_data, name, k):
    expected = json.loads((reference_data / "score-cases/expected.json").read_text())
    results = evaluate_scores(reference_data / f"score-cases/{name}.npz", top_k=k)
    assert results["standard"] == pytest.approx(expected[name][f"top{k}"], abs=0.05)
