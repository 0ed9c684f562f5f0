import numpy as np
import pytest

from feature_extraction import InputError, load_features


def test_an_npz_from_another_system(tmp_path):
    files = np.array([b"a\\1.jpg", "./b/é.jpg".encode()])
    np.savez_compressed(tmp_path / "f.npz", features=np.float16([[1, 2], [3, 4]]), files=files)
    loaded = load_features(tmp_path / "f.npz")
    assert loaded.files == ["a/1.jpg", "b/é.jpg"]
    assert loaded.features.dtype == np.float32
    assert loaded.features.tolist() == [[1, 2], [3, 4]]
    assert loaded.recipe is None


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"features": np.zeros((2, 3))}, "lacks files; it holds: features"),
        ({"features": np.zeros(2), "files": ["a", "b"]}, "N x D"),
        ({"features": np.zeros((2, 3)), "files": ["a"]}, "2 rows of features for 1 files"),
        ({"features": np.zeros((1, 3)), "files": [7]}, "list of paths"),
        ({"features": np.zeros((1, 3)), "files": np.array(["a"], object)}, "pickled"),
    ],
)
def test_a_malformed_npz_is_explained(tmp_path, arrays, message):
    np.savez(tmp_path / "f.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load_features(tmp_path / "f.npz")


def test_other_paths_are_explained(tmp_path):
    with pytest.raises(InputError, match="no feature store or file"):
        load_features(tmp_path / "absent")
    with pytest.raises(InputError, match=r"has no store\.json"):
        load_features(tmp_path)
