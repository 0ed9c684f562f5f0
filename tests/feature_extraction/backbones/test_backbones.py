import functools
import json

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image
from safetensors.numpy import load_file, save_file

from feature_extraction import InputError, extract_features, load_features
from feature_extraction.backbones import transformer
from feature_extraction.backbones.tower import Outputs
from feature_extraction.common.lists import split_paths
from feature_extraction.encoder import encode
from feature_extraction.images import Preprocessing, decode
from feature_extraction.pooling import POOLINGS, pool
from feature_extraction.recipes import Options, follow_recipe, load_tower, make_recipe
from feature_extraction.weights import find_weights

from ...support import write_t7
from .backbone_cases import NAMES, RECORDED, few, split_into_shards, write_model, write_picture

CASES = json.loads(RECORDED.read_text())
RENAMED, REFUSED = map(json.loads(NAMES.read_text()).get, ("renamed", "refused"))


@pytest.fixture
def dinov2(tmp_path):
    return write_model(tmp_path / "model", CASES["dinov2"])


def recipe_of(path, **options):
    return make_recipe(find_weights(str(path)), Options(**options))


def parameters_of(path):
    weights = find_weights(str(path))
    return jax.device_get(jax.tree.leaves(load_tower(make_recipe(weights), weights)[0]))


@pytest.mark.parametrize("name", CASES)
def test_a_random_model_gives_what_transformers_gave(name, tmp_path):
    model, store = write_model(tmp_path / "model", CASES[name]), tmp_path / "store"
    options = {"resolution": 56} if "resnet" in name else {}
    extract_features(write_picture(tmp_path / "p"), store, weights=model, batch_size=1, **options)
    for array, expected in CASES[name]["expected"].items():
        loaded = load_features(store, array=array)
        error = np.linalg.norm(few(loaded.features[0]) - expected) / np.linalg.norm(expected)
        assert error < 2e-5, array
    assert loaded.recipe["backbone"] == name.partition("-")[0]


def test_the_transformer_lowers_for_gpu_and_tpu_at_full_precision():
    design = transformer.TransformerConfig(
        8, 1, 8, patch=16, side=14, heads=2, epsilon=1e-6, activation="gelu"
    )
    model = nnx.eval_shape(lambda: transformer.VisionTransformer(design, nnx.Rngs(0)))
    options = {"preprocessing": Preprocessing(), "poolings": tuple(POOLINGS)}
    call = jax.jit(functools.partial(encode.__wrapped__, **options))
    pixels = jax.ShapeDtypeStruct((2, 224, 224, 3), np.uint8)
    lines = jax.export.export(call, platforms=["cuda", "tpu"])(model, pixels).mlir_module()
    products = [line for line in lines.splitlines() if "stablehlo.dot_general" in line]
    assert len(products) >= 8
    assert all("HIGHEST" in line or "lhs_precision_type = f32" in line for line in products)


def test_poolings_equal_their_definitions():
    maps = np.random.RandomState(0).randn(2, 3, 4, 5).astype(np.float32)
    arrays = pool(Outputs([jax.numpy.asarray(maps * n) for n in (1, 2, 3, 4)]), list(POOLINGS))
    cells = maps.reshape(2, 12, 5)
    expected = {
        "stage1": cells.sum(1) / 12,
        "features": cells.sum(1) / 3,
        "stage2_std": 2 * np.sqrt((cells**2).mean(1) - cells.mean(1) ** 2),
        "stage1_grid": np.hstack(
            [cells[:, np.add([0, 1, 4, 5], corner)].mean(1) for corner in (0, 2, 4, 6)]
        ),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(arrays[name], values, rtol=1e-4, atol=1e-6, err_msg=name)
    assert not {"stage4", "stage3_covariance"} & set(arrays)


@pytest.mark.parametrize("channels", [5, 128, 150])
def test_covariance_equals_numpys_on_channels_that_are_folded_to_64(channels):
    maps = 3 + np.random.RandomState(0).randn(1, 3, 4, channels).astype(np.float32)
    folded = [maps[0, :, :, first::64].sum(axis=2).ravel() for first in range(min(channels, 64))]
    actual = np.asarray(POOLINGS["covariance"].apply(jax.numpy.asarray(maps)))[0]
    expected = np.cov(folded, bias=True)[np.triu_indices(len(folded))]
    np.testing.assert_allclose(actual * np.abs(actual), expected, atol=1e-5)


def test_the_whole_view_keeps_the_edges_that_the_crop_cuts_off(tmp_path):
    pixels = np.zeros((20, 60, 3), np.uint8)
    pixels[:, :6] = 255
    Image.fromarray(pixels).save(tmp_path / "wide.png")
    crop, whole = (
        decode((tmp_path / "wide.png").read_bytes(), Options(view, 40).apply(Preprocessing()), "")
        for view in ("crop", "whole")
    )
    assert crop.shape == whole.shape == (40, 40, 3)
    assert crop.max() == 0
    assert whole.mean() == pytest.approx(25.5, abs=0.5)


def test_the_flipped_view_is_the_mean_of_a_picture_and_its_mirror_image(dinov2, tmp_path):
    folder = write_picture(tmp_path / "photos", (64, 48))
    with Image.open(folder / "picture.png") as picture:
        picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(folder / "mirror.png")
    for flip in (False, True):
        extract_features(folder, tmp_path / str(flip), weights=dinov2, view="whole", flip=flip)
    plain, flipped = (load_features(tmp_path / n, array="all").features for n in ("False", "True"))
    assert np.abs(plain[0] - plain[1]).max() > 0.05
    np.testing.assert_allclose(flipped, [plain.mean(0)] * 2, atol=1e-4)
    with pytest.raises(InputError, match=r"whole at 32\) than these .*whole at 32, flipped too"):
        extract_features(folder, tmp_path / "False", weights=dinov2, view="whole", flip=True)


def test_arrays_are_joined_in_the_order_asked_for(dinov2, tmp_path):
    store = tmp_path / "store"
    extract_features(write_picture(tmp_path / "photos"), store, weights=dinov2, poolings=["std"])
    joined = load_features(store, array="stage[23]_std, features")
    assert joined.arrays == ("stage2_std", "stage3_std", "features")
    alone = [load_features(store, array=name).features for name in joined.arrays]
    np.testing.assert_array_equal(joined.features, np.hstack(alone))
    assert load_features(store, array="all").features.shape == (1, 9 * 12)
    with pytest.raises(InputError, match=r"has no array stage\*_max"):
        load_features(store, array="features,stage*_max")


def test_a_recipe_needs_only_the_weights_file_again(dinov2, tmp_path, caplog):
    recipe = json.loads(json.dumps(recipe_of(dinov2)))
    assert recipe["network"]["heads"] == 3
    (tmp_path / "alone").mkdir()
    write_t7(tmp_path / "alone/pytorch_model.bin", load_file(dinov2 / "model.safetensors"))
    pixels = np.random.RandomState(0).randint(0, 256, (1, 32, 32, 3), np.uint8)
    first, second = (
        follow_recipe(recipe, find_weights(str(path)))(pixels)["features"]
        for path in (dinov2, tmp_path / "alone")
    )
    np.testing.assert_array_equal(first, second)
    assert recipe_of(tmp_path / "alone")["preprocessing"]["crop"] == 224
    assert "There is no config.json beside" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"view": "hole"}, "no view hole. Did you mean whole"),
        ({"resolution": 10**6}, "from 32 to 2048"),
        ({"poolings": "sdt"}, "no pooling sdt"),
    ],
)
def test_a_wrong_option_is_named_before_anything_is_written(dinov2, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        extract_features(write_picture(tmp_path / "p"), tmp_path / "s", weights=dinov2, **options)
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", "{", "config.json of .* is not usable"),
        ("config.json", "[1]", "config.json of .* is not usable"),
        ("config.json", '{"hidden_act": "silu"}', "hidden_act is silu"),
        ("config.json", '{"num_attention_heads": 5}', "12, does not fit 5 heads"),
        ("preprocessor_config.json", '{"size": {"height": 8, "width": 16}}', "not a square"),
        ("preprocessor_config.json", '{"image_std": [1, 0, 1]}', "above 0"),
        ("preprocessor_config.json", '{"image_mean": [NaN, 0, 1]}', "finite"),
    ],
)
def test_unusable_settings_files_are_named(dinov2, name, content, message):
    (dinov2 / name).write_text(content)
    with pytest.raises(InputError, match=message):
        follow_recipe(recipe_of(dinov2), find_weights(str(dinov2)))


@pytest.mark.parametrize("half", [np.float16, jax.numpy.bfloat16])
def test_weights_saved_in_half_precision_are_computed_with_in_full(dinov2, half):
    file, actual = dinov2 / "model.safetensors", []
    pixels = np.random.RandomState(0).randint(0, 256, (1, 32, 32, 3), np.uint8)
    rounded = {name: tensor.astype(half) for name, tensor in load_file(file).items()}
    for kind in (half, np.float32):
        save_file({name: tensor.astype(kind) for name, tensor in rounded.items()}, file)
        actual.append(follow_recipe(recipe_of(dinov2), find_weights(str(file)))(pixels)["features"])
    np.testing.assert_array_equal(*actual)


def test_a_picture_must_hold_one_patch(tmp_path):
    tensors = CASES["vit"]["tensors"].replace(":12x3x8x8", ":12x3x40x40")
    with pytest.raises(InputError, match="at least this backbone's patch size, 40, not 32"):
        parameters_of(write_model(tmp_path, CASES["vit"] | {"tensors": tensors}))


@pytest.mark.parametrize("name", RENAMED)
def test_a_state_dict_of_transformers_5_gives_the_network_of_its_saved_file(name, tmp_path):
    saved = load_file(write_model(tmp_path, CASES[name]) / "model.safetensors")
    write_t7(tmp_path / "state.pt", {RENAMED[name][key]: saved[key] for key in saved})
    np.testing.assert_equal(*(parameters_of(path) for path in (tmp_path / "state.pt", tmp_path)))


@pytest.mark.parametrize("name", REFUSED)
def test_a_related_design_is_refused_by_its_name(name, tmp_path):
    for tensors in REFUSED[name]:
        write_model(
            tmp_path, {"tensors": tensors, "files": {"config.json": {"hidden_act": "silu"}}}
        )
        with pytest.raises(InputError, match=f"weights of {name.partition('-')[0]}, which"):
            recipe_of(tmp_path)


@pytest.mark.parametrize("form", [(), ("pytorch_model.bin", write_t7)])
def test_shards_give_the_network_of_the_whole_file_from_a_folder_or_the_hub(dinov2, hub, form):
    whole = parameters_of(dinov2)
    hub.commit({p.name: p.read_bytes() for p in split_into_shards(dinov2, *form).iterdir()})
    names = [dinov2, *dinov2.glob("*.index.json"), "owner/large"]
    for name in names:
        np.testing.assert_equal(parameters_of(name), whole)
    assert len({recipe_of(name)["weights_sha256"] for name in names}) == 1


def test_every_shard_enters_the_digest_and_a_missing_one_is_named(dinov2):
    digests = {find_weights(str(split_into_shards(dinov2))).sha256}
    for shard in (shards := sorted(dinov2.glob("*.safetensors"))):
        save_file({name: tensor + 1 for name, tensor in load_file(shard).items()}, shard)
        digests.add(find_weights(str(dinov2)).sha256)
    assert len(digests) == 4
    shards[1].unlink()
    with pytest.raises(InputError, match=r"lacks shards .*: model-00002-of-00003\.safetensors\."):
        find_weights(str(dinov2))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "Expecting"),
        ("{}", "it has no weight_map"),
        ('{"weight_map": {}}', "its weight_map must name files"),
        ('{"weight_map": {"a": 1}}', "expected string"),
        ('{"weight_map": {"a": "../model/model.safetensors"}}', ".* in its own folder"),
    ],
)
def test_an_unusable_index_is_named(dinov2, content, message):
    (dinov2 / "index.json").write_text(content)
    with pytest.raises(InputError, match=f"index.json is not an index of shards: {message}"):
        find_weights(str(dinov2 / "index.json"))


def test_other_networks_are_refused(dinov2):
    file = dinov2 / "model.safetensors"
    save_file(load_file(file) | {"embeddings.distillation_token": np.zeros((1, 1, 12))}, file)
    with pytest.raises(InputError, match=r"DINOv2 .*unknown: embeddings\.distillation_token"):
        follow_recipe(recipe_of(dinov2), find_weights(str(dinov2)))
    save_file({"blocks.0.attn.qkv.weight": np.zeros(2)}, file)
    with pytest.raises(InputError, match=r"is not a ResNet-18, .* It holds: blocks\.0\.attn"):
        recipe_of(dinov2)
    save_file({"conv1.weight": np.zeros(2, np.int8)}, file)
    with pytest.raises(InputError, match="has I8 tensors"):
        recipe_of(dinov2)


def test_a_hub_model_without_safetensors_is_read_from_its_pytorch_file(dinov2, hub):
    write_t7(dinov2 / "pytorch_model.bin", load_file(dinov2 / "model.safetensors"))
    hub.commit(
        {path.name: path.read_bytes() for path in dinov2.iterdir() if path.suffix != ".safetensors"}
    )
    assert recipe_of("owner/old-model")["network"]["heads"] == 3


def test_a_comma_in_an_existing_path_is_no_separator(tmp_path):
    (odd := tmp_path / "red, blue").mkdir()
    assert split_paths(f"{odd}") == (str(odd),)
    assert split_paths(f"a/b, c/d,{odd},e") == ("a/b", "c/d", str(odd), "e")
    assert split_paths("") == ()
