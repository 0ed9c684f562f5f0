from unittest import mock

import numpy as np
import pytest
from etils import epath

from hidc_tce_jax import load_config
from hidc_tce_jax.data.dataset import Dataset
from hidc_tce_jax.data.labels import Column, Labels, Vocabulary
from hidc_tce_jax.methods import check_settings
from hidc_tce_jax.scoring.trained_model import TrainedModel
from hidc_tce_jax.training import suspects

COLOUR = Column("colour", ("red", "blue"))
MARKS = Column("marks", ("bar", "dot", "star"), ((0, 1),))


@pytest.mark.parametrize(
    ("probabilities", "given", "expected"),
    [
        ([0.9, 0.04, 0.05, 0.01], 1, 0.05),
        ([0.85, 0.01, 0.0, 0.14], 1, 0.15),  # The value counts beside another too.
        ([0.01, 0.01, 0.0, 0.98], 0, None),  # A value is only missing.
        ([0.97, 0.01, 0.0, 0.02], 3, 0.03),
    ],
)
def test_a_label_is_doubted_for_its_least_likely_value(probabilities, given, expected):
    found = suspects.doubt(MARKS, np.array(probabilities), given)
    assert (found and found.label_probability) == pytest.approx(expected)


@pytest.mark.parametrize(("sure", "listed"), [(5, 20), (30, 30)])
def test_after_the_first_twenty_only_sure_doubts_are_listed(sure, listed):
    lowest = [*np.linspace(0.01, 0.049, sure), *np.linspace(0.051, 0.4, 40)]
    doubts = [suspects.Doubt([(["red"], 0.5)], probability) for probability in lowest]
    assert suspects.shortlist(doubts[::-1], lambda doubt: doubt) == doubts[:listed]


def find(monkeypatch, photos):
    """Each photo has its product, its label, the network's probability of red, and a feature."""
    products, labels, reds, looks = map(np.array, zip(*photos, strict=True))
    files, vocabulary = list(map(str, range(len(photos)))), Vocabulary((COLOUR,))
    split = Labels.from_ids(vocabulary, files, labels[:, None], ["train"] * len(files))
    features = {"train": np.column_stack([reds, 1 - reds, looks])}
    groups = dict(zip(files, products.tolist(), strict=True))
    dataset = Dataset(epath.Path(), split, features, np.zeros((0, 0)), (), {}, groups)
    model = mock.Mock(TrainedModel)
    model.spec = mock.Mock(scaled=np.array)
    monkeypatch.setattr(suspects, "_train_briefly", lambda *_: [model] * 4)
    monkeypatch.setattr(suspects, "cell_probabilities", lambda _, x: ([r[None, :2]] for r in x))
    monkeypatch.setattr(suspects, "_ALWAYS_LISTED", 0)
    settings = check_settings(load_config("recommended"))
    return suspects.find_suspects(settings, dataset, products.tolist())


def test_a_products_photos_are_judged_together_and_the_least_likely_label_is_first(monkeypatch):
    monkeypatch.setattr(suspects, "_VOTES_WEIGHT", 0)
    photos = [("a", 0, 0.01), ("b", 0, 0.08), ("a", 0, 0.6), ("c", 0, 0.01), ("b", 0, 0.02)]
    photos += [("b", 1, 0.02), *((name, n % 2, 0.5) for n, name in enumerate("defghij"))]
    first, second = find(monkeypatch, [(*photo, 0) for photo in photos])
    assert (first.rows, second.rows) == ([3], [1, 4])
    assert second.doubt.label_probability == pytest.approx(0.05)
    assert [values for values, _ in first.doubt.likeliest] == [["blue"], ["red"]]


def test_the_nearest_photos_of_other_products_vote(monkeypatch):
    photos = [(str(n), n % 2, 0.5, (9, -9)[n % 2]) for n in range(60)]
    # Both are red, and the network doubts them alike. One looks as the blue photos do.
    (suspect,) = find(monkeypatch, [*photos, ("a", 0, 0.05, 9), *[("b", 0, 0.05, -9)] * 12])
    assert suspect.rows == list(range(61, 73))
    odds = (0.95 / 0.05) ** 0.7 * (10.5 / 0.5) ** 0.3
    assert suspect.doubt.label_probability == pytest.approx(1 / (1 + odds))
