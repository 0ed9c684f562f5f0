"""`jax.jit` with the compiler options that the benchmarks favour, and a cache of what it makes."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax

from feature_extraction.common.cache_folder import cache_folder, compiled_limit

# On a CPU, XLA by default hands products, convolutions and sums to the YNNPACK library, with the
# arithmetic around them. Its own kernels are faster at all but a large, bare product.
# Its fused sums and arithmetic also turn a ResNet's means in bfloat16 to NaN in JAX 0.11.2 and
# 0.12.1, so a program that runs a backbone in bfloat16 must have these options. Only YNNPACK's
# products use a CPU's bfloat16 instructions.
_OPTION = "xla_cpu_experimental_ynn_fusion_type"
_PRODUCTS_ALONE = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
# XLA would otherwise remove a tower's barriers before it fuses, which is what they should limit.
_KEEP_BARRIERS = {"xla_disable_hlo_passes": "cse_barrier_expander"}


@functools.cache
def compiler_options(large_products: bool = False) -> dict[str, Any]:
    """Returns XLA's options for a program that is, or is not, mostly large matrix products."""
    if jax.default_backend() != "cpu":
        return {}
    options: dict[str, Any] = {_OPTION: ""}
    if large_products:
        options = {_OPTION: _PRODUCTS_ALONE, **_KEEP_BARRIERS}
    try:
        jax.jit(lambda: 0).lower().compile(options)
    except jax.errors.JaxRuntimeError:  # Another version of XLA may not have the option.
        return {}
    return options


def jit_for_backend(
    *, large_products: bool | Callable[[Any], bool] = False, **arguments: Any
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Returns a decorator like `jax.jit` that adds `compiler_options`.

    `large_products` may be a function of the call's first argument. JAX takes compiler options
    only for an outermost call, so inside another use the function's `__wrapped__`.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        # This waits for the first call: a job's processes must join before using devices.
        @functools.cache
        def jitted(is_large: bool) -> Callable[..., Any]:
            return jax.jit(function, compiler_options=compiler_options(is_large), **arguments)

        @functools.wraps(function)
        def call(*inputs: Any, **named: Any) -> Any:
            is_large = large_products(inputs[0]) if callable(large_products) else large_products
            return jitted(is_large)(*inputs, **named)

        return call

    return decorate


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache, unless the user has set it up or switched it off."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    folder = cache_folder() / "compiled"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # JAX stops writing for good once an entry lacks its time, as after a full disk.
        names = set(os.listdir(folder))
        for name in names:
            if name.endswith("-cache") and name.removesuffix("cache") + "atime" not in names:
                (folder / name).unlink(missing_ok=True)
    except OSError:  # Without a home that can be written to, each start compiles.
        return
    # A cache that fails only costs time.
    warnings.filterwarnings("ignore", "Error .* persistent compilation cache")
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_compilation_cache_max_size", compiled_limit())
