import json
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest

from hidc_tce_jax import InputError, evaluate_scores

from ..support import run

# The seen images are right up to biases 3 and 1, the unseen ones beyond 2 and never.
ARRAYS = {
    "scores": np.float32([[5, 2, 1, 0], [0, 4, 4, 5], [3, 1, 0, 0], [0, 4, 1, 2]]),
    "labels": np.array([0, 3, 1, 2]),
    "pairs": np.array([[0, 0], [0, 1], [1, 0], [1, 1]]),
    "seen": np.array([True, False, False, True]),
}
EXACT = {"auc": 25.0, "best_hm": 50.0, "best_seen": 100.0, "best_unseen": 50.0}


@pytest.fixture
def save(tmp_path):
    def save(**changes):
        arrays = {name: value for name, value in (ARRAYS | changes).items() if value is not None}
        np.savez_compressed(tmp_path / "scores.npz", **arrays)
        return tmp_path / "scores.npz"

    return save


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"scores": np.asfortranarray(ARRAYS["scores"])},
        {"scores": ARRAYS["scores"].astype(">f2")},
        {"scores": ARRAYS["scores"].astype(np.uint8)},
        {"scores": 1 + 1e-12 * ARRAYS["scores"].astype(np.float64)},
        {"scores": np.where(ARRAYS["scores"] == 0, -np.inf, ARRAYS["scores"])},
        {"pairs": [["wet", "dog"], ["wet", "cat"], ["dry", "dog"], ["dry", "cat"]]},
        {"seen": [1, 0, 0, 1], "labels": [0.0, 3.0, 1.0, 2.0]},
    ],
    ids=["plain", "transposed", "half", "integers", "double", "masked", "names", "numbers"],
)
def test_a_case_worked_by_hand_however_it_was_saved(save, changes):
    for scores in (save(**changes), ARRAYS | changes):
        assert evaluate_scores(scores)["exact"] == pytest.approx(EXACT, abs=1e-9)


def test_lists_and_jax_arrays_will_do():
    lists = {name: array.tolist() for name, array in ARRAYS.items()}
    in_jax = ARRAYS | {"scores": jnp.asarray(ARRAYS["scores"], jnp.bfloat16)}
    results = evaluate_scores(in_jax, val_scores=lists)
    assert (results["exact"], results["bias"]) == (pytest.approx(EXACT), 2.5)
    with pytest.raises(InputError, match="val_scores argument: scores is not an array"):
        evaluate_scores(lists, val_scores=lists | {"scores": [[1, 2], [3]]})


def test_a_collapsed_model_is_not_right_by_ties(save):
    results = evaluate_scores(save(scores=np.zeros((4, 4))))
    assert results["exact"]["best_seen"] == results["exact"]["best_unseen"] == 50
    assert results["hidc"]["open"] == 0


def test_what_needs_seen_images_is_null_without_them(save):
    results = evaluate_scores(save(labels=[1, 1, 1, 2]))
    assert results["exact"] == {"auc": None, "best_hm": None, "best_seen": None, "best_unseen": 75}
    assert results["standard"]["auc"] is None
    assert results["hidc"]["closed"] == 75


def test_random_scores_get_what_is_printed_as_chance(save):
    random = np.random.RandomState(0)
    results = evaluate_scores(
        save(scores=random.rand(40000, 4), labels=random.randint(0, 4, 40000))
    )
    assert results["exact"] == pytest.approx(results["chance"]["exact"], abs=1)
    assert results["hidc"]["h_mean"] == pytest.approx(results["chance"]["hidc"]["h_mean"], abs=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scores": None}, "lacks scores"),
        ({"seen": None}, "lacks seen"),
        ({"scores": np.zeros((4, 3))}, "4 images x 4 pairs"),
        ({"scores": np.diag([0, 0, np.nan, 0])}, "row 2 of the scores holds NaN"),
        ({"labels": [0, 1, 2, 4]}, r"labels\[3\] is 4"),
        ({"labels": [0, -1, 2, 3]}, r"labels\[1\] is -1"),
        ({"seen": [0, 3]}, "seen must hold True or False"),
        ({"pairs": np.zeros((4, 2))}, "lists a pair twice"),
    ],
)
def test_faults_are_explained(save, changes, message):
    arrays = {name: value for name, value in (ARRAYS | changes).items() if value is not None}
    for scores in (save(**changes), arrays):
        with pytest.raises(InputError, match=message):
            evaluate_scores(scores)


def test_the_matrix_is_never_held_whole(save, monkeypatch):
    monkeypatch.setattr("hidc_tce_jax.evaluation.summary._SCORES_PER_CHUNK", 2**18)
    pairs, scores = np.argwhere(np.ones((100, 100))), np.zeros((2000, 10000), np.float32)
    scores[np.arange(2000), np.arange(2000)] = 1
    path = save(scores=scores, labels=np.arange(2000), pairs=pairs, seen=pairs[:, 1] < 50)
    tracemalloc.start()
    results = evaluate_scores(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert results["exact"]["auc"] == pytest.approx(100)
    assert peak < scores.nbytes / 4


def test_the_command_says_candidates_and_k(save):
    path = save()
    out, _ = run("hidc_tce_jax.evaluate", f"--scores={path}", f"--val_scores={path}", "--json")
    results = json.loads(out)
    assert (results["k"], results["bias"]) == (1, 2.5)
    assert results["validation_bias"] == {"seen": 50, "unseen": 50, "hm": 50}
    assert results["candidates"]["hidc"]["closed"] == "unseen"
    assert results["candidate_sets"] == {"seen": 2, "unseen": 2, "closed_world": 4, "listed": 4}
    table, _ = run("hidc_tce_jax.evaluate", f"--scores={path}", "--top_k=2")
    assert "k = 2" in table
    assert all(row.endswith(("(2)", "(4)")) for row in table.splitlines() if row.startswith("  "))
