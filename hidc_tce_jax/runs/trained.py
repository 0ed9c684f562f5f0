"""Opens and evaluates a run from its folder alone."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from etils import epath

from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import PathLike, as_path
from hidc_tce_jax.data.audit.overview import not_measurable
from hidc_tce_jax.data.image_features import name_weights
from hidc_tce_jax.evaluation.candidates import Candidates
from hidc_tce_jax.evaluation.curves import best_bias
from hidc_tce_jax.evaluation.protocols import closed_world_protocols, open_world_protocols
from hidc_tce_jax.evaluation.results import check_top_k, make_results
from hidc_tce_jax.evaluation.selection import selection_figure
from hidc_tce_jax.evaluation.summary import Summary
from hidc_tce_jax.runs import checkpoints
from hidc_tce_jax.runs.column_results import column_results
from hidc_tce_jax.runs.folder import (
    REFIT,
    HeldOut,
    read_held_out,
    read_new_words,
    read_run,
    read_sample,
    read_tuned_shapes,
)
from hidc_tce_jax.runs.measuring import deployed_protocols
from hidc_tce_jax.runs.new_word_results import new_word_protocols
from hidc_tce_jax.scoring.calibrating import calibrate
from hidc_tce_jax.scoring.calibration import Calibration
from hidc_tce_jax.scoring.column_predictor import ColumnPredictor
from hidc_tce_jax.scoring.fitted import Fitted
from hidc_tce_jax.scoring.predictor import Predictor, check_share
from hidc_tce_jax.scoring.scorer import Scorer, of_seed
from hidc_tce_jax.scoring.spec import ModelSpec


@dataclasses.dataclass(frozen=True)
class Trained:
    """A run, with each seed's best weights."""

    folder: epath.Path
    spec: ModelSpec
    epochs: int  # How many were trained so far.
    seeds: list[Fitted]
    _read: dict[tuple[str, str], HeldOut] = dataclasses.field(default_factory=dict)

    @classmethod
    def open(cls, workdir: PathLike) -> "Trained":
        folder = as_path(workdir)
        spec = read_run(folder)
        scorer = Scorer.create(spec.settings, spec.task)
        stacked = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((spec.settings.num_seeds, *leaf.shape), leaf.dtype),
            scorer.abstract_weights(),
        )
        saved = checkpoints.restore_best(folder, stacked, read_tuned_shapes(folder))
        seeds = []
        for n, best in enumerate(saved.choices):
            seeds.append(Fitted(spec, scorer, of_seed(saved.best, n), best))
            if saved.best_tuned and best.epoch > spec.settings.finetune.frozen_epochs:
                seeds[n] = seeds[n].with_tuned({k: v[n] for k, v in saved.best_tuned.items()})
        return cls(folder, spec, saved.epoch, seeds)

    @property
    def best_seed_index(self) -> int:
        """The seed with the best validation score; the first, without a validation set."""
        return int(np.argmax([fitted.best.score or 0.0 for fitted in self.seeds]))

    @property
    def select_by(self) -> str | None:
        """The validation figure that chose the epochs. None without a validation set."""
        if "val" not in self.spec.pairs:
            return None
        spec, labels = self.spec, self.held_out("val").labels
        wanted = spec.settings.train.select_by
        return selection_figure(wanted, spec.vocabulary, spec.pairs["train"], labels)

    @functools.cached_property
    def refit(self) -> "Trained | None":
        """The same seeds, trained on every row up to their best epochs, if that was done."""
        folder = self.folder / REFIT
        refit = Trained.open(folder) if checkpoints.latest_epoch(folder) else None
        return refit if refit and refit.best_epochs == self.best_epochs else None

    @property
    def best_epochs(self) -> list[int]:
        return [fitted.best.epoch for fitted in self.seeds]

    def held_out(self, split: str, seed_index: int | None = None) -> HeldOut:
        """With the features of that seed's backbone; by default the best seed's."""
        has = [name for name in ("val", "test") if name in self.spec.pairs]
        if split not in has:
            others = f"it has {' and '.join(has)}" if has else "all its images were for training"
            raise InputError(f"{self.folder} has no {split} split to score; {others}.")
        fitted = self.seeds[self.best_seed_index if seed_index is None else seed_index]
        if (key := (split, fitted.tuned_digest)) not in self._read:
            self._read[key] = read_held_out(self.folder, *key)
        return self._read[key]

    def summaries(self, split: str, top_k: int = 1) -> list[Summary]:
        """For each seed, a held-out split against all pairs."""
        return [self._summary(n, split, top_k) for n in range(len(self.seeds))]

    def _summary(self, seed_index: int, split: str, top_k: int) -> Summary:
        spec, held, fitted = self.spec, self.held_out(split, seed_index), self.seeds[seed_index]
        candidates = Candidates.for_split(spec.vocabulary, spec.pairs, split, open_world=True)
        inputs = held.features, held.labels, candidates, top_k, spec.scaled
        return fitted.scorer.summarise(fitted.weights, *inputs)

    def calibration(self, seed_index: int, deployed: "Trained") -> Calibration:
        """For that seed of `deployed`, which is this run or its refit."""
        if "val" not in self.spec.pairs:
            return Calibration()
        fitted, held = self.seeds[seed_index], self.held_out("val", seed_index)

        @functools.cache
        def stored_bias(world: str) -> float | None:
            if deployed.spec.unseen_share or fitted.best.bias is None:
                return None
            if world == "listed":
                return fitted.best.bias
            return best_bias(self._summary(seed_index, "val", 1), "open_world")

        def sample(model: Fitted) -> np.ndarray | None:
            return read_sample(
                self.folder if model is fitted else deployed.folder, model.tuned_digest
            )

        found = calibrate(fitted, held.features, held.labels, deployed.seeds[seed_index], sample)
        return dataclasses.replace(found, stored_bias=stored_bias)

    def predictor(self, seed_index: int, unseen_share: float | None = None) -> Predictor:
        """As `predict` answers by default, but never the refit, which has seen every image."""
        fitted, calibration = self.seeds[seed_index], self.calibration(seed_index, self)
        return Predictor(fitted, calibration, self.spec.task.listed_pairs, None, unseen_share)

    def column_predictor(
        self, seed_index: int, unseen_share: float | None = None
    ) -> ColumnPredictor:
        return ColumnPredictor(
            self.seeds[seed_index], self.calibration(seed_index, self), unseen_share
        )

    def evaluate(
        self,
        split: str,
        top_k: int = 1,
        unseen_share: float | None = None,
        precision: float | None = None,
        adapt: bool = False,
    ) -> dict[str, Any]:
        run, held = self.spec, [self.held_out(split, n) for n in range(len(self.seeds))]
        check_share("precision", precision)
        if not run.vocabulary.columns:
            results = self._pair_results(split, top_k, unseen_share, precision, adapt)
        elif top_k != 1 or adapt:
            raise InputError("top_k and adapt are for models of pairs, and this one has columns.")
        else:
            predictors = [self.column_predictor(n, unseen_share) for n in range(len(self.seeds))]
            results = column_results(predictors, held, precision)
        return {
            "method": run.settings.method,
            "preset": run.settings.preset,
            "weights": name_weights(run.parts) or None,
            "finetuned": run.settings.finetune.rates or None,
            "split": split,
            "fingerprint": run.fingerprints["labels"],
            "epochs": self.epochs,
            "unseen_share": unseen_share or run.unseen_share,
            "has_refit": self.refit is not None,
            "not_measurable": not_measurable(run.vocabulary, held[0].labels),
            **results,
        }

    def _pair_results(
        self,
        split: str,
        top_k: int,
        unseen_share: float | None,
        precision: float | None,
        adapt: bool,
    ) -> dict[str, Any]:
        run, held = self.spec, [self.held_out(split, n) for n in range(len(self.seeds))]
        check_top_k(top_k, len(run.vocabulary.attributes) * len(run.vocabulary.objects))
        predictors = [self.predictor(n, unseen_share) for n in range(len(self.seeds))]
        deployed = [
            deployed_protocols(*one, precision, adapt) for one in zip(predictors, held, strict=True)
        ]
        summaries = self.summaries(split, top_k)
        open_biases: list[float | None] = [None] * len(summaries)
        if "val" in run.pairs:
            validation = summaries if (split, top_k) == ("val", 1) else self.summaries("val")
            open_biases = [best_bias(summary, "open_world") for summary in validation]

        figures, about = [], []
        for predictor, first, summary, bias in zip(
            predictors, deployed, summaries, open_biases, strict=True
        ):
            choice = predictor.fitted.best
            closed = closed_world_protocols(summary, choice.bias)
            figures.append(first | closed | open_world_protocols(summary, bias))
            about.append(
                {
                    "seed": choice.seed,
                    "epoch": choice.epoch,
                    "deployed_bias": predictor.chosen_bias,
                    "temperature": predictor.calibration.temperature,
                    "bias": choice.bias,
                    "open_world_bias": bias,
                }
            )
        sizes: dict[str, int] = {}
        if split == "test" and run.settings.data.holdout_words:
            new, sizes = new_word_protocols(predictors, read_new_words(self.folder), held)
            figures = [own | {"new_words": more} for own, more in zip(figures, new, strict=True)]
        results = make_results(summaries[0], figures, about)
        results["candidate_sets"] |= sizes
        return results


def evaluate_run(
    workdir: PathLike,
    *,
    split: str = "test",
    top_k: int = 1,
    unseen_share: float | None = None,
    precision: float | None = None,
    adapt: bool = False,
) -> dict[str, Any]:
    """Every protocol's figures, in percent, for each seed's best epoch and as their mean.

    Args:
        workdir: A run folder. It is only read, and may still be training.
        split: "test" or "val".
        top_k: An image is right if its pair is among this many. `deployed` is always top 1.
        unseen_share: As in `Model.predict`, for the `deployed` figures.
        precision: Adds `accepted`: how that option of `Model.predict` does on this split.
        adapt: Adds `transductive`: how that option does.
    """
    return Trained.open(workdir).evaluate(split, top_k, unseen_share, precision, adapt)
