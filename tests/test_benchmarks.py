"""What the benchmarks' figures rest on. Nothing here is timed."""

import collections

import numpy as np
import pytest

from feature_extraction.common.folders import as_path
from hidc_tce_jax.data.readers.benchmark import read_benchmark

timing = pytest.importorskip("benchmarks.timing", reason="needs the checkout")


def test_contenders_take_turns_and_the_first_call_is_kept_apart(monkeypatch):
    calls, clock = [], iter([9, 1, 4, 1, 2, 1, 3, 1])
    monkeypatch.setattr(timing, "seconds", lambda work: work() or next(clock))
    found = timing.alternate({name: lambda n=name: calls.append(n) for name in "ab"}, 3)
    assert "".join(calls) == "abababab"
    assert (str(found["a"]), found["a"].start_up) == ("3 (2 to 4)", 6)


def test_sustained_work_is_repeated_until_its_time_is_up(monkeypatch):
    clock = iter([9, 1, 2, 3, 4])
    monkeypatch.setattr(timing, "seconds", lambda work, pause: next(clock))
    assert timing.sustained(print, 4) == timing.Timing(9, [1, 2, 3])


def test_the_made_up_benchmark_has_the_sizes_asked_for(tmp_path):
    from benchmarks.problems import Size, write_benchmark
    from hidc_tce_jax import load_config
    from hidc_tce_jax.methods import check_settings
    from hidc_tce_jax.training.input_cache import InputCache

    keys = write_benchmark(tmp_path, Size(4, 7, 12, 18, 50), val=9, test=21)
    dataset = InputCache().dataset(check_settings(load_config("configs/tce.py:mit_states", keys)))
    sizes = {name: len(features) for name, features in dataset.features.items()}
    assert sizes == {"train": 50, "val": 9, "test": 21}
    assert len(dataset.labels.vocabulary.all_pairs()) == 28


@pytest.mark.parametrize("name", ["hidc:ut_zappos", "tce:mit_states", "attr_as_op:ut_zappos"])
def test_pytorchs_loss_and_gradient_equal_the_projects(name):
    pytest.importorskip("torch", reason="needs the benchmark extra")
    from benchmarks.cases import Case
    from benchmarks.training import compare

    case = Case(name)
    for form in ("Plain", "Factored"):
        error, _ = compare(case, form)
        assert error < 1e-5


@pytest.mark.parametrize(
    ("shoe", "name"), [((20, 25, 20), "black"), ((170, 30, 40), "firebrick"), ((255,) * 3, "pink")]
)
def test_a_shoes_colour_ignores_the_white_around_it(shoe, name):
    from benchmarks.long_tail import name_colour

    pixels = np.full((10, 10, 3), 255, np.uint8)
    pixels[:2] = shoe
    assert name_colour(pixels) == name


def test_a_thinned_benchmark_keeps_every_pair_and_all_it_is_scored_on(toy, tmp_path):
    from benchmarks.thin import write_table

    write_table(str(toy), str(tmp_path / "thin.csv"), 0.1)
    rows = [line.split(",") for line in (tmp_path / "thin.csv").read_text().splitlines()[1:]]
    whole = read_benchmark(as_path(toy), "natural").rows
    kept = collections.Counter(tuple(row[1:]) for row in rows)
    counts = collections.Counter((*row.labels, row.split) for row in whole)
    assert kept == {key: 3 if key[2] == "train" else n for key, n in counts.items()}  # Of 24.
