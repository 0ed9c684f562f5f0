import hashlib

import numpy as np
import pytest
from etils import epath

from feature_extraction import InputError, extract_features
from hidc_tce_jax.data.dataset import load_dataset
from hidc_tce_jax.data.extraction import Extraction
from hidc_tce_jax.data.image_features import open_features, side_by_side
from hidc_tce_jax.settings import DataSettings

from ..support import write_images

FILES = ["b/1.png", "a/1.png"]


def features_of(images, source, weights, files=FILES, **keys):
    settings = DataSettings(features=source, weights=weights, **keys)
    stored = [store.take(images, files) for store in open_features(settings)]
    return side_by_side(stored or Extraction(settings).run(images, files))


def from_npz(tmp_path, files, features=None):
    features = np.arange(len(files))[:, None] if features is None else features
    np.savez(tmp_path / "f.npz", features=features, files=files)
    return features_of(epath.Path(tmp_path / "images"), str(tmp_path / "f.npz"), "")


@pytest.mark.parametrize("prefix", ["", "images/", "C:\\data\\images\\"])
def test_rows_are_matched_by_name(tmp_path, prefix):
    found = from_npz(tmp_path, [prefix + name for name in ["a/1.png", "c/1.png", "b/1.png"]])
    assert found.values.tolist() == [[2], [0]]


def test_features_from_a_subfolder_fit_the_tables_longer_paths(tmp_path):
    np.savez(tmp_path / "f.npz", features=[[0], [1], [2]], files=["1.png", "a/1.png", "b/1.png"])
    files = [f"shop/photos/{name}" for name in FILES]
    found = features_of(epath.Path(tmp_path), str(tmp_path / "f.npz"), "", files)
    assert found.values.tolist() == [[2], [1]]


def test_rows_that_cannot_be_used_are_named(tmp_path):
    with pytest.raises(InputError, match=r"b/1\.png has no row"):
        from_npz(tmp_path, ["a/1.png"])
    with pytest.raises(InputError, match=r"b/1\.png could be any of x/b/1\.png, y/b"):
        from_npz(tmp_path, ["a/1.png", "x/b/1.png", "y/b/1.png"])
    with pytest.raises(InputError, match=r"NaN or infinite features for a/1\.png"):
        from_npz(tmp_path, FILES, np.array([[0], [np.inf]]))


def test_a_store_is_checked_against_the_images_and_the_weights(tmp_path, random_weights):
    images = epath.Path(write_images(tmp_path / "images", FILES))
    store, weights = str(tmp_path / "store"), str(random_weights)
    extract_features(images, store, weights=weights)
    given = features_of(images, store, weights)
    extracted = features_of(images, "", weights)
    np.testing.assert_array_equal(given.values, extracted.values)
    assert given.fingerprint == extracted.fingerprint
    assert len(list(tmp_path.glob("cache/hidc_tce_jax/features/*"))) == 1

    (tmp_path / "other.safetensors").write_bytes(b"other")
    with pytest.raises(InputError, match=r"but data\.weights is .*other\.safetensors"):
        features_of(images, store, str(tmp_path / "other.safetensors"))
    write_images(tmp_path / "images", ["a/1.png"], seed=5)
    with pytest.raises(InputError, match=r"is stale: a/1\.png changed"):
        features_of(images, store, "")
    assert features_of(images, "", weights).fingerprint != given.fingerprint


def test_two_tables_may_list_different_images_of_one_folder(tmp_path, random_weights):
    images = epath.Path(write_images(tmp_path / "images", FILES))
    first, second = (features_of(images, "", str(random_weights), [name]) for name in FILES)
    assert (first.values != second.values).any()


def test_wide_rows_are_put_in_order_whole(tmp_path):
    features = np.random.RandomState(0).randn(3, 70).astype(np.float32)
    found = from_npz(tmp_path, ["a/1.png", "c/1.png", "b/1.png"], np.asfortranarray(features))
    np.testing.assert_array_equal(found.values, features[[2, 0]])


def test_joined_files_are_matched_by_name_each(tmp_path):
    np.savez(tmp_path / "a.npz", features=[[1], [2]], files=FILES)
    np.savez(tmp_path / "b.npz", features=[[3, 4], [5, 6], [7, 8]], files=["x.png", *FILES[::-1]])
    both, turned = (
        features_of(
            epath.Path(tmp_path), f"{tmp_path}/{a}.npz,{tmp_path}/{b}.npz", "", arrays="all"
        )
        for a, b in ("ab", "ba")
    )
    assert both.values.tolist() == [[1, 7, 8], [2, 5, 6]]
    assert [source.size for source in both.sources] == [1, 2]
    assert both.fingerprint != turned.fingerprint


def test_an_array_that_extraction_would_not_give_is_named_first(tmp_path, random_weights):
    images = epath.Path(write_images(tmp_path / "images", FILES))
    with pytest.raises(InputError, match="has no array stage1_std"):
        features_of(images, "", str(random_weights), arrays="stage1_std")
    assert not list(tmp_path.glob("cache/hidc_tce_jax/features/*"))


def test_loading_a_data_set_hashes_each_image_once(tmp_path, random_weights, monkeypatch):
    names = [f"{a}_{o}/1.png" for a in ("red", "blue") for o in ("hat", "cup")]
    settings = DataSettings(
        root=str(write_images(tmp_path / "shop", names)), weights=str(random_weights), resolution=32
    )
    hashed, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(
        hashlib,
        "file_digest",
        lambda file, kind: hashed.append(file.name) or file_digest(file, kind),
    )
    load_dataset(settings, with_word_vectors=False)
    assert len([path for path in hashed if str(path).endswith(".png")]) == len(names)
