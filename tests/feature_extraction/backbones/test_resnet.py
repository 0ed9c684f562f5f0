import functools
import re

import jax
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from feature_extraction import InputError, batches, extract_features, load_features
from feature_extraction.backbones.convolution import for_many_images
from feature_extraction.backbones.resnet import RESNETS, ResNet
from feature_extraction.backbones.resnet_weights import convert_resnet
from feature_extraction.encoder import encode
from feature_extraction.images import Preprocessing
from feature_extraction.pooling import pool
from feature_extraction.weights import PAPERS_WEIGHTS, find_weights
from hidc_tce_jax.checking.inputs import random_resnet18

from ...support import SAMPLES, write_t7


def slow_resnet18(tensors, image):
    """One channels-first image through PyTorch's definitions, with batch norm not folded."""

    def windows(x, size, stride, fill):
        x = np.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2], constant_values=fill)
        return sliding_window_view(x, (size, size), axis=(1, 2))[:, ::stride, ::stride]

    def layer(x, convolution, norm, stride):
        kernel = tensors[f"{convolution}.weight"]
        x = np.tensordot(kernel, windows(x, kernel.shape[-1], stride, 0), ([1, 2, 3], [0, 3, 4]))
        parts = ("weight", "bias", "running_mean", "running_var")
        weight, bias, mean, variance = (tensors[f"{norm}.{p}"][:, None, None] for p in parts)
        return (x - mean) / np.sqrt(variance + 1e-5) * weight + bias

    x = windows(layer(image, "conv1", "bn1", 2).clip(0), 3, 2, -np.inf).max(axis=(3, 4))
    pooled = []
    for stage in (1, 2, 3, 4):
        for block in (0, 1):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
            y = layer(x, f"{name}.conv1", f"{name}.bn1", stride).clip(0)
            y = layer(y, f"{name}.conv2", f"{name}.bn2", 1)
            if stride == 2:
                x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", 2)
            x = (x + y).clip(0)
        pooled.append(x.mean(axis=(1, 2)))
    return pooled


@pytest.mark.parametrize("prepare", [lambda model: model, for_many_images])
def test_every_stage_equals_a_slow_transcription(prepare):
    tensors, image = random_resnet18(seed=1), np.random.RandomState(0).randn(3, 64, 48)
    model = prepare(convert_resnet(tensors, "resnet18", "random"))
    assert (model.stages[3][1].layers[0].kernel.ndim == 3) == (prepare is for_many_images)
    with jax.default_matmul_precision("highest"):
        pooled = jax.jit(lambda m, x: pool(m(x), ()))(
            model, np.float32(image.transpose(1, 2, 0)[None])
        )
    names = ("stage1", "stage2", "stage3", "features")
    for name, expected in zip(names, slow_resnet18(tensors, image), strict=True):
        np.testing.assert_allclose(pooled[name][0], expected, rtol=1e-4, atol=1e-4)


def test_the_network_lowers_for_gpu_and_tpu_at_full_precision():
    model = ResNet(RESNETS["resnet18"])
    call = jax.jit(
        functools.partial(encode.__wrapped__, preprocessing=Preprocessing(), poolings=())
    )
    pixels = jax.ShapeDtypeStruct((128, 224, 224, 3), np.uint8)
    exported = jax.export.export(call, platforms=["cuda", "tpu"])(model, pixels)
    lines = exported.mlir_module().splitlines()
    convolutions = [line for line in lines if "stablehlo.convolution" in line]
    assert len(convolutions) >= 20
    assert all("HIGHEST" in line for line in convolutions)
    assert not any("custom_call" in line for line in lines)


@pytest.mark.hub
def test_real_photos_equal_pytorch(reference_data, ut_zappos, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "MANY_IMAGES", 1)
    with np.load(reference_data / "ut-zap50k/resnet18_a1_parity.npz") as saved:
        files, expected = saved["files"].tolist(), saved["stages"]
    store = tmp_path / "store"
    extract_features(ut_zappos / "images", store, weights="timm/resnet18.a1_in1k", files=files)
    names = ("stage1", "stage2", "stage3", "features")
    for name, wanted in zip(names, np.split(expected, [64, 192, 448], axis=1), strict=True):
        errors = np.linalg.norm(load_features(store, array=name).features - wanted, axis=1)
        assert (errors / np.linalg.norm(wanted, axis=1)).max() < 1e-4


def test_transformers_names_give_the_same_network():
    def rename(name):
        name = re.sub(r"^conv1", "embedder.embedder.convolution", name)
        name = re.sub(r"^bn1", "embedder.embedder.normalization", name)
        for old, new in {
            **{f"layer{n + 1}.": f"encoder.stages.{n}.layers." for n in range(4)},
            **{f"conv{n + 1}": f"layer.{n}.convolution" for n in range(2)},
            **{f"bn{n + 1}": f"layer.{n}.normalization" for n in range(2)},
            "downsample.0": "shortcut.convolution",
            "downsample.1": "shortcut.normalization",
        }.items():
            name = name.replace(old, new)
        return f"resnet.{name}".replace("resnet.fc", "classifier.1")

    tensors = random_resnet18(seed=0)
    renamed = {rename(name): tensor for name, tensor in tensors.items()}
    assert "resnet.encoder.stages.1.layers.0.shortcut.normalization.running_var" in renamed
    networks = (
        jax.tree.leaves(convert_resnet(state_dict, "resnet18", ""))
        for state_dict in (tensors, renamed)
    )
    for wanted, actual in zip(*networks, strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_every_conversion_fault_is_named_at_once():
    tensors = random_resnet18(seed=0)
    del tensors["layer2.0.bn1.bias"]
    tensors["layer1.2.conv1.weight"] = np.zeros(3)
    tensors["conv1.weight"] = np.zeros((64, 3, 3, 3))
    tensors["bn1.bias"][0] = np.nan
    faults = "missing: layer2.0.bn1.bias; unknown: layer1.2.conv1.weight; wrong shape: conv1.weight"
    with pytest.raises(InputError, match=faults + "; not finite: bn1.bias"):
        convert_resnet(tensors, "resnet18", "odd.pth")


def test_weights_load_from_a_torch_checkpoint(tmp_path):
    assert set(find_weights(str(SAMPLES / "torch/zip.t7")).read()) >= {"weight", "running_var"}
    write_t7(tmp_path / "parallel.pth", {"module.conv1.weight": np.ones(2)})
    assert find_weights(str(tmp_path / "parallel.pth")).read()["conv1.weight"].tolist() == [1, 1]


def test_weights_that_cannot_be_had_are_not_replaced(monkeypatch):
    asked = []

    def refuse(repository, filename, revision):
        asked.append(repository)
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    with pytest.raises(InputError, match=r"timm/resnet18.tv_in1k \(no route\)"):
        find_weights(PAPERS_WEIGHTS)
    with pytest.raises(InputError, match="no weights file"):
        find_weights("models/mistyped.safetensors")
    assert asked == ["timm/resnet18.tv_in1k"]
