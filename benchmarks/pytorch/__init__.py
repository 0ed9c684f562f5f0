"""The baselines, in PyTorch. They have the presets' settings, and take the project's weights."""

import os
from collections.abc import Callable

import torch

# JAX would reserve most of a GPU's memory, and leave PyTorch too little.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.backends.cudnn.allow_tf32 = False  # Both sides work in float32.


def wait() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def autocast(in_bfloat16: bool) -> torch.autocast:
    # A CUDA graph must cast the weights anew in each step, so the casts are not cached.
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=in_bfloat16, cache_enabled=False)


def product(size: int, dtype: str) -> Callable[[], object]:
    """Returns a function that squares a random matrix."""
    matrix = torch.randn(size, size, dtype=getattr(torch, dtype), device=DEVICE)
    return lambda: (matrix @ matrix)[0, 0].item()
