"""A calibrated model with its candidates and its bias: what answers, in use and in evaluation."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator

import numpy as np
from jaxtyping import Bool, Float, Int

from feature_extraction.common.errors import InputError
from hidc_tce_jax.data.labels import rows_of
from hidc_tce_jax.evaluation.deployed import Answers
from hidc_tce_jax.scoring.accepting import Threshold, find_threshold, shares_to_cover
from hidc_tce_jax.scoring.adapting import check_size, frequency_ratios
from hidc_tce_jax.scoring.calibration import Calibration, World, image_weights, log_odds
from hidc_tce_jax.scoring.fitted import Fitted
from hidc_tce_jax.scoring.sides import Sides, find_sides, softmax


def check_share(name: str, share: float | None) -> None:
    if share is not None and not 0 < share < 1:
        raise InputError(f"{name} must be above 0 and below 1, such as 0.5 or 0.95, not {share}.")


@dataclasses.dataclass(frozen=True)
class Predictor:
    """Its methods take scores without the bias, as `score_chunks` gives them."""

    fitted: Fitted
    calibration: Calibration
    pairs: Int[np.ndarray, "pairs 2"]  # Sorted.
    given_bias: float | None = None
    given_share: float | None = None
    adapts: bool = False

    def __post_init__(self) -> None:
        check_share("unseen_share", self.given_share)
        if self.given_bias is not None and not math.isfinite(self.given_bias):
            raise InputError(f"The bias must be a finite number, not {self.given_bias}.")
        if self.given_share is not None:
            if self.given_bias is not None:
                raise InputError("unseen_share sets the bias, so give only one of the two.")
            self._held_out("unseen_share")
        if self.adapts:
            self._held_out("adapt")
            if self.calibration.prior() is None:
                raise InputError(
                    "adapt needs a sample of the training images, which this model's release did "
                    "not keep. Train it again."
                )

    @functools.cached_property
    def is_unseen(self) -> Bool[np.ndarray, " pairs"]:
        return self.fitted.spec.is_unseen(self.pairs)

    @functools.cached_property
    def _is_unlisted(self) -> Bool[np.ndarray, " pairs"]:
        return rows_of(self.pairs, self.fitted.spec.task.listed_pairs) < 0

    @property
    def world(self) -> str:
        return "all" if self._is_unlisted.any() else "listed"

    @property
    def is_calibrated(self) -> bool:
        return self.calibration.world("listed") is not None

    @property
    def unseen_share(self) -> float | None:
        """None for a model that keeps the bias of an earlier release."""
        return self.given_share or self.fitted.spec.unseen_share

    @functools.cached_property
    def chosen_bias(self) -> float | None:
        """None if there was nothing to choose it on."""
        if self.given_bias is not None:
            return float(self.given_bias)
        if self.unseen_share is None:
            return self.calibration.stored_bias(self.world)
        if world := self.calibration.world(self.world):
            return world.even_bias + self.calibration.temperature * log_odds(self.unseen_share)
        return None

    @property
    def bias(self) -> float:
        return self.chosen_bias or 0.0

    def check_count(self, images: int) -> None:
        if self.adapts:
            check_size(images, len(self.pairs))

    def score_chunks(
        self, features: Float[np.ndarray, "n size"]
    ) -> Iterator[Float[np.ndarray, "_ pairs"]]:
        self.check_count(len(features))
        chunks: Iterable[np.ndarray] = self.fitted.score_chunks(features, self.pairs)
        offsets = np.zeros(len(self.pairs))
        if self.adapts:
            chunks = list(chunks)
            probabilities = np.concatenate([self.probabilities(chunk) for chunk in chunks])
            ratios = frequency_ratios(probabilities, self._prior(), self._is_unlisted)
            offsets += self.calibration.temperature * np.log(ratios)
        return (chunk + offsets for chunk in chunks)

    def probabilities(self, scores: Float[np.ndarray, "n pairs"]) -> Float[np.ndarray, "n pairs"]:
        return softmax((scores + self.bias * self.is_unseen) / self.calibration.temperature)[0]

    def rank(self, scores: Float[np.ndarray, " pairs"], top_k: int) -> Int[np.ndarray, " k"]:
        """One image's best columns, but none that is ruled out. Ties fall as in evaluation."""
        biased = scores + self.bias * self.is_unseen
        lowest = np.partition(biased, -min(top_k, len(biased)))[-min(top_k, len(biased))]
        near = np.flatnonzero((biased >= lowest) & (biased > -np.inf))
        # The bare scores keep their order where the bias has swallowed them.
        return near[np.lexsort((-scores[near], self.is_unseen[near], -biased[near]))[:top_k]]

    def sides(self, chunks: Iterable[Float[np.ndarray, "_ pairs"]]) -> Sides:
        return find_sides(chunks, self.pairs, self.is_unseen, self.calibration.temperature)

    def answers(self, chunks: Iterable[Float[np.ndarray, "_ pairs"]]) -> Answers:
        return self.sides(chunks).answers(self.bias, self.calibration.temperature)

    def thresholds(self, precision: float) -> list[Threshold]:
        """For the pair, the attribute and the object."""
        check_share("precision", precision)
        world = self._held_out("precision")
        if self.adapts or len(self.pairs) < len(self.fitted.spec.candidates(self.world)):
            raise InputError(
                "precision rests on held-out images that were scored against the listed pairs and "
                "against all pairs. It cannot be promised with other candidates, or with adapt."
            )
        # A refit model may list no unseen pair. Then it is wrong about every image of one.
        bias = self.bias if self.is_unseen.any() else -math.inf
        answers = world.sides.answers(bias, self.calibration.temperature)
        shares = shares_to_cover(self.unseen_share or 0.5)
        weights = [image_weights(world.labels, world.is_seen, share) for share in shares]
        return [
            find_threshold(probabilities, right, weights, precision)
            for probabilities, right in zip(
                answers.probabilities.T, answers.right(world.labels).T, strict=True
            )
        ]

    def _held_out(self, option: str) -> World:
        if self.fitted.spec.new_words:
            raise InputError(f"{option} needs held-out images, and the new words have none.")
        if not (world := self.calibration.world(self.world)):
            raise InputError(
                f"{option} needs held-out images, and this model has none: its run had no "
                "validation set, or an earlier release saved it. Save it again from its run, or "
                "train with config.data.holdout=0.2."
            )
        return world

    def _prior(self) -> Float[np.ndarray, " pairs"]:
        """How common `probabilities` takes each candidate to be."""
        spec, table = self.fitted.spec, self.calibration.prior()
        assert table is not None
        every = spec.candidates(self.world)
        unseen_total = table[*every[spec.is_unseen(every)].T].sum() or 1
        shift = (self.bias - self._held_out("adapt").even_bias) / self.calibration.temperature
        seen, unseen = softmax(np.array([[0, shift]]))[0][0]
        prior = table[*self.pairs.T] * np.where(self.is_unseen, unseen / unseen_total, seen)
        return prior / (prior.sum() or 1)


def accepted(
    answers: Answers, thresholds: list[Threshold], is_familiar: Bool[np.ndarray, " images"]
) -> Bool[np.ndarray, "images 3"]:
    lowest = np.array([threshold.probability for threshold in thresholds])
    return (answers.probabilities >= lowest) & is_familiar[:, None]
