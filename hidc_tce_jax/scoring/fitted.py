"""One seed's trained model. It has no optimiser state and no held-out images."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from feature_extraction.tuning import Arrays, digest_of
from hidc_tce_jax.evaluation.summary import NonFiniteScoresError
from hidc_tce_jax.scoring.scorer import Scorer, Weights
from hidc_tce_jax.scoring.spec import ModelSpec


@dataclasses.dataclass(frozen=True)
class BestEpoch:
    """The epoch that a seed's best weights come from, with its validation score and bias."""

    seed: int
    epoch: int = 0
    score: float | None = None
    bias: float | None = None


@dataclasses.dataclass(frozen=True)
class Fitted:
    """Its methods take features as the backbone gave them."""

    spec: ModelSpec
    scorer: Scorer
    weights: Weights
    best: BestEpoch
    tuned: Arrays | None = None  # Those of the first backbone's arrays that were fine-tuned.

    def with_tuned(self, arrays: Arrays) -> "Fitted":
        first, *others = self.spec.parts
        first = first._replace(recipe={**(first.recipe or {}), "tuned": digest_of(arrays)})
        spec = dataclasses.replace(self.spec, parts=(first, *others))
        return dataclasses.replace(self, spec=spec, tuned=arrays)

    @property
    def tuned_digest(self) -> str:
        return (self.spec.parts[0].recipe or {}).get("tuned", "")

    def score_chunks(
        self, features: Float[np.ndarray, "n size"], pairs: Int[np.ndarray, "p 2"]
    ) -> Iterator[Float[np.ndarray, "_ p"]]:
        """The rows of the score matrix, without a bias, for features as the backbone gave them."""
        start = 0
        for scores in self.scorer.score_chunks(self.weights, self.spec.scaled(features), pairs):
            if not (is_sound := (scores < np.inf).all(axis=1)).all():
                raise NonFiniteScoresError(start + int(is_sound.argmin()))
            start += len(scores)
            yield scores

    def retrieval_scores(
        self, features: Float[np.ndarray, "n size"], pairs: Int[np.ndarray, "p 2"]
    ) -> Float[np.ndarray, "n p"]:
        """Each column ranks the images for one pair; higher is better.

        An image may be near to all pairs or far from all, so its scores are standardised by those
        that it gives the listed pairs.
        """
        changes = {k: jnp.float32(v) for k, v in self.scorer.network.kind.for_retrieval.items()}
        changed = dataclasses.replace(self.scorer, numbers=self.scorer.numbers | changes)
        ranker, every = (
            dataclasses.replace(self, scorer=changed),
            [pairs, self.spec.task.listed_pairs],
        )
        parts = []
        for scores in ranker.score_chunks(features, np.concatenate(every)):
            wanted, others = np.split(scores, [len(pairs)], axis=1)
            options: Any = {"axis": 1, "keepdims": True, "where": np.isfinite(others)}
            mean = others.mean(dtype=np.float64, **options)
            spread = others.std(dtype=np.float64, **options)
            parts.append(((wanted - mean) / np.where(spread > 0, spread, 1)).astype(np.float32))
        return np.concatenate(parts)
