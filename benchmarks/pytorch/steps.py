"""A step of fused Adam: eager, or under autocast, or replayed from a CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.pytorch import DEVICE, autocast

Step = Callable[[Tensor], None]
WARM_UP_STEPS = 3


def adam_step(
    loss: Callable[[Tensor], Tensor],
    parameters: Any,
    *,
    in_bfloat16: bool = False,
    is_graphed: bool = False,
    **options: Any,
) -> Step:
    """Returns a function that lowers the loss of a batch. Only a GPU has graphs."""
    is_graphed = is_graphed and DEVICE.type == "cuda"
    optimizer = torch.optim.Adam(parameters, fused=True, capturable=is_graphed, **options)

    def step(batch: Tensor) -> None:
        optimizer.zero_grad()  # It drops the gradients, so that a graph makes them in its pool.
        with autocast(in_bfloat16):
            value = loss(batch)
        value.backward()
        optimizer.step()

    return _graphed(step) if is_graphed else step


def _graphed(step: Step) -> Step:
    """Returns the step with a graph for each shape. A shape's first batch also warms it up."""
    graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def capture(batch: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        # Adam's state and the libraries' handles must be made before, on another stream.
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(WARM_UP_STEPS):
                step(batch)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph):
            step(batch)
        return graph, batch

    def replay(batch: Tensor) -> None:
        if batch.shape not in graphs:
            graphs[batch.shape] = capture(batch.clone())
        graph, captured_batch = graphs[batch.shape]
        captured_batch.copy_(batch)
        graph.replay()

    return replay
