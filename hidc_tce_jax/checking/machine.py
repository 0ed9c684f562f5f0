"""Describes the machine and the library versions, to go with a measurement."""

import contextlib
import importlib.metadata
import pathlib
import platform
import re

import jax

from feature_extraction.common.cores import usable_cores

_PACKAGES = "hidc_tce_jax jax jaxlib libtpu flax optax orbax-checkpoint numpy pillow torch"


def describe() -> str:
    listing = pathlib.Path("/proc/cpuinfo")
    details = listing.read_text() if listing.exists() else ""
    model = re.search(r"model name\s*: (.*)", details)
    cpu = model[1] if model else platform.processor()
    vectors = [name for name in ("avx2", "avx512f", "avx512_bf16") if name in details.split()]
    versions = [f"Python {platform.python_version()}"]
    for name in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    device = jax.devices()[0]
    devices = f"{jax.device_count()} x {device.device_kind}"
    if device.platform != "cpu":
        devices += f" ({' '.join(device.client.platform_version.split())})"
    return (
        f"{', '.join(versions)}\n"
        f"CPU: {cpu} ({', '.join([f'{usable_cores()} cores', *vectors])})\n"
        f"JAX runs on {devices}"
    )


if __name__ == "__main__":
    print(describe())
