import numpy as np
import pytest
from etils import epath

from feature_extraction import InputError, extract_features
from hidc_tce_jax.data.image_features import get_features

from ..support import write_images

FILES = ["b/1.png", "a/1.png"]


def from_npz(tmp_path, files, features=None):
    features = np.arange(len(files))[:, None] if features is None else features
    np.savez(tmp_path / "f.npz", features=features, files=files)
    return get_features(epath.Path(tmp_path / "images"), FILES, str(tmp_path / "f.npz"), "")


@pytest.mark.parametrize("prefix", ["", "images/", "C:\\data\\images\\"])
def test_rows_are_matched_by_name(tmp_path, prefix):
    found = from_npz(tmp_path, [prefix + name for name in ["a/1.png", "c/1.png", "b/1.png"]])
    assert found.values.tolist() == [[2], [0]]


def test_rows_that_cannot_be_used_are_named(tmp_path):
    with pytest.raises(InputError, match=r"no features for 1 of 2 images: b/1\.png"):
        from_npz(tmp_path, ["a/1.png"])
    with pytest.raises(InputError, match=r"several rows that could be b/1\.png"):
        from_npz(tmp_path, ["a/1.png", "x/b/1.png", "y/b/1.png"])
    with pytest.raises(InputError, match=r"NaN or infinite features for a/1\.png"):
        from_npz(tmp_path, FILES, np.array([[0], [np.inf]]))


def test_a_store_is_checked_against_the_images_and_the_weights(tmp_path, random_weights):
    images = epath.Path(write_images(tmp_path / "images", FILES))
    store, weights = str(tmp_path / "store"), str(random_weights)
    extract_features(images, store, weights=weights)
    given = get_features(images, FILES, store, weights)
    extracted = get_features(images, FILES, "", weights)
    np.testing.assert_array_equal(given.values, extracted.values)
    assert given.fingerprint == extracted.fingerprint
    assert len(list(tmp_path.glob("cache/hidc_tce_jax/features/*/store.json"))) == 1

    (tmp_path / "other.safetensors").write_bytes(b"other")
    with pytest.raises(InputError, match=r"but data\.weights is .*other\.safetensors"):
        get_features(images, FILES, store, str(tmp_path / "other.safetensors"))
    write_images(tmp_path / "images", ["a/1.png"], seed=5)
    with pytest.raises(InputError, match=r"is stale: a/1\.png changed"):
        get_features(images, FILES, store, "")
    assert get_features(images, FILES, "", weights).fingerprint != given.fingerprint


def test_wide_rows_are_put_in_order_whole(tmp_path):
    features = np.random.RandomState(0).randn(3, 70).astype(np.float32)
    found = from_npz(tmp_path, ["a/1.png", "c/1.png", "b/1.png"], np.asfortranarray(features))
    np.testing.assert_array_equal(found.values, features[[2, 0]])
