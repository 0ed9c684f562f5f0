import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from feature_extraction import extract_features, load_features
from feature_extraction.backbones.positions import pick_positions
from feature_extraction.recipes import Options, is_same_network, make_recipe
from feature_extraction.weights import find_weights

from .backbone_cases import RECORDED, few, write_model, write_picture

CASES = json.loads(RECORDED.read_text())
POSITIONS = "vision_model.embeddings.position_embedding.weight"
SINKS = [(2, 0), (2, 13), (3, 13), (10, 13)]  # Those of siglip2-base-patch16-224.


def siglip(folder, size, change=lambda grid: grid):
    """Writes the recorded SigLIP, of 6 x 6 patches of 8 pixels, with a processor of this size."""
    case = CASES["siglip"]
    processor = case["files"]["preprocessor_config.json"] | {"size": size}
    write_model(folder, case | {"files": case["files"] | {"preprocessor_config.json": processor}})
    tensors = load_file(folder / "model.safetensors")
    tensors[POSITIONS] = change(tensors[POSITIONS].reshape(6, 6, -1)).reshape(-1, 12).copy()
    save_file(tensors, folder / "model.safetensors")
    return folder


def grid_with(sinks):
    grid = np.random.RandomState(0).randn(14, 14, 768).astype(np.float32)
    for sink in sinks:
        grid[sink] *= 1.7
    return grid


@pytest.mark.parametrize(
    ("sinks", "rows", "columns"),
    [
        (SINKS, [2, 3, 4, 5, 6, 7, 8, 10], [0, 4, 5, 6, 7, 8, 9, 13]),
        (SINKS, [3, 10], [0, 13]),
        (SINKS, sorted([*range(14), 3, 10]), sorted([*range(14), 3, 10])),
        ([], [5, 6, 7, 8], [5, 6, 7, 8]),
    ],
)
def test_the_sinks_and_the_middle_are_picked(sinks, rows, columns):
    grid = grid_with(sinks)
    np.testing.assert_array_equal(pick_positions(grid, len(rows)), grid[rows][:, columns])


def test_siglip_at_another_size_is_the_model_with_those_positions(tmp_path):
    def with_sink(grid):
        grid = grid / np.linalg.norm(grid, axis=2, keepdims=True)
        grid[0, 5] *= 5
        return grid

    photos = write_picture(tmp_path / "photos")
    whole = siglip(tmp_path / "whole", 48, with_sink)
    cut = siglip(tmp_path / "cut", 32, lambda grid: with_sink(grid)[:4][:, [1, 2, 3, 5]])
    extract_features(photos, tmp_path / "smaller", weights=whole, resolution=32)
    extract_features(photos, tmp_path / "own", weights=cut)
    smaller, own = (load_features(tmp_path / name, array="all") for name in ("smaller", "own"))
    np.testing.assert_array_equal(smaller.features, own.features)
    assert "picks_positions" not in own.recipe["preprocessing"]


def test_a_store_of_interpolated_positions_goes_on_with_them(tmp_path):
    photos, store, model = write_picture(tmp_path / "photos"), tmp_path / "store", tmp_path / "m"
    extract_features(photos, store, weights=siglip(model, 32))
    (photos / "second.png").write_bytes((photos / "picture.png").read_bytes() + b"\0")
    extract_features(photos, store, weights=siglip(model, 48), resolution=32)
    loaded = load_features(store)
    assert len(loaded.features) == 2
    for row in loaded.features:
        np.testing.assert_allclose(few(row), CASES["siglip"]["expected"]["features"], atol=1e-4)
    new = make_recipe(find_weights(str(model)), Options(resolution=32))
    assert not is_same_network(new, loaded.recipe)


@pytest.mark.parametrize("name", ["vit", "dinov2", "clip"])
def test_a_network_with_a_class_token_interpolates(name, tmp_path):
    weights = find_weights(str(write_model(tmp_path, CASES[name])))
    assert "picks_positions" not in make_recipe(weights, Options(resolution=64))["preprocessing"]
