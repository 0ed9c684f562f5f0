"""The cache never changes an answer. Its network here gives each picture's mean colour."""

import json
import os
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from etils import epath
from PIL import Image

from feature_extraction import InputError, batches
from feature_extraction.cache import FeatureCache, Images
from feature_extraction.common import digests
from feature_extraction.common.cache_folder import cache_folder, keep_copy, trim, usage
from feature_extraction.common.mapped import mapped
from feature_extraction.encoder import Encoder
from feature_extraction.images import Preprocessing

from ..support import run

RECIPE = {"backbone": "mean", "weights": "none", "weights_sha256": "", "preprocessing": {}}
COUNT = 12


class MeanColour(Encoder):
    preprocessing, fixed_batch_size = Preprocessing(4, 4), 2
    sizes = types.MappingProxyType({"features": 3, "wide": 300})

    def __init__(self):
        self.count = 0

    def __call__(self, pixels, is_many):
        self.count += int(pixels.any(axis=(1, 2, 3)).sum())
        means = pixels.mean(axis=(1, 2), dtype=np.float32)
        return {"features": means, "wide": np.tile(means, 100)}


@pytest.fixture
def paths(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "_SHARD_SIZE", 4)
    made = [epath.Path(tmp_path / f"{number}.bmp") for number in range(COUNT)]
    for number, path in enumerate(made):
        Image.new("RGB", (4, 4), (number, 1, 2)).save(path)
        os.utime(path, ns=(0, 0))
    return made


def get(paths, recipe=RECIPE, **options):
    """Gives each picture's red, and how many were computed, as a new process would."""
    network = MeanColour()
    values, _ = FeatureCache(recipe, lambda: network).get(Images.of(paths), ["all"], **options)
    assert (values == np.tile(values[:, :3], 101)).all()
    return values[:, 0].tolist(), network.count


def shards():
    return sorted((cache_folder() / "features").iterdir())


def test_rows_are_found_by_content_and_recipe(paths):
    assert get(paths[:2], keeps=False) == ([0, 1], 2)
    assert get([*paths[:5], paths[0]]) == ([0, 1, 2, 3, 4, 0], 5)
    assert get([paths[5], paths[1].read_bytes(), paths[0]]) == ([5, 1, 0], 1)
    assert get(paths[:2], RECIPE | {"preprocessing": {"flip": True}}) == ([0, 1], 2)


def test_rows_that_exceed_half_precision_are_refused(paths):
    class Loud(MeanColour):
        def __call__(self, pixels, is_many):
            return {name: 1e5 * rows for name, rows in super().__call__(pixels, is_many).items()}

    with pytest.raises(InputError, match=r"exceeds half precision\. Set finetune\.cache=False"):
        FeatureCache(RECIPE, Loud, dtype=np.float16).fill(Images.of(paths))


@pytest.mark.parametrize("is_remembered", [False, True])
def test_a_change_that_keeps_the_size_and_time_is_noticed(paths, monkeypatch, is_remembered):
    if is_remembered:
        monkeypatch.setattr(digests, "_BYTES_WORTH_A_RECORD", 0)
        monkeypatch.setattr(digests, "_SETTLING_SECONDS", -1)
    get(paths)
    time.sleep(0.02)  # A tick of the file system's clock.
    os.rename(paths[0], spare := paths[0].with_name("spare"))
    os.rename(paths[1], paths[0])
    os.rename(spare, paths[1])
    Image.new("RGB", (4, 4), (99, 1, 2)).save(paths[2])
    os.utime(paths[2], ns=(0, 0))
    assert get(paths[:4]) == ([1, 0, 99, 3], 1)
    if is_remembered:
        monkeypatch.setattr(digests, "_read_digests", lambda unknown: [0 / 0 for _ in unknown])
        assert get(paths[:4]) == ([1, 0, 99, 3], 0)


@pytest.mark.parametrize("seed", range(40))
def test_any_damage_costs_only_time(paths, monkeypatch, seed):
    monkeypatch.setattr(digests, "_BYTES_WORTH_A_RECORD", 0)
    monkeypatch.setattr(digests, "_SETTLING_SECONDS", -1)
    get(paths)
    random = np.random.RandomState(seed)
    for path in [shards()[seed % 3], *(cache_folder() / "digests").iterdir()]:
        content = bytearray(path.read_bytes())
        at = random.randint(min(len(content), random.choice([400, 10**6])))  # Often in the header.
        content[at] ^= 1 << random.randint(8)
        path.write_bytes(bytes(content[: at if seed % 4 == 0 else None]))
    reds, computed = get(paths)
    assert reds == list(range(COUNT))
    assert computed <= 4
    assert get(paths) == (reds, 0)


def test_writers_and_a_cleaner_at_once_all_get_their_answers(paths, monkeypatch):
    monkeypatch.setenv("HIDC_TCE_CACHE_GIGABYTES", "1e-5")
    with ThreadPoolExecutor(6) as pool:
        answers = pool.map(lambda start: get(paths[start % 3 :])[0], range(24))
        assert list(answers) == [list(range(start % 3, COUNT)) for start in range(24)]


def test_threads_that_copy_one_image_all_finish():
    path, ready = cache_folder() / "images/one", threading.Barrier(3)

    def copy(_):
        ready.wait()
        keep_copy(path, b"whole" * 10**6)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(copy, range(3)))
    path.write_bytes(b"who")
    keep_copy(path, b"whole")
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"whole"]


def test_what_was_used_longest_ago_goes_first(paths, monkeypatch):
    for age, start in enumerate([0, 4]):
        before = set(shards()) if start else set()
        get(paths[start : start + 4])
        (new,) = set(shards()) - before
        os.utime(new, (age, age))
    limit = 2.5 * usage()["features"] / 2
    monkeypatch.setenv("HIDC_TCE_CACHE_GIGABYTES", str(limit / 1e9))
    assert get(paths[:4])[1] == 0
    get(paths[8:])
    assert sum(usage().values()) <= limit
    assert [get(paths[at : at + 4], keeps=False)[1] for at in (0, 4, 8)] == [0, 4, 0]


def test_what_a_run_still_needs_outlasts_the_limit(paths, monkeypatch, caplog):
    monkeypatch.setenv("HIDC_TCE_CACHE_GIGABYTES", "0")
    keep_copy(copy := cache_folder() / "images/one", b"needed")
    matrix = mapped(cache_folder() / "indexes/one", "state", 2, lambda: [np.eye(2)])
    FeatureCache(RECIPE, MeanColour).fill(Images.of(paths))
    assert get(paths)[1] == 0
    assert matrix.tolist() == [[1, 0], [0, 1]]
    assert set(usage()) == {"images", "features"}
    assert "Raise HIDC_TCE_CACHE_GIGABYTES" in caplog.text
    os.utime(copy, (0, 0))
    trim()
    assert not usage()
    monkeypatch.setenv("HIDC_TCE_CACHE_GIGABYTES", "20GB")
    with pytest.raises(InputError, match="must be a number of gigabytes, not '20GB'"):
        trim()


def test_the_command_shows_and_clears_only_what_is_the_caches(paths, tmp_path):
    get(paths)
    (cache_folder() / "notes.txt").write_text("mine")
    os.symlink(tmp_path, cache_folder() / "features/link")
    size = sum(os.lstat(path).st_size for path in shards())
    summary = json.loads(run("hidc_tce_jax.cache", "--json")[0])
    assert (summary["parts"], summary["limit"]) == ({"features": size}, 20e9)
    assert "holds 0.0 MB. Its limit is 20 GB" in run("hidc_tce_jax.cache", "--clear")[0]
    assert not shards()
    assert (cache_folder() / "notes.txt").exists()
    assert get(paths) == (list(range(COUNT)), COUNT)


@pytest.mark.parametrize("at", [2, 17, 19, 260, -1])
def test_a_damaged_index_is_made_again(at):
    path, matrix = cache_folder() / "indexes/one", np.arange(6.0).reshape(3, 2)
    mapped(path, "state", 3, lambda: np.split(matrix, [1]))
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(bytes(content))
    np.testing.assert_array_equal(mapped(path, "state", 3, lambda: [matrix]), matrix)
    np.testing.assert_array_equal(mapped(path, "state", 3, list), matrix)
