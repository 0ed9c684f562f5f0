"""The baselines, in PyTorch. They have the presets' settings, and take the project's weights."""

import os

import torch

# JAX would reserve most of a GPU's memory, and leave PyTorch too little.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.backends.cudnn.allow_tf32 = False  # Both sides work in float32.


def wait() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
