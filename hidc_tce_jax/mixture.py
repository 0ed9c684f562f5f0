"""A distribution over combinations of many columns that never lists them.

    p(y | x) ∝ exp(Σ_c evidence_c(x)[y_c]) Σ_k exp(Σ_c components_c[k, y_c])

Within a component k the columns are independent, so a sum over all combinations is a product of
one sum for each column. A cell of -1 is blank, and is summed over.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

_TINY = 1e-30


class Mixture(NamedTuple):
    """The distribution for each of n images. Both fields have an array for each column."""

    evidence: list[Float[Array, "n _"]]  # Log-probabilities of its cells.
    components: list[Float[Array, "k _"]]

    @classmethod
    def independent(cls, logits: Float[Array, "n cells"], ends: Sequence[int]) -> "Mixture":
        """Returns a softmax for each column, whose logits end at `ends`, and no joint terms."""
        evidence = list(map(jax.nn.log_softmax, jnp.split(logits, ends[:-1], axis=1)))
        return cls(evidence, [jnp.zeros((1, table.shape[1])) for table in evidence])

    def sums(self) -> Float[Array, "columns n k"]:
        """Returns the logarithm of each column's sum over its cells."""
        return jnp.stack(list(map(_log_product, self.evidence, self.components)))

    def terms(self, cells: Int[Array, "n columns"]) -> Float[Array, "columns n k"]:
        """Returns `sums`, but with only the given cell in each column that is not blank."""
        given = [
            jnp.take_along_axis(evidence, cell[:, None], axis=1) + components.T[cell]
            for evidence, components, cell in zip(*self, cells.T, strict=True)
        ]
        return jnp.where(cells.T[..., None] >= 0, jnp.stack(given), self.sums())

    def log_probability(self, cells: Int[Array, "n columns"]) -> Float[Array, " n"]:
        return self.log_mass(cells) - self.log_mass()

    def log_mass(self, cells: Int[Array, "n columns"] | None = None) -> Float[Array, " n"]:
        """Returns the log of the unnormalised probability of these cells, or of any."""
        terms = self.sums() if cells is None else self.terms(cells)
        return jax.nn.logsumexp(terms.sum(axis=0), axis=1)

    def only(self, allowed: Sequence[Bool[Array, " _"]]) -> "Mixture":
        """Returns the part in which every column has one of its allowed cells."""
        masked = [
            jnp.where(a[None], e, -jnp.inf) for a, e in zip(allowed, self.evidence, strict=True)
        ]
        return Mixture(masked, self.components)

    def marginals(self, given: Int[Array, "n columns"] | None = None) -> list[Float[Array, "n _"]]:
        """Returns each column's log-probabilities, given the cells of the other columns."""
        return list(map(jax.nn.log_softmax, self.cell_log_masses(given)))

    def cell_log_masses(
        self, given: Int[Array, "n columns"] | None = None
    ) -> list[Float[Array, "n _"]]:
        """Returns `marginals` before they are normalised."""
        terms = self.sums() if given is None else self.terms(given)
        return [
            evidence + _log_product(terms.sum(axis=0) - term, components.T)
            for evidence, components, term in zip(*self, terms, strict=True)
        ]

    def likeliest(self, width: int) -> tuple[Int[Array, "n best columns"], Float[Array, "n best"]]:
        """Returns up to `width` combinations by beam search, best first, with log-probabilities."""
        sums = self.sums()
        weights = jax.nn.log_softmax(sums.sum(axis=0))[:, None]  # Of each beam and component.
        beams, rows = jnp.zeros((len(weights), 1, 0), int), jnp.arange(len(weights))[:, None]
        for evidence, components, total in zip(*self, sums, strict=True):
            weights -= total[:, None]
            longer = jax.vmap(_log_product, (0, None))(weights, components.T) + evidence[:, None]
            scores, best = jax.lax.top_k(longer.reshape(len(rows), -1), min(width, longer[0].size))
            beam, cell = jnp.divmod(best, evidence.shape[1])
            weights = weights[rows, beam] + evidence[rows, cell, None] + components.T[cell]
            beams = jnp.concatenate([beams[rows, beam], cell[..., None]], axis=2)
        return beams, scores


def _log_product(left: Float[Array, "n m"], right: Float[Array, "k m"]) -> Float[Array, "n k"]:
    """Returns log(exp(left) exp(right)ᵀ), without overflow."""
    a, b = (jax.lax.stop_gradient(x.max(axis=1, keepdims=True)) for x in (left, right))
    return jnp.log(jnp.exp(left - a) @ jnp.exp(right - b).T + _TINY) + a + b.T
