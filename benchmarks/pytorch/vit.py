"""A ViT from Transformers' state dict, with one product for q, k and v, and fused attention."""

from collections.abc import Mapping

import numpy as np
import torch
from jaxtyping import Float, UInt8
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention

from benchmarks.pytorch import DEVICE
from benchmarks.pytorch.extraction import Normalize
from feature_extraction.images import Preprocessing

_HEAD_SIZE, _EPSILON = 64, 1e-12


def _loaded(layer: nn.Module, tensors: Mapping[str, np.ndarray], *names: str) -> nn.Module:
    """Returns the layer with the named layers' weights, whose outputs are joined."""
    joined = {
        kind: torch.from_numpy(np.concatenate([tensors[f"{name}.{kind}"] for name in names]))
        for kind in ("weight", "bias")
    }
    layer.load_state_dict(joined, assign=True)
    return layer


def _linear(tensors: Mapping[str, np.ndarray], *names: str) -> nn.Module:
    outputs, inputs = tensors[f"{names[0]}.weight"].shape
    return _loaded(nn.Linear(inputs, len(names) * outputs, device="meta"), tensors, *names)


def _norm(tensors: Mapping[str, np.ndarray], name: str) -> nn.Module:
    return _loaded(nn.LayerNorm(len(tensors[f"{name}.weight"]), _EPSILON), tensors, name)


class Block(nn.Module):
    def __init__(self, tensors: Mapping[str, np.ndarray], name: str) -> None:
        super().__init__()
        self.norm1 = _norm(tensors, f"{name}.layernorm_before")
        self.norm2 = _norm(tensors, f"{name}.layernorm_after")
        parts = (f"{name}.attention.attention.{part}" for part in ("query", "key", "value"))
        self.qkv = _linear(tensors, *parts)
        self.out = _linear(tensors, f"{name}.attention.output.dense")
        self.fc1 = _linear(tensors, f"{name}.intermediate.dense")
        self.fc2 = _linear(tensors, f"{name}.output.dense")

    def forward(self, x: Float[Tensor, "batch tokens c"]) -> Float[Tensor, "batch tokens c"]:
        heads = self.qkv(self.norm1(x)).unflatten(2, (3, -1, _HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        x = x + self.out(scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.fc2(gelu(self.fc1(self.norm2(x))))


class ViT(nn.Module):
    def __init__(self, tensors: Mapping[str, np.ndarray], preprocessing: Preprocessing) -> None:
        super().__init__()
        self.normalize, name = Normalize(preprocessing), "embeddings.patch_embeddings.projection"
        width, _, patch, _ = tensors[f"{name}.weight"].shape
        self.patches = _loaded(nn.Conv2d(3, width, patch, patch), tensors, name)
        self.class_token = nn.Parameter(torch.tensor(tensors["embeddings.cls_token"]))
        self.positions = nn.Parameter(torch.tensor(tensors["embeddings.position_embeddings"]))
        depth = sum(name.endswith("layernorm_before.weight") for name in tensors)
        self.blocks = nn.Sequential(*(Block(tensors, f"encoder.layer.{n}") for n in range(depth)))
        self.norm = _norm(tensors, "layernorm")
        self.to(DEVICE)

    def forward(self, pixels: UInt8[Tensor, "batch h w 3"]) -> Float[Tensor, "batch c"]:
        x = self.patches(self.normalize(pixels)).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(len(x), -1, -1), x], dim=1) + self.positions
        return self.norm(self.blocks(x)[:, 0])
