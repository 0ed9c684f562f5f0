"""Steps of cross-entropy under a head of the recommended model's size, on the device alone."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.pytorch import DEVICE, wait
from benchmarks.pytorch.resnet import ResNet18
from benchmarks.pytorch.steps import adam_step

_WIDTHS = (64, 128, 256, 512)


def make_head(width: int, pairs: int) -> nn.Module:
    layers = nn.Linear(width, 512), nn.LayerNorm(512), nn.ReLU(), nn.Dropout()
    return nn.Sequential(*layers, nn.Linear(512, pairs)).to(DEVICE)


def stepper(
    backbone: nn.Module, inputs: Tensor, pairs: int, steps: int, is_best: bool = False
) -> Callable[[], None]:
    """Returns a function that tunes for some steps; at its best, under autocast and in a graph."""
    with torch.no_grad():
        model = nn.Sequential(backbone, make_head(backbone(inputs).shape[1], pairs))
    labels = torch.randint(pairs, (len(inputs),), device=DEVICE)
    step = adam_step(
        lambda batch: nn.functional.cross_entropy(model(batch), labels),
        model.requires_grad_().parameters(),
        in_bfloat16=is_best,
        is_graphed=is_best,
        lr=1e-5,
    )

    def take_steps() -> None:
        for _ in range(steps):
            step(inputs)
        wait()

    return take_steps


class TopStages(nn.Module):
    """ResNet-18 from a stage on. `cached` stands for a batch of the frozen stages' output."""

    def __init__(
        self, tensors: Mapping[str, np.ndarray], first: int, side: int, batch: int
    ) -> None:
        super().__init__()
        self.blocks, cells = ResNet18(tensors).blocks[2 * first :], side // 2 ** (first + 1)
        self.cached = torch.rand(batch, cells, cells, _WIDTHS[first - 1], device=DEVICE).half()
        self._frozen = torch.rand(batch, sum(_WIDTHS[:first]), device=DEVICE)

    def forward(self, cached: Tensor) -> Tensor:
        x, parts = cached.float().permute(0, 3, 1, 2), [self._frozen]
        for start in range(0, len(self.blocks), 2):
            parts.append((x := self.blocks[start : start + 2](x)).mean((2, 3)))
        return torch.cat(parts, 1)
