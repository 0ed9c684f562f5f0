"""Patterns, adapters, LoRA, the cache of frozen blocks, and augmentation."""

import functools
import shutil
import types

import jax
import numpy as np
import pytest
from etils import epath
from flax import nnx

from feature_extraction import InputError, frozen_blocks
from feature_extraction.backbones.convolution import convolve, fold_norms, with_fast_gradients
from feature_extraction.backbones.resnet_weights import unfolded_arrays
from feature_extraction.backbones.transformer import TransformerConfig, VisionTransformer
from feature_extraction.cache import FeatureCache, Images
from feature_extraction.common.compilation import compiler_options
from feature_extraction.encoder import normalised
from feature_extraction.images import decode
from feature_extraction.pooling import pool
from feature_extraction.recipes import Options, load_tower, make_recipe
from feature_extraction.tuning import arrays_of, first_arrays, plan_tuning, with_arrays
from feature_extraction.weights import find_weights

from ..image_text import CASES
from ..support import write_images
from .backbones.backbone_cases import write_model

SIZES = {"adapters": 3, "lora": 2}


@pytest.fixture(scope="module")
def load(tmp_path_factory, random_weights):
    @functools.cache
    def loaded(case):
        is_resnet = case == "resnet"
        path = (
            random_weights if is_resnet else write_model(tmp_path_factory.mktemp(case), CASES[case])
        )
        recipe = make_recipe(weights := find_weights(str(path)), Options(resolution=32))
        return recipe, *load_tower(recipe, weights)[:2]

    return loaded


@pytest.mark.parametrize(
    ("case", "patterns", "start", "rates"),
    [
        (
            "resnet",
            {"stages.3.1.*.*.bias": 1},
            7,
            {"stages.3.1.layers.0.bias": 1, "stages.3.1.layers.1.bias": 1},
        ),
        ("resnet", {"conv1.kernel": 0, "conv*": 2}, None, {"conv1.bias": 2}),
        (
            "vit",
            {"blocks.3.fc1.bias": 1, "blocks.2-10.fc1.bias": 2},
            2,
            {"blocks.2.fc1.bias": 2, "blocks.3.fc1.bias": 1},
        ),
        ("vit", {"class_token": 1}, None, {"class_token": 1}),
        ("siglip", {"class_token": 1}, 4, {"class_token": 1}),  # Its pooling's query.
    ],
)
def test_the_first_pattern_that_matches_gives_the_rate(load, case, patterns, start, rates):
    plan = plan_tuning(load(case)[1], list(patterns.items()), SIZES)
    assert (plan.start, dict(plan.rates), plan.additions) == (start, rates, ())


@pytest.mark.parametrize(
    ("case", "patterns", "message"),
    [
        ("resnet", {"layer4": 1}, "layer4 matches no array .* stages.0.0 to stages.3.1, and conv1"),
        ("resnet", {"stages.*.*.lora": 1}, "matches no array"),
        ("vit", {"blocks": 1, "blocks.3": 2}, "blocks.3 matches .* an earlier pattern"),
        ("vit", {"blocks": 0}, "nothing to fine-tune"),
        ("vit", {"blocks.3.lora.0": 0, "blocks.3.lora": 1}, "trained whole"),
    ],
)
def test_a_mistaken_pattern_is_named(load, case, patterns, message):
    with pytest.raises(InputError, match=message):
        plan_tuning(load(case)[1], list(patterns.items()), SIZES)


def test_adapters_and_lora_start_as_nothing_and_follow_their_equations(load):
    tower, random = load("vit")[1], np.random.RandomState(0)
    plan = plan_tuning(tower, [("blocks.3.adapters", 1), ("blocks.2.lora", 1)], SIZES)
    first, x = first_arrays(tower, plan, jax.random.key(0)), np.float32(random.randn(2, 5, 12))
    x = jax.device_put(x)
    for n in (2, 3):
        np.testing.assert_allclose(
            with_arrays(tower, first).blocks[n](x), tower.blocks[n](x), atol=1e-6
        )
    own = {path: np.float32(random.randn(*array.shape) / 2) for path, array in first.items()}
    tuned, block = with_arrays(tower, own), tower.blocks[3]
    assert block.adapters is None

    def adapter(n, y):
        down, down_bias, up, up_bias = (
            own[f"blocks.3.adapters.{n}.{layer}.{part}"]
            for layer in ("down", "up")
            for part in ("kernel", "bias")
        )
        return 0.1 * (np.maximum(np.asarray(y) @ down + down_bias, 0) @ up + up_bias)

    y = x + block.attend(block.norm1(x), block.norm1(x)) + adapter(0, x)
    np.testing.assert_allclose(tuned.blocks[3](x), block.with_mlp(y) + adapter(1, y), atol=1e-5)
    merged = {
        f"blocks.2.{name}.kernel": getattr(tower.blocks[2], name).kernel[...]
        + own[f"blocks.2.lora.{n}.lora_a"] @ own[f"blocks.2.lora.{n}.lora_b"]
        for n, name in enumerate(("query", "value"))
    }
    np.testing.assert_allclose(
        tuned.blocks[2](x), with_arrays(tower, merged).blocks[2](x), atol=1e-4
    )


@pytest.mark.parametrize(
    ("batch", "side", "size", "stride"),
    [
        *((2, *how) for how in [(1, 3, 1), (4, 3, 1), (4, 3, 2), (5, 3, 2), (4, 1, 2), (6, 7, 2)]),
        # Winograd's: part of a tile, one, and several with a rest.
        *((64, side, 3, 1) for side in (3, 4, 9)),
    ],
)
def test_a_convolutions_own_gradients_are_jaxs(batch, side, size, stride):
    random = np.random.RandomState(0)
    shapes = (batch, side, side, 3), (size, size, 3, 4)
    inputs = [np.float32(random.randn(*shape)) for shape in shapes]

    def jaxs(x, kernel, stride):
        how = (stride, stride), [(size // 2, size // 2)] * 2
        return jax.lax.conv_general_dilated(
            x, kernel, *how, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )

    def gradients(function):
        return jax.jit(jax.grad(lambda *x: (function(*x, stride) ** 2).sum(), (0, 1)))(*inputs)

    for found, wanted in zip(gradients(convolve), gradients(jaxs), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5 * abs(wanted).max())


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only a CPU's copy has barriers.")
def test_a_deep_transformers_gradient_does_not_add_up_its_branches_again_and_again():
    config = TransformerConfig(8, 12, 8, 2, 1e-6, "gelu", patch=2, side=4)
    tower = VisionTransformer(config, nnx.Rngs(0))
    x = np.float32(np.random.RandomState(0).randn(3, 17, 8))

    def compiled(tower):
        gradient = jax.grad(lambda x, tower: tower(x, 0).summary[:, 0].sum())
        return jax.jit(gradient, compiler_options=compiler_options(True)).lower(x, tower).compile()

    def most_inputs(program):
        return max(line.count("%") for line in program.as_text().splitlines() if "fusion(" in line)

    plain, fast = compiled(tower), compiled(copy := with_fast_gradients(tower))
    np.testing.assert_allclose(fast(x, copy), plain(x, tower), atol=1e-4)
    assert most_inputs(fast) < 50  # Without barriers, a single fused loop reads over 200 arrays.


def test_the_cache_notices_damage_and_a_change_and_minds_the_disk(load, tmp_path, monkeypatch):
    recipe, tower, steps = load("vit")
    folder = write_images(tmp_path / "images", [f"{n}.png" for n in range(9)])
    paths = sorted(epath.Path(folder).iterdir())

    def cached():
        return frozen_blocks.cached_blocks(recipe, tower, 2, Images.of(paths), 2)(np.arange(9))

    def check():
        pixels = np.stack([decode(path.read_bytes(), steps, "") for path in paths])
        wanted = tower(normalised(jax.device_put(pixels), steps)).summary
        np.testing.assert_allclose(
            tower(jax.device_put(np.float32(cached())), 2).summary, wanted, atol=5e-3
        )

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(total=9, free=9))
        with pytest.raises(InputError, match=r"would cache 0.00 GB .* finetune.cache=False"):
            cached()
    check()
    (file,) = (tmp_path / "cache/hidc_tce_jax/features").iterdir()
    assert 0 < file.stat().st_size - 9 * 17 * 12 * 2 < 600  # Half precision, and a header.
    file.write_bytes(file.read_bytes()[:-999] + b"\xff" * 999)
    check()
    write_images(folder, ["3.png"], seed=1)
    check()


def test_the_cache_may_be_deleted_while_it_is_read(load, tmp_path):
    recipe, tower, _ = load("vit")
    paths = sorted(epath.Path(write_images(tmp_path / "images", ["a.png", "b.png"])).iterdir())
    read = frozen_blocks.cached_blocks(recipe, tower, 2, Images.of(paths))
    before = read(np.arange(2))
    shutil.rmtree(tmp_path / "cache")
    np.testing.assert_array_equal(read(np.arange(2)), before)


def test_the_pass_that_keeps_the_blocks_keeps_the_features_too(load, tmp_path):
    recipe, tower, steps = load("vit")
    paths = sorted(epath.Path(write_images(tmp_path / "images", ["a.png", "b.png"])).iterdir())
    images, no_network = Images.of(paths), functools.partial(pytest.fail, "A second pass")
    frozen_blocks.cached_blocks(recipe, tower, 2, images, features=FeatureCache(recipe, no_network))
    found, names = FeatureCache(recipe, no_network).get(images, ["all"])
    pixels = np.stack([decode(path.read_bytes(), steps, "") for path in paths])
    wanted = pool(tower(normalised(jax.device_put(pixels), steps)), ())
    assert set(names) == set(wanted)
    assert frozen_blocks.cached_blocks(recipe, tower, 3, images)(np.arange(2)).shape == (2, 17, 12)
    np.testing.assert_allclose(found, np.hstack([wanted[name] for name in names]), atol=1e-5)


def test_a_rate_falls_by_depth(load):
    names = "last_norm.bias", "blocks.3.fc1.bias", "blocks.1.fc1.bias", "class_token"
    plan = plan_tuning(load("vit")[1], [(name, 1) for name in names], SIZES, depth_decay=0.5)
    assert dict(plan.rates) == dict(zip(names, [1, 1, 0.25, 0.0625], strict=True))


@pytest.mark.parametrize("case", ["vit", "siglip"])
def test_patch_dropout_keeps_the_class_token_and_other_patches_of_each_image(load, case):
    tower = load(case)[1]
    first, patches = int(tower.config.has_class_token), tower.config.side**2
    x = jax.device_put(np.tile(np.arange(first + patches, dtype="f4")[:, None], (50, 1, 12)))
    kept = np.asarray(tower.drop_patches(x, 0.75, jax.random.key(0)))[..., 0]
    assert (kept[:, :first] == 0).all()
    assert {len(set(row)) for row in kept} == {kept.shape[1]} == {first + patches // 4}
    assert set(kept[:, first:].ravel()) == set(range(first, first + patches))

    shapes = functools.partial(jax.eval_shape, lambda key: tower(x, 1, key, patch_dropout=(2, 0.5)))
    counts = [np.prod(maps.shape[1:3]) for maps in shapes(jax.random.key(0)).stages[1:]]
    assert counts == [patches, patches // 2, patches // 2]
    assert np.prod(shapes(None).stages[-1].shape[1:3]) == patches


@pytest.mark.parametrize("remat", [False, True])
def test_a_batch_norm_trains_as_pytorchs_and_is_folded_again(load, random_weights, remat):
    tower, tensors = load("resnet")[1], find_weights(str(random_weights)).read()
    plan = plan_tuning(tower, [("stages.3.1.layers.1", 1)], SIZES, with_norms=True)
    arrays = first_arrays(tower, plan, jax.random.key(0), unfolded_arrays(tower, tensors))
    x = np.float32(np.random.RandomState(0).rand(6, 1, 1, 512))

    @functools.partial(jax.jit, static_argnums=2)
    def run(tower, arrays, trains=False):
        tuned = with_arrays(tower, arrays)
        if trains:
            tuned.train()
        y = tuned(jax.device_put(x), 7, remat=remat).stages[-1][:, 0, 0]
        return y, {path: arrays_of(tuned)[path] for path in arrays}

    def transcribed(x, name, trains):
        y = x @ tensors[f"layer4.1.conv{name}.weight"][:, :, 1, 1].T  # One cell meets one tap.
        parts = "weight", "bias", "running_mean", "running_var"
        weight, bias, *running = (tensors[f"layer4.1.bn{name}.{part}"] for part in parts)
        mean, variance = (y.mean(axis=0), y.var(axis=0)) if trains else running
        moved = 0.9 * np.array(running) + 0.1 * np.array([mean, variance])
        return (y - mean) / np.sqrt(variance + 1e-5) * weight + bias, moved

    hidden = transcribed(x[:, 0, 0], 1, trains=False)[0].clip(0)
    for trains in (False, True):
        (y, statistics), (found, after) = transcribed(hidden, 2, trains), run(tower, arrays, trains)
        np.testing.assert_allclose(found, (x[:, 0, 0] + y).clip(0), atol=2e-3)
        moved = [after[f"stages.3.1.layers.1.norm.{name}"] for name in ("mean", "var")]
        np.testing.assert_allclose(moved, statistics, atol=1e-5)
    folded = fold_norms(after)
    assert len(folded) == 2
    np.testing.assert_allclose(run(tower, folded)[0], run(tower, after)[0], atol=1e-5)
