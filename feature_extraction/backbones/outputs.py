"""What every backbone gives."""

from typing import NamedTuple

from jaxtyping import Array, Float


class Outputs(NamedTuple):
    # Each of the four stages' maps, from the shallowest.
    stages: list[Float[Array, "batch _ _ _"]]
    # A transformer's class token. None if the last stage's mean is the network's own output.
    summary: Float[Array, "batch size"] | None = None
