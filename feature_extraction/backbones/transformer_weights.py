"""Converts a Transformers ViT, DINOv2, CLIP or SigLIP state dict to the Flax networks."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from feature_extraction.backbones.positions import interpolate_positions, pick_positions
from feature_extraction.backbones.transformer import (
    TextTransformer,
    TransformerConfig,
    VisionTransformer,
)
from feature_extraction.backbones.transformer_settings import Variant
from feature_extraction.common.errors import InputError
from feature_extraction.common.hub import IMAGE_TEXT_WEIGHTS
from feature_extraction.images import Preprocessing
from feature_extraction.weights import Tensors, check_tensors

# Applied in order, these turn each family's names into the Flax network's. Transformers 5 has one
# set of names in the files that it saves, and another in `state_dict()`.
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
    r"^(encoder\.layers?|layers)\.": "blocks.",
    r"\.(layernorm_before|layer_norm1)\.": ".norm1.",
    r"\.(layernorm_after|layer_norm2)\.": ".norm2.",
    r"\.(attention\.attention\.query|(self_attn|attention)\.q_proj)\.": ".query.",
    r"\.(attention\.attention\.key|(self_attn|attention)\.k_proj)\.": ".key.",
    r"\.(attention\.attention\.value|(self_attn|attention)\.v_proj)\.": ".value.",
    r"\.(attention\.output\.dense|self_attn\.out_proj|attention\.o_proj)\.": ".out.",
    r"\.(intermediate\.dense|mlp\.fc1)\.": ".fc1.",
    r"\.(output\.dense|mlp\.fc2)\.": ".fc2.",
    r"\.layer_scale1\.lambda1$": ".out.scale",
    r"\.layer_scale2\.lambda1$": ".fc2.scale",
}
# An image tower needs no classifier, no text tower, and nothing that only training uses.
_UNUSED = re.compile(
    r"(classifier|pooler|text_model|text_projection)\.|logit_(scale|bias)$"
    r"|embeddings\.(mask_token|position_ids)$"
)
_TEXT_RENAMINGS = {r"^text_model\.": "", r"^text_projection\.": "projection."} | _RENAMINGS
TOKEN_TABLE = "text_model.embeddings.token_embedding.weight"
# These resemble a family, but have layers that it lacks. The first to match a tensor's name counts.
_OTHER_DESIGNS = {
    "DINOv3": r"(model\.)?(layer\.0\.layer_scale1|stages\.0\.downsample_layers)\.|storage_tokens",
    "DINOv2 with registers": r"(\w+\.)*register_tokens",
    "DINOv2 with SwiGLU": r"(dinov2\.)?encoder\.layer\.0\.mlp\.(weights_in|gate_proj)\.",
}


def image_tensors(tensors: Tensors) -> dict[str, np.ndarray]:
    """Returns the image tower's tensors under the Flax network's names, or refuses its design."""
    renamed = _renamed(tensors, _RENAMINGS)
    designs = [
        design
        for design, pattern in _OTHER_DESIGNS.items()
        if any(re.match(pattern, name) for name in tensors)
    ]
    if np.ndim(renamed.get("patches.weight", 0)) == 2:  # It takes patches that are already cut.
        designs.append("SigLIP 2 NaFlex")
    if designs:
        raise InputError(
            f"These are weights of {designs[0]}, which this release cannot run. Use another "
            f"backbone, such as facebook/dinov2-base or {IMAGE_TEXT_WEIGHTS}, or give its features "
            "as an .npz file in data.features."
        )
    return renamed


def trained_resolution(tensors: Tensors) -> int:
    """Returns the side in pixels that the position embeddings cover, or 0 without them."""
    tensors = image_tensors(tensors)
    positions, patches = (np.shape(tensors.get(n, 0)) for n in ("positions", "patches.weight"))
    return math.isqrt(positions[-2]) * patches[-1] if len(positions) > 1 and patches else 0


def convert_vision(
    variant: Variant, tensors: Tensors, network: Mapping[str, Any], view: Preprocessing, source: str
) -> VisionTransformer:
    """Returns the image tower. `network` has its `heads`, `epsilon` and `activation`."""
    complaint = f"{source} is not a Transformers {variant.title} of the usual design"
    tensors = image_tensors(tensors)
    config = _config(tensors, network, "patches.weight", complaint)
    patch, resolution = tensors["patches.weight"].shape[-1], view.crop
    if resolution < patch:
        raise InputError(
            f"The resolution must be at least this backbone's patch size, {patch}, "
            f"not {resolution}."
        )
    config = dataclasses.replace(
        config,
        patch=patch,
        side=resolution // patch,  # As in Transformers, pixels past the last patch are not read.
        norm_first=variant.norm_first,
        has_class_token=variant.has_class_token,
    )
    model = nnx.eval_shape(lambda: VisionTransformer(config, nnx.Rngs(0)))

    if variant.norm_first:  # CLIP's patches have no bias.
        tensors.setdefault("patches.bias", np.zeros(config.width))
    if not variant.has_class_token:
        _rename_pooling(tensors)
    tensors["class_token"] = tensors["class_token"].reshape(1, 1, -1)
    tensors["positions"] = tensors["positions"].reshape(tensors["positions"].shape[-2:])

    class_tokens = int(variant.has_class_token)
    trained_side = math.isqrt(len(tensors["positions"]) - class_tokens)
    shapes = _torch_shapes(model) | {"positions": (class_tokens + trained_side**2, config.width)}
    if variant.has_scales:
        scaled = [f"blocks.{n}.{layer}" for n in range(config.depth) for layer in ("out", "fc2")]
        shapes |= {f"{layer}.scale": (config.width,) for layer in scaled}
    check_tensors(tensors, shapes, complaint)

    first, grid = np.split(tensors["positions"], [class_tokens])
    resize = pick_positions if view.picks_positions else interpolate_positions
    grid = resize(grid.reshape(trained_side, trained_side, -1).astype(np.float32), config.side)
    tensors["positions"] = np.concatenate([first, grid.reshape(-1, config.width)])[None]
    _set_parameters(model, tensors)
    return model


def convert_text(
    variant: Variant, tensors: Tensors, network: Mapping[str, Any], source: str
) -> TextTransformer:
    """Returns the text tower without the token table, of which a text needs only a few rows."""
    complaint = f"{source} has no {variant.title} text tower of the usual design"
    names = [name for name in tensors if name.startswith("text_") and name != TOKEN_TABLE]
    tensors = _renamed({name: tensors[name] for name in names}, _TEXT_RENAMINGS)
    config = _config(tensors, network, "projection.weight", complaint)
    # CLIP, which has the class token, reads causally, and SigLIP does not.
    config = dataclasses.replace(config, is_causal=variant.has_class_token)
    length = len(tensors["positions"])
    model = nnx.eval_shape(lambda: TextTransformer(config, length, nnx.Rngs(0)))
    tensors["positions"] = tensors["positions"][None]
    check_tensors(tensors, _torch_shapes(model), complaint)
    _set_parameters(model, tensors)
    return model


def _renamed(tensors: Tensors, renamings: Mapping[str, str]) -> dict[str, np.ndarray]:
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in renamings.items():
            name = re.sub(pattern, replacement, name)
        if not _UNUSED.match(name):
            renamed[name] = tensor
    return renamed


def _rename_pooling(tensors: dict[str, np.ndarray]) -> None:
    """Names SigLIP's attention pooling as a block, whose first norm is the tower's last."""
    for kind in ("weight", "bias"):
        if (norm := tensors.pop(f"last_norm.{kind}", None)) is not None:
            tensors[f"pooling.norm1.{kind}"] = norm
        if (stacked := tensors.pop(f"pooling.self_attn.in_proj_{kind}", None)) is not None:
            names = [f"pooling.{layer}.{kind}" for layer in ("query", "key", "value")]
            tensors.update(zip(names, np.array_split(stacked, 3), strict=True))


def _config(
    tensors: Tensors, network: Mapping[str, Any], required: str, complaint: str
) -> TransformerConfig:
    """Reads the sizes off the tensors. The matrix named `required` must be among them."""
    matrices = (required, "positions", "blocks.0.fc1.weight")
    if missing := [name for name in matrices if np.ndim(tensors.get(name, 0)) < 2]:
        raise InputError(f"{complaint} (missing: {', '.join(missing)}).")
    hidden, width = tensors["blocks.0.fc1.weight"].shape[:2]
    heads = network["heads"] or max(width // 64, 1)
    if width % heads:
        raise InputError(f"{complaint} (its width, {width}, does not fit {heads} heads).")
    return TransformerConfig(
        width=width,
        depth=len({name.split(".")[1] for name in tensors if name.startswith("blocks.")}),
        hidden=hidden,
        heads=heads,
        epsilon=network["epsilon"],
        activation=network["activation"],
        projection=len(tensors.get("projection.weight", ())),
    )


def _parameters(model: nnx.Module) -> dict[str, nnx.Variable]:
    """Returns the parameters by their paths. As in PyTorch, a kernel or a scale is a weight."""
    return {
        re.sub(r"\.(kernel|scale)$", ".weight", ".".join(map(str, path))): parameter
        for path, parameter in nnx.to_flat_state(nnx.state(model))
    }


def _torch_shapes(model: nnx.Module) -> dict[str, tuple[int, ...]]:
    """Returns each parameter's shape in PyTorch, where a weight starts with outputs and inputs."""
    shapes = {}
    for name, parameter in _parameters(model).items():
        shape = parameter.shape
        shapes[name] = (*reversed(shape[-2:]), *shape[:-2]) if name.endswith(".weight") else shape
    return shapes


def _set_parameters(model: nnx.Module, tensors: Tensors) -> None:
    for name, parameter in _parameters(model).items():
        layer, _, kind = name.rpartition(".")
        values = tensors[name]
        if kind == "weight":
            values = values.transpose(2, 3, 1, 0) if values.ndim == 4 else values.T
        # DINOv2 scales each branch's output, which is folded into the layer before.
        if (scale := tensors.get(f"{layer}.scale")) is not None:
            values = np.asarray(values, np.float32) * scale
        # JAX would share a contiguous array's memory, which may map a file that is later replaced.
        parameter.set_value(jnp.asarray(values.astype(np.float32, copy=values.flags.c_contiguous)))
