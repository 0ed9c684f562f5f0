"""Converts a Transformers ViT, DINOv2 or CLIP state dict to the Flax network."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float

from feature_extraction.backbones.fit import Tensors, check_fit
from feature_extraction.backbones.vit import Design, VisionTransformer
from feature_extraction.errors import InputError

FAMILIES = {"vit": "ViT", "dinov2": "DINOv2", "clip": "CLIP"}

# From each family's names to the network's own, in order.
_RENAMINGS = {
    r"^(vit|dinov2|vision_model)\.": "",
    r"^embeddings\.(patch_embeddings\.projection|patch_embedding)\.": "patches.",
    r"^embeddings\.(cls_token|class_embedding)$": "class_token",
    r"^embeddings\.(position_embeddings|position_embedding\.weight)$": "positions",
    r"^pre_layrnorm\.": "first_norm.",
    r"^(post_)?layernorm\.": "last_norm.",
    r"^visual_projection\.": "projection.",
    r"^encoder\.layers?\.": "blocks.",
    r"\.(layernorm_before|layer_norm1)\.": ".norm1.",
    r"\.(layernorm_after|layer_norm2)\.": ".norm2.",
    r"\.(attention\.attention\.query|self_attn\.q_proj)\.": ".query.",
    r"\.(attention\.attention\.key|self_attn\.k_proj)\.": ".key.",
    r"\.(attention\.attention\.value|self_attn\.v_proj)\.": ".value.",
    r"\.(attention\.output\.dense|self_attn\.out_proj)\.": ".mix.",
    r"\.(intermediate\.dense|mlp\.fc1)\.": ".widen.",
    r"\.(output\.dense|mlp\.fc2)\.": ".narrow.",
    r"\.layer_scale1\.lambda1$": ".mix.scale",
    r"\.layer_scale2\.lambda1$": ".narrow.scale",
}
# Heads, CLIP's text tower, and what only training uses.
_UNUSED = re.compile(
    r"(classifier|pooler|text_model|text_projection)\.|logit_scale$"
    r"|embeddings\.(mask_token|position_ids)$"
)
_SIZE_GIVERS = ("patches.weight", "positions", "blocks.0.widen.weight")


def family_of(tensors: Tensors) -> str | None:
    """None if the tensors are not a vision transformer's."""
    names = set(map(_own_name, tensors))
    if "class_token" not in names:
        return None
    if "first_norm.weight" in names:
        return "clip"
    return "dinov2" if "blocks.0.mix.scale" in names else "vit"


def convert_transformer(
    tensors: Tensors, family: str, network: Mapping[str, Any], resolution: int, source: str
) -> VisionTransformer:
    """`network` has what the tensors do not show: `heads`, `epsilon` and `activation`."""
    complaint = f"{source} is not a Transformers {FAMILIES[family]} of the usual design"
    given = {own: t for name, t in tensors.items() if not _UNUSED.match(own := _own_name(name))}
    design = _design(given, family, network, resolution, complaint)
    model = nnx.eval_shape(lambda: VisionTransformer(design, nnx.Rngs(0)))
    if family == "clip":
        given.setdefault("patches.bias", np.zeros(design.width))
    given["class_token"] = given["class_token"].reshape(1, 1, -1)
    trained_side = math.isqrt(given["positions"].shape[-2] - 1)
    given["positions"] = given["positions"].reshape(1, *given["positions"].shape[-2:])
    shapes = dict(_shapes(model, has_scales=family == "dinov2"))
    shapes |= {
        "class_token": (1, 1, design.width),
        "positions": (1, 1 + trained_side**2, design.width),
    }
    check_fit(given, shapes, complaint)

    model.class_token = _parameter(given["class_token"])
    model.positions = _parameter(_resize_positions(given["positions"][0], design.side)[None])
    for name, layer in _layers(model):
        # DINOv2 scales each branch's output, which is folded into the layer before.
        weight, scale = given[f"{name}.weight"], given.get(f"{name}.scale", np.float32(1))
        if isinstance(layer, nnx.LayerNorm):
            layer.scale = _parameter(weight)
        else:
            kernel = weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T
            layer.kernel = _parameter(kernel.astype(np.float32) * scale)
        if layer.use_bias:
            layer.bias = _parameter(given[f"{name}.bias"].astype(np.float32) * scale)
    return model


def _own_name(name: str) -> str:
    for pattern, replacement in _RENAMINGS.items():
        name = re.sub(pattern, replacement, name)
    return name


def _design(
    given: Tensors, family: str, network: Mapping[str, Any], resolution: int, complaint: str
) -> Design:
    if unfit := [name for name in _SIZE_GIVERS if np.ndim(given.get(name, 0)) < 2]:
        raise InputError(f"{complaint} (missing: {', '.join(unfit)}).")
    width, *_, patch = given["patches.weight"].shape
    heads = network["heads"] or max(width // 64, 1)
    if width % heads:
        raise InputError(f"{complaint} (its width, {width}, does not fit {heads} heads).")
    if resolution % patch:
        lower = max(resolution // patch, 1) * patch
        raise InputError(
            f"The resolution must be a multiple of this backbone's patch size, {patch}, "
            f"such as {lower} or {lower + patch}, not {resolution}."
        )
    return Design(
        width=width,
        depth=len({name.split(".")[1] for name in given if name.startswith("blocks.")}),
        hidden=len(given["blocks.0.widen.weight"]),
        patch=patch,
        side=resolution // patch,
        heads=heads,
        epsilon=network["epsilon"],
        activation=network["activation"],
        norm_first=family == "clip",
        projection=len(given.get("projection.weight", ())),
    )


def _layers(model: VisionTransformer) -> Iterator[tuple[str, Any]]:
    for path, layer in nnx.iter_modules(model):
        if isinstance(layer, nnx.Conv | nnx.Linear | nnx.LayerNorm):
            yield ".".join(map(str, path)), layer


def _shapes(model: VisionTransformer, has_scales: bool) -> Iterator[tuple[str, tuple[int, ...]]]:
    """In PyTorch's order of axes."""
    for name, layer in _layers(model):
        if isinstance(layer, nnx.LayerNorm):
            shape = (layer.num_features,)
        else:
            shape = (layer.out_features, layer.in_features, *getattr(layer, "kernel_size", ()))
        yield f"{name}.weight", shape
        if layer.use_bias:
            yield f"{name}.bias", shape[:1]
        if has_scales and name.endswith((".mix", ".narrow")):
            yield f"{name}.scale", shape[:1]


def _parameter(values: np.ndarray) -> nnx.Param:
    return nnx.Param(jnp.asarray(values.astype(np.float32)))


def _resize_positions(
    positions: Float[np.ndarray, "trained width"], side: int
) -> Float[np.ndarray, "tokens width"]:
    trained = math.isqrt(len(positions) - 1)
    weights, grid = _bicubic(trained, side), positions[1:].reshape(trained, trained, -1)
    resized = np.einsum("ia,jb,abc->ijc", weights, weights, grid, optimize=True)
    return np.concatenate([positions[:1], resized.reshape(side**2, -1)])


def _bicubic(old: int, new: int) -> Float[np.ndarray, "new old"]:
    """PyTorch's interpolation. JAX's has another kernel: a = -0.5, and no repeated border."""
    a = -0.75
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d = np.abs(centres - taps)
    values = np.where(d <= 1, (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d - 1) * (d - 2) ** 2)
    weights = np.zeros((new, old))
    np.add.at(weights, (np.arange(new)[:, None], taps.clip(0, old - 1)), values)
    return weights
