"""How a command takes its devices, and how it knows that one is full."""

import logging
import os

import jax

from feature_extraction.common.errors import InputError, first_line

_LOG = logging.getLogger(__name__)


def take_devices(use: str) -> None:
    """Sets JAX up for a `use` of the accelerator, before any other use of its devices.

    Left alone, JAX takes three quarters of every GPU, and fails on a TPU that is in use. What the
    user has set for JAX holds.
    """
    if use == "none":
        jax.config.update("jax_platforms", "cpu")
    elif use == "shared":
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        try:
            jax.devices()
        except RuntimeError as error:
            if "cpu" not in (os.environ.get("JAX_PLATFORMS") or "cpu"):
                raise InputError(f"{first_line(error)}.") from error
            _LOG.warning(
                "The accelerator is not free (%s), so this uses the CPU.", first_line(error)
            )
            jax.config.update("jax_platforms", "cpu")


def is_out_of_memory(error: jax.errors.JaxRuntimeError) -> bool:
    return any(sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory"))
