"""A calibrated model's distribution over the combinations, for some images.

It is a sum of two parts, called its sides: the seen combinations and the unseen ones. The bias
moves probability from the first to the second. Predictions, thresholds, filled cells and metrics
are all read from a `Posterior`.
"""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hidc_tce_jax.arrays import softmax
from hidc_tce_jax.data.labels import BLANK, Column
from hidc_tce_jax.evaluation.answers import Answers
from hidc_tce_jax.methods.contract import Method
from hidc_tce_jax.mixture import Mixture

_BEAM_WIDTH = 12


class Combinations(NamedTuple):
    """Each image's best combinations, the best first."""

    cells: Int[np.ndarray, "images k columns"]
    scores: Float[np.ndarray, "images k"]  # With the bias. Minus infinity rules one out.
    probabilities: Float[np.ndarray, "images k"]


class Posterior(abc.ABC):
    """A log mass is the log of an unnormalised probability on one side, without the bias."""

    columns: Sequence[Column]

    @abc.abstractmethod
    def __len__(self) -> int:
        """Returns the number of images."""

    @property
    @abc.abstractmethod
    def log_weights(self) -> Float[np.ndarray, "2"]:
        """Returns what the bias adds to the log masses of each side."""

    @abc.abstractmethod
    def cell_log_masses(
        self, given: Int[np.ndarray, "images columns"] | None = None
    ) -> list[Float[np.ndarray, "images 2 _"]]:
        """Returns each column's log masses by side, given the cells of the other columns."""

    @abc.abstractmethod
    def best_by_side(
        self,
    ) -> tuple[Int[np.ndarray, "images 2 columns"], Float[np.ndarray, "images 2 2"]]:
        """Returns each side's best combination, and its log masses on both sides."""

    @abc.abstractmethod
    def top_k(self, k: int) -> Combinations:
        """Returns up to `k` combinations for each image."""

    def marginals(
        self, given: Int[np.ndarray, "images columns"] | None = None
    ) -> list[Float[np.ndarray, "images _"]]:
        """Returns the probabilities of each column's cells, given those of the other columns."""
        by_side = self._log_masses if given is None else self.cell_log_masses(given)
        tables = (masses + self.log_weights[:, None] for masses in by_side)
        return [softmax(np.logaddexp.reduce(table, axis=1))[0] for table in tables]

    @functools.cached_property
    def _log_masses(self) -> list[Float[np.ndarray, "images 2 _"]]:
        return self.cell_log_masses()

    @functools.cached_property
    def _marginals(self) -> list[Float[np.ndarray, "images _"]]:
        return self.marginals()

    @functools.cached_property
    def value_probabilities(self) -> list[Float[np.ndarray, "images _"]]:
        """Returns, for each column, the probability that its cell has each value."""
        return [table.clip(max=1) for table in map(Column.by_value, self.columns, self._marginals)]

    def answers(self) -> Answers:
        cells, scores, probabilities = (field[:, 0] for field in self.top_k(1))
        values, rows = self._answered_values(cells), np.arange(len(cells))
        by_column = (
            table[rows, v] for table, v in zip(self.value_probabilities, values.T, strict=True)
        )
        likeliest = np.column_stack([table.argmax(axis=1) for table in self._marginals])
        return Answers(
            cells, scores, values, likeliest, np.column_stack([probabilities, *by_column])
        )

    def _answered_values(
        self, best: Int[np.ndarray, "images columns"]
    ) -> Int[np.ndarray, "images columns"]:
        return np.column_stack([table.argmax(axis=1) for table in self.value_probabilities])


@dataclasses.dataclass
class Enumerated(Posterior):
    """A softmax over a score for each candidate pair."""

    columns: Sequence[Column]
    scores: Float[np.ndarray, "images pairs"]  # Without the bias.
    pairs: Int[np.ndarray, "pairs 2"]
    is_unseen: Bool[np.ndarray, " pairs"]
    temperature: float
    bias: float

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def log_weights(self) -> Float[np.ndarray, "2"]:
        return np.array([0, self.bias / self.temperature])

    @functools.cached_property
    def probabilities(self) -> Float[np.ndarray, "images pairs"]:
        return softmax((self.scores + self.bias * self.is_unseen) / self.temperature)[0]

    @functools.cached_property
    def _sides(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Holds each side's pairs, their probabilities within it, and its log mass."""
        logits = self.scores / np.float64(self.temperature)
        # Indexing would lay them out by column, and a lone image's sum would then round otherwise.
        return [
            (self.pairs[side], *softmax(logits.compress(side, axis=1)))
            for side in (~self.is_unseen, self.is_unseen)
        ]

    def cell_log_masses(
        self, given: Int[np.ndarray, "images columns"] | None = None
    ) -> list[Float[np.ndarray, "images 2 _"]]:
        tables = [np.empty((len(self.scores), 2, len(column.values))) for column in self.columns]
        for side, (pairs, probabilities, log_mass) in enumerate(self._sides):
            for index, table in enumerate(tables):
                masses = probabilities
                if given is not None:
                    other = given[:, 1 - index, None]
                    masses = masses * ((other == pairs[:, 1 - index]) | (other == BLANK))
                sums = [np.bincount(pairs[:, index], row, table.shape[2]) for row in masses]
                with np.errstate(divide="ignore"):
                    table[:, side] = np.log(sums) + log_mass[:, None]
        return tables

    def best_by_side(
        self,
    ) -> tuple[Int[np.ndarray, "images 2 columns"], Float[np.ndarray, "images 2 2"]]:
        cells = np.zeros((len(self.scores), 2, 2), np.int32)
        log_masses = np.full(cells.shape, -np.inf)
        for side, among in enumerate((~self.is_unseen, self.is_unseen)):
            if among.any():
                scores = self.scores[:, among]
                cells[:, side] = self.pairs[among][scores.argmax(axis=1)]
                log_masses[:, side, side] = scores.max(axis=1) / np.float64(self.temperature)
        return cells, log_masses

    def top_k(self, k: int) -> Combinations:
        """Breaks a tie as evaluation does: for a seen pair, and then for the lowest pair."""
        k, biased = min(k, len(self.pairs)), self.scores + self.bias * self.is_unseen
        best = np.empty((len(biased), k), int)
        for row, lowest in enumerate(np.partition(biased, -k, axis=1)[:, -k]):
            near = np.flatnonzero(biased[row] >= lowest)
            # The bare scores keep their order where the bias has swallowed them.
            keys = -self.scores[row, near], self.is_unseen[near], -biased[row, near]
            best[row] = near[np.lexsort(keys)[:k]]
        rows = np.arange(len(best))[:, None]
        return Combinations(self.pairs[best], biased[rows, best], self.probabilities[rows, best])

    def _answered_values(
        self, best: Int[np.ndarray, "images columns"]
    ) -> Int[np.ndarray, "images columns"]:
        return best


class SeenUnseenMixture(NamedTuple):
    """The two sides of a model of many columns, in a form that can be compiled and exported.

    Training teaches the model's mixture that missing pairs of values do not occur. So the second
    side gives them the probability that they would have if the columns were independent.
    """

    learned: Mixture
    missing: Mixture

    @classmethod
    def create(
        cls,
        mixture: Mixture,
        temperatures: Float[Array | np.ndarray, " columns"],
        missing_terms: Sequence[Float[Array | np.ndarray, "terms _"]],
    ) -> "SeenUnseenMixture":
        evidence, components = (
            [table / temperatures[index] for index, table in enumerate(field)] for field in mixture
        )
        evidence = list(map(jax.nn.log_softmax, evidence))
        return cls(
            Mixture(evidence, components), Mixture(evidence, list(map(jnp.asarray, missing_terms)))
        )

    @staticmethod
    def embed(method: Method, features: Float[Array, "n size"], *inputs: Any) -> Any:
        """Runs the network, and gives its mixture to `create` with the `inputs`."""
        return SeenUnseenMixture.create(method.embed_images(features), *inputs)

    def with_evidence(self, rows: Float[np.ndarray, "images cells"]) -> "SeenUnseenMixture":
        """Returns it for other images, whose columns stand side by side. They fill up its block."""
        old = self.learned.evidence
        ends = np.cumsum([table.shape[1] for table in old])
        evidence = jax.device_put(np.split(np.resize(rows, (len(old[0]), ends[-1])), ends[:-1], 1))
        return SeenUnseenMixture(*(side._replace(evidence=evidence) for side in self))

    def log_masses(self, cells: Int[Array, "n columns"] | None = None) -> Float[Array, "n 2"]:
        return self._joined(*(side.log_mass(cells) for side in self))

    def cell_log_masses(
        self, given: Int[Array, "n columns"] | None = None
    ) -> list[Float[Array, "n 2 _"]]:
        return list(map(self._joined, *(side.cell_log_masses(given) for side in self)))

    def log_probability(
        self, allowed: Sequence[Bool[Array, " _"]], log_weights: Float[Array, "2"]
    ) -> Float[Array, " n"]:
        """Returns the log-probability that every column has one of its allowed cells."""
        among = self._joined(*(side.only(allowed).log_mass() for side in self))
        inside, total = (
            jax.nn.logsumexp(x + log_weights[None], axis=1) for x in (among, self.log_masses())
        )
        return inside - total

    def shortlist(self) -> tuple[Int[Array, "n k columns"], Float[Array, "n k 2"]]:
        """Returns the beams of both sides, which may overlap, with their log masses."""
        cells = jnp.concatenate([side.likeliest(_BEAM_WIDTH)[0] for side in self], axis=1)
        return cells, jax.vmap(self.log_masses, 1, 1)(cells)

    def _joined(self, learned: Float[Array, "n *_"], missing: Float[Array, "n *_"]) -> Array:
        """Stacks the sides. The first is scaled to a mass of 1, since training leaves that free."""
        total = self.learned.log_mass().reshape(-1, *[1] * (learned.ndim - 1))
        return jnp.stack([learned - total, missing], axis=1)


@dataclasses.dataclass
class Factored(Posterior):
    """A distribution over more combinations than could be listed."""

    columns: Sequence[Column]
    mixture: SeenUnseenMixture  # It has a whole block of images, so each program compiles once.
    count: int  # How many of the block's images are real.
    bias: float  # Minus infinity leaves the second side out.

    def __len__(self) -> int:
        return self.count

    @property
    def log_weights(self) -> Float[np.ndarray, "2"]:
        return np.array([0, self.bias])

    def cell_log_masses(
        self, given: Int[np.ndarray, "images columns"] | None = None
    ) -> list[Float[np.ndarray, "images 2 _"]]:
        cells = np.full((len(self.mixture.learned.evidence[0]), len(self.columns)), BLANK, np.int32)
        if given is not None:
            cells[: self.count] = given
        tables = self._call(SeenUnseenMixture.cell_log_masses, cells)
        return [table.astype(np.float64) for table in tables]

    @functools.cached_property
    def _shortlist(self) -> tuple[np.ndarray, np.ndarray]:
        return self._call(SeenUnseenMixture.shortlist)

    def best_by_side(
        self,
    ) -> tuple[Int[np.ndarray, "images 2 columns"], Float[np.ndarray, "images 2 2"]]:
        cells, log_masses = self._shortlist
        best = np.arange(self.count)[:, None], log_masses.argmax(axis=1)
        return cells[best], log_masses[best]

    def top_k(self, k: int) -> Combinations:
        cells, log_masses = self._shortlist
        totals = softmax(self._log_masses[0])[1]
        scores, total = (softmax(x + self.log_weights)[1] for x in (log_masses, totals))
        is_repeat = np.tril((cells[:, :, None] == cells[:, None]).all(axis=3), -1).any(axis=2)
        scores = np.where(is_repeat, -np.inf, np.minimum(scores - total[:, None], 0))
        best = np.arange(self.count)[:, None], np.argsort(-scores, axis=1, kind="stable")[:, :k]
        return Combinations(cells[best], scores[best], np.exp(scores[best]))

    def _call(self, method: Any, *inputs: Any) -> Any:
        results = jax.device_get(_compiled(method, self.mixture, *inputs))
        return jax.tree.map(lambda array: array[: self.count], results)


@functools.partial(jax.jit, static_argnums=0)
def _compiled(method: Any, mixture: SeenUnseenMixture, *inputs: Any) -> Any:
    # A ranking must not depend on an accelerator's reduced precision.
    with jax.default_matmul_precision("highest"):
        return method(mixture, *inputs)
