"""`jax.jit` with the compiler options that the benchmarks favour."""

import functools
from collections.abc import Callable
from typing import Any

import jax

# On a CPU, XLA by default hands products, convolutions and sums to the YNNPACK library, with the
# arithmetic around them. Its own kernels are faster at all but a large, bare product.
_OPTION = "xla_cpu_experimental_ynn_fusion_type"
_PRODUCTS_ALONE = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"


@functools.cache
def compiler_options(large_products: bool = False) -> dict[str, Any]:
    if jax.default_backend() != "cpu":
        return {}
    options: dict[str, Any] = {_OPTION: _PRODUCTS_ALONE if large_products else ""}
    try:
        jax.jit(lambda: 0).lower().compile(options)
    except jax.errors.JaxRuntimeError:  # Another version of XLA may not have the option.
        return {}
    return options


def tuned_jit(
    *, large_products: bool = False, **arguments: Any
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """JAX takes compiler options only for an outermost call. Inside another, use `__wrapped__`."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        # Put off until the first call: a job's processes must join before devices are asked for.
        @functools.cache
        def jitted() -> Callable[..., Any]:
            return jax.jit(function, compiler_options=compiler_options(large_products), **arguments)

        @functools.wraps(function)
        def call(*inputs: Any, **named: Any) -> Any:
            return jitted()(*inputs, **named)

        return call

    return decorate
