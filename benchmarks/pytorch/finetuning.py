"""A step on ResNet-18's top stages: folded batch norms, channels last, and fused Adam."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import nn

from benchmarks.pytorch import DEVICE
from benchmarks.pytorch.resnet import ResNet18

_WIDTHS = (64, 128, 256, 512)


def stepper(
    tensors: Mapping[str, np.ndarray], first_stage: int, side: int, batch: int, pairs: int
) -> Callable[[], float]:
    """Returns a function that takes a step of cross-entropy, on inputs that are on the device."""
    blocks = ResNet18(tensors).blocks[2 * first_stage :].requires_grad_()
    layers = nn.Linear(sum(_WIDTHS), 512), nn.LayerNorm(512), nn.ReLU(), nn.Dropout()
    head = nn.Sequential(*layers, nn.Linear(512, pairs)).to(DEVICE)
    optimizer = torch.optim.Adam([*blocks.parameters(), *head.parameters()], 1e-4, fused=True)
    cells = side // 2 ** (first_stage + 1)
    cached = torch.rand(batch, cells, cells, _WIDTHS[first_stage - 1], device=DEVICE).half()
    frozen = torch.rand(batch, sum(_WIDTHS[:first_stage]), device=DEVICE)
    labels = torch.randint(pairs, (batch,), device=DEVICE)

    def step() -> float:
        x, parts = cached.float().permute(0, 3, 1, 2), [frozen]
        for start in range(0, len(blocks), 2):
            parts.append((x := blocks[start : start + 2](x)).mean((2, 3)))
        loss = nn.functional.cross_entropy(head(torch.cat(parts, 1)), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
