"""What the baselines share: their layers, and an ordinary training loop."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from benchmarks.problems import Problem
from benchmarks.pytorch import DEVICE, wait
from benchmarks.pytorch.steps import adam_step
from hidc_tce_jax.methods.contract import Task
from hidc_tce_jax.settings import RunSettings

Indices = Int[Tensor, " batch"]
Points = Float[Tensor, "batch size"]
Scalar = Float[Tensor, ""]


class Baseline(nn.Module):
    """`forward(features, attributes, objects, *draws)` gives the mean loss."""

    seen_pairs: Int[Tensor, "seen 2"]

    def __init__(self, settings: Any, task: Task) -> None:
        super().__init__()
        self.settings = settings
        self.num_attributes, self.num_objects = task.num_attributes, task.num_objects
        self.register_buffer("seen_pairs", torch.tensor(task.seen_pairs).long())

    def draw(self, seen_rows: Indices) -> tuple[Tensor, ...]:
        """Returns the same fields as the project's sampler does."""
        raise NotImplementedError


def parameter(values: Any) -> nn.Parameter:
    return nn.Parameter(torch.tensor(np.asarray(values)).contiguous())


def linear(*parts: Mapping[str, Any]) -> nn.Linear:
    """Converts a Flax layer, or a one-layer MLP. Several become one layer on a concatenation."""
    layers = [part["layers"][0] if "layers" in part else part for part in parts]
    kernel = np.concatenate([layer["kernel"] for layer in layers])
    joined = nn.Linear(len(kernel), kernel.shape[1], bias="bias" in layers[0])
    joined.weight = parameter(kernel.T)
    if "bias" in layers[0]:
        joined.bias = parameter(layers[0]["bias"])
    return joined


def distance(x: Points, y: Points) -> Float[Tensor, " batch"]:
    return torch.linalg.vector_norm(x - y, dim=-1)


def distances_to_rows(x: Points, table: Tensor, *wanted: Indices) -> list[Tensor]:
    """Does what the project's function of that name does."""
    if len(table) > 100 * len(wanted):
        return [distance(x, nn.functional.embedding(rows, table)) for rows in wanted]
    squares = torch.addmm(table.square().sum(1), x, table.T, alpha=-2)
    squares = squares.gather(1, torch.stack(wanted, dim=1)) + x.square().sum(1, keepdim=True)
    return list(squares.clamp_min(1e-12).sqrt().T)


def other_than(index: Indices, count: int) -> Indices:
    return (index + torch.randint_like(index, 1, count)) % count


class Loop:
    """Calling it trains one epoch. The data is already in tensors, on the device."""

    def __init__(
        self,
        model: Baseline,
        settings: RunSettings,
        problem: Problem,
        *,
        is_compiled: bool = False,
        is_graphed: bool = False,
    ) -> None:
        self._model, self._batch_size = model.to(DEVICE), settings.train.batch_size
        # A program for each of the two batch sizes is faster than one for any size.
        self._forward = torch.compile(model, dynamic=False) if is_compiled else model
        self._features = torch.tensor(problem.features, device=DEVICE)
        self._seen_rows = torch.tensor(problem.seen_rows, device=DEVICE).long()
        optimizer = settings.optimizer
        groups: dict[float, list[Tensor]] = {}
        for name, values in model.named_parameters():
            rate = optimizer.group_rates.get(name.split(".")[0], optimizer.learning_rate)
            groups.setdefault(rate, []).append(values)
        self._step = adam_step(
            self.loss,
            [{"params": group, "lr": rate} for rate, group in groups.items()],
            is_graphed=is_graphed,
            weight_decay=optimizer.weight_decay,
        )

    def loss(self, rows: Indices) -> Scalar:
        seen_rows = self._seen_rows[rows]
        labels = self._model.seen_pairs[seen_rows].T.contiguous()
        features = self._features.index_select(0, rows)
        return self._forward(features, *labels, *self._model.draw(seen_rows))

    def __call__(self) -> None:
        for rows in torch.randperm(len(self._features), device=DEVICE).split(self._batch_size):
            self._step(rows)
        wait()


def loss_and_gradient_norm(model: Baseline, *inputs: np.ndarray) -> tuple[float, float]:
    tensors = [torch.tensor(x if x.dtype.kind == "f" else x.astype(np.int64)) for x in inputs]
    loss = model(*tensors)
    loss.backward()
    gradients = [p.grad.double() for p in model.parameters() if p.grad is not None]
    return loss.item(), sum(g.square().sum().item() for g in gradients) ** 0.5
