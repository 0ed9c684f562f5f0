import os
import pickle
import zipfile

import numpy as np
import pytest
from etils import epath

from feature_extraction import InputError, load_features
from feature_extraction.torch_file import read_torch_file

from ..support import SAMPLES, write_t7

MATRIX = np.arange(12.0).reshape(3, 4)
FORMS = pytest.mark.parametrize("form", ["zip", "legacy"])


@FORMS
def test_files_written_by_pytorch(form):
    saved = read_torch_file(epath.Path(SAMPLES / f"torch/{form}.t7"))
    expected = dict.fromkeys(["features", "half", "bfloat16", "long", "parameter", "numpy"], MATRIX)
    expected |= {"transposed": MATRIX.T, "slice": MATRIX[1:, ::2], "bool": MATRIX > 5}
    expected |= {"scalar": 2.5, "empty": np.zeros((0, 4)), "numpy_scalar": "wet"}
    expected |= {"numpy_text": ["x", "é"], "numpy_objects": ["x", "yz"]}
    for name, value in expected.items():
        assert np.shape(saved[name]) == np.shape(value)
        np.testing.assert_array_equal(saved[name], value)
    assert saved["state_dict"]["running_var"].tolist() == [1, 1]
    assert load_features(SAMPLES / f"torch/{form}.t7").files == ["a/1.jpg", "b/é.jpg", "c/3.jpg"]


@FORMS
def test_real_feature_caches(reference_data, form):
    cache = load_features(reference_data / f"torch-files/features_{form}.t7")
    expected = load_features(reference_data / "ut-zap50k/resnet18_a1_parity.npz")
    assert cache.files == expected.files
    np.testing.assert_array_equal(cache.features, expected.features)


def test_real_cgqa_metadata(reference_data):
    path = epath.Path(reference_data / "torch-files/metadata_open_vocab_cgqa.t7")
    records = read_torch_file(path)
    assert len(records) == 39298
    assert (records[0]["attr"], records[0]["obj"]) == ("delicious", "picnic")


@FORMS
def test_a_file_cannot_run_code(form, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = tmp_path / "features.t7"
    if form == "legacy":
        write_t7(path, MakesFolder())
    else:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", pickle.dumps(MakesFolder()))
    with pytest.raises(InputError, match="mkdir, which is not plain data"):
        load_features(path)
    assert not (tmp_path / "ran").exists()


def test_a_tensor_cannot_reach_outside_its_storage(tmp_path):
    content = (SAMPLES / "torch/legacy.t7").read_bytes()
    offset_and_shape = b"QK\x00K\x03K\x04"
    assert offset_and_shape in content
    (tmp_path / "moved.t7").write_bytes(content.replace(offset_and_shape, b"QK\x09K\x03K\x04", 1))
    with pytest.raises(InputError, match="is damaged"):
        load_features(tmp_path / "moved.t7")


@FORMS
def test_a_file_cut_off_anywhere_is_refused(form, tmp_path):
    content = (SAMPLES / f"torch/{form}.t7").read_bytes()
    for length in [*range(0, len(content), 37), len(content) - 1]:
        (tmp_path / "cut.t7").write_bytes(content[:length])
        with pytest.raises(InputError, match=r"cut\.t7"):
            load_features(tmp_path / "cut.t7")
