"""Converts a Transformers ViT, DINOv2, CLIP or SigLIP state dict to the Flax networks."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float

from feature_extraction.backbones.state_dict import Tensors, check_fit
from feature_extraction.backbones.text import TextTransformer
from feature_extraction.backbones.transformer import TransformerConfig, VisionTransformer
from feature_extraction.backbones.transformer_settings import Variant
from feature_extraction.common.errors import InputError

# From each family's names to the network's own, in order.
_RENAMINGS = {
    r"^(vit|dinov2|vision_model)\.": "",
    r"^embeddings\.(patch_embeddings\.projection|patch_embedding)\.": "patches.",
    r"^embeddings\.(cls_token|class_embedding)$": "class_token",
    r"^embeddings\.(position_embeddings|position_embedding\.weight)$": "positions",
    r"^pre_layrnorm\.": "first_norm.",
    r"^((post_)?layernorm|final_layer_norm)\.": "last_norm.",
    r"^(visual_projection|head)\.(?=weight|bias)": "projection.",
    r"^head\.probe$": "class_token",
    r"^head\.attention\.(out_proj\.|in_proj_)": r"pooling.self_attn.\1",
    r"^head\.layernorm\.": "pooling.norm2.",
    r"^head\.": "pooling.",
    r"^encoder\.layers?\.": "blocks.",
    r"\.(layernorm_before|layer_norm1)\.": ".norm1.",
    r"\.(layernorm_after|layer_norm2)\.": ".norm2.",
    r"\.(attention\.attention\.query|self_attn\.q_proj)\.": ".query.",
    r"\.(attention\.attention\.key|self_attn\.k_proj)\.": ".key.",
    r"\.(attention\.attention\.value|self_attn\.v_proj)\.": ".value.",
    r"\.(attention\.output\.dense|self_attn\.out_proj)\.": ".out.",
    r"\.(intermediate\.dense|mlp\.fc1)\.": ".fc1.",
    r"\.(output\.dense|mlp\.fc2)\.": ".fc2.",
    r"\.layer_scale1\.lambda1$": ".out.scale",
    r"\.layer_scale2\.lambda1$": ".fc2.scale",
}
# Heads, the text tower, and what only training uses.
_UNUSED = re.compile(
    r"(classifier|pooler|text_model|text_projection)\.|logit_(scale|bias)$"
    r"|embeddings\.(mask_token|position_ids)$"
)
_TEXT = {r"^text_model\.": "", r"^text_projection\.": "projection."}
TOKEN_TABLE = "text_model.embeddings.token_embedding.weight"


def has_tensor(name: str, tensors: Tensors) -> bool:
    # Renaming is slow, and one block tells as much as all.
    names = (name for name in tensors if not re.search(r"layers?\.[1-9]", name))
    return {name, "class_token"} <= set(map(_our_name, names))


def trained_resolution(tensors: Tensors) -> int:
    """Returns the side in pixels that the position embeddings cover, or 0 without them."""
    names = (name for name in tensors if "embeddings." in name)
    shapes = {_our_name(name): tensors[name].shape for name in names}
    positions, patches = (shapes.get(name, ()) for name in ("positions", "patches.weight"))
    return math.isqrt(positions[-2]) * patches[-1] if len(positions) > 1 and patches else 0


def convert_transformer(
    variant: Variant, tensors: Tensors, network: Mapping[str, Any], resolution: int, source: str
) -> VisionTransformer:
    """`network` has what the tensors do not show: `heads`, `epsilon` and `activation`."""
    complaint = f"{source} is not a Transformers {variant.title} of the usual design"
    names = {name: _our_name(name) for name in tensors}
    given = {ours: tensors[name] for name, ours in names.items() if not _UNUSED.match(ours)}
    config = _config(given, network, "patches.weight", complaint)
    patch, start = given["patches.weight"].shape[-1], int(variant.has_class_token)
    if resolution % patch:
        lower = max(resolution // patch, 1) * patch
        raise InputError(
            f"The resolution must be a multiple of this backbone's patch size, {patch}, "
            f"such as {lower} or {lower + patch}, not {resolution}."
        )
    config = dataclasses.replace(
        config,
        patch=patch,
        side=resolution // patch,
        norm_first=variant.norm_first,
        has_class_token=variant.has_class_token,
    )
    model = nnx.eval_shape(lambda: VisionTransformer(config, nnx.Rngs(0)))
    if variant.norm_first:  # CLIP, whose patches have no bias.
        given.setdefault("patches.bias", np.zeros(config.width))
    if not variant.has_class_token:
        _name_pooling(given)
    given["class_token"] = given["class_token"].reshape(1, 1, -1)
    trained_side = math.isqrt(given["positions"].shape[-2] - start)
    given["positions"] = given["positions"].reshape(1, *given["positions"].shape[-2:])
    shapes = dict(_shapes(model, variant.has_scales))
    shapes |= {
        "class_token": (1, 1, config.width),
        "positions": (1, start + trained_side**2, config.width),
    }
    check_fit(given, shapes, complaint)

    first, grid = np.split(given["positions"][0], [start])
    model.class_token = _parameter(given["class_token"])
    model.positions = _parameter(
        np.concatenate([first, _resize_positions(grid, config.side)])[None]
    )
    _fill_layers(model, given)
    return model


def convert_text(
    variant: Variant, tensors: Tensors, network: Mapping[str, Any], source: str
) -> TextTransformer:
    """Without the token table, of which a text needs only a few rows."""
    complaint = f"{source} has no {variant.title} text tower of the usual design"
    own = (n for n in tensors if n.startswith("text_") and n != TOKEN_TABLE)
    names = {name: _our_name(_renamed(name, _TEXT)) for name in own}
    given = {ours: tensors[name] for name, ours in names.items() if not _UNUSED.match(ours)}
    config = _config(given, network, "projection.weight", complaint)
    config = dataclasses.replace(config, is_causal=variant.has_class_token)
    length = len(given["positions"])
    model = nnx.eval_shape(lambda: TextTransformer(config, length, nnx.Rngs(0)))
    check_fit(given, dict(_shapes(model, False)) | {"positions": (length, config.width)}, complaint)
    model.positions = _parameter(given["positions"][None])
    _fill_layers(model, given)
    return model


def _name_pooling(given: dict[str, np.ndarray]) -> None:
    """SigLIP's pooling is a block, whose first norm is the tower's last."""
    for kind in ("weight", "bias"):
        if (norm := given.pop(f"last_norm.{kind}", None)) is not None:
            given[f"pooling.norm1.{kind}"] = norm
        if (stacked := given.pop(f"pooling.self_attn.in_proj_{kind}", None)) is not None:
            for name, part in zip(
                ("query", "key", "value"), np.array_split(stacked, 3), strict=True
            ):
                given[f"pooling.{name}.{kind}"] = part


def _fill_layers(model: nnx.Module, given: dict[str, np.ndarray]) -> None:
    for name, layer in _layers(model):
        weight, bias = given.pop(f"{name}.weight"), given.pop(f"{name}.bias", None)
        if weight.ndim > 1:
            weight = weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T
        # DINOv2 scales each branch's output, which is folded into the layer before.
        if (scale := given.get(f"{name}.scale")) is not None:
            weight, bias = (np.asarray(part, np.float32) * scale for part in (weight, bias))
        setattr(layer, "scale" if weight.ndim == 1 else "kernel", _parameter(weight))
        if bias is not None:
            layer.bias = _parameter(bias)


def _our_name(name: str) -> str:
    return _renamed(name, _RENAMINGS)


def _renamed(name: str, renamings: Mapping[str, str]) -> str:
    for pattern, replacement in renamings.items():
        name = re.sub(pattern, replacement, name)
    return name


def _config(
    given: Tensors, network: Mapping[str, Any], needed: str, complaint: str
) -> TransformerConfig:
    size_givers = (needed, "positions", "blocks.0.fc1.weight")
    if unfit := [name for name in size_givers if np.ndim(given.get(name, 0)) < 2]:
        raise InputError(f"{complaint} (missing: {', '.join(unfit)}).")
    hidden, width = given["blocks.0.fc1.weight"].shape[:2]
    heads = network["heads"] or max(width // 64, 1)
    if width % heads:
        raise InputError(f"{complaint} (its width, {width}, does not fit {heads} heads).")
    return TransformerConfig(
        width=width,
        depth=len({name.split(".")[1] for name in given if name.startswith("blocks.")}),
        hidden=hidden,
        patch=0,
        side=0,
        heads=heads,
        epsilon=network["epsilon"],
        activation=network["activation"],
        projection=len(given.get("projection.weight", ())),
    )


def _layers(model: nnx.Module) -> Iterator[tuple[str, Any]]:
    for path, layer in nnx.iter_modules(model):
        if isinstance(layer, nnx.Conv | nnx.Linear | nnx.LayerNorm):
            yield ".".join(map(str, path)), layer


def _shapes(model: nnx.Module, has_scales: bool) -> Iterator[tuple[str, tuple[int, ...]]]:
    """In PyTorch's order of axes."""
    for name, layer in _layers(model):
        if isinstance(layer, nnx.LayerNorm):
            shape = (layer.num_features,)
        else:
            shape = (layer.out_features, layer.in_features, *getattr(layer, "kernel_size", ()))
        yield f"{name}.weight", shape
        if layer.use_bias:
            yield f"{name}.bias", shape[:1]
        if has_scales and name.endswith((".out", ".fc2")):
            yield f"{name}.scale", shape[:1]


def _parameter(values: np.ndarray) -> nnx.Param:
    # JAX would share a plain array's memory, which may be a view of a file that is later replaced.
    return nnx.Param(jnp.asarray(values.astype(np.float32, copy=values.flags.c_contiguous)))


def _resize_positions(
    positions: Float[np.ndarray, "trained width"], side: int
) -> Float[np.ndarray, "tokens width"]:
    trained = math.isqrt(len(positions))
    grid = positions.reshape(trained, trained, -1).astype(np.float32)
    shape = side, side, grid.shape[2]
    resized = jax.image.resize(grid, shape, "cubic-pytorch", antialias=False)
    return np.asarray(resized).reshape(side**2, -1)
