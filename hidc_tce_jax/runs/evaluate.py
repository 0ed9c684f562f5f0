"""Opens and evaluates a run from its folder alone."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from jaxtyping import Float

from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import PathLike, as_path
from hidc_tce_jax.data.audit.overview import not_measurable
from hidc_tce_jax.data.image_features import find_text_part, name_weights
from hidc_tce_jax.evaluation.candidates import Candidates
from hidc_tce_jax.evaluation.curves import best_bias
from hidc_tce_jax.evaluation.protocols import closed_world_protocols, open_world_protocols
from hidc_tce_jax.evaluation.results import check_top_k, make_results
from hidc_tce_jax.evaluation.selection import selection_figure
from hidc_tce_jax.evaluation.summary import Summary
from hidc_tce_jax.formats import MODEL_FORMAT, RUN_FORMAT
from hidc_tce_jax.runs import checkpoints
from hidc_tce_jax.runs.column_results import column_results
from hidc_tce_jax.runs.folder import (
    REFIT,
    HeldOut,
    read_calibrations,
    read_groups,
    read_held_out,
    read_new_words,
    read_run,
    read_sample,
    read_tuned_shapes,
)
from hidc_tce_jax.runs.measuring import deployed_protocols
from hidc_tce_jax.runs.new_word_results import new_word_protocols
from hidc_tce_jax.runs.saved_model import SavedModel
from hidc_tce_jax.scoring.calibrating import Fold, calibrate, calibrate_text, implied_prior
from hidc_tce_jax.scoring.calibration import WORLDS, Calibration
from hidc_tce_jax.scoring.outliers import OutlierDetector, fit_familiarity
from hidc_tce_jax.scoring.predictor import Predictor, check_share
from hidc_tce_jax.scoring.scorer import Scorer, of_seed
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.scoring.text_mix import PairTexts, TextLoader, TextMix
from hidc_tce_jax.scoring.trained_model import TrainedModel

_LOG = logging.getLogger(__name__)
_MOST_FAMILIAR = 4096  # Held-out images that set the limit of familiarity.


@dataclasses.dataclass(frozen=True)
class Run:
    """A run, with each seed's best weights."""

    folder: epath.Path
    spec: ModelSpec
    epochs: int  # How many were trained so far.
    seeds: list[TrainedModel]
    _read: dict[tuple[str, str], HeldOut] = dataclasses.field(default_factory=dict)

    @classmethod
    def open(cls, workdir: PathLike) -> "Run":
        folder = as_path(workdir)
        if MODEL_FORMAT.is_at(folder) and not RUN_FORMAT.is_at(folder):
            raise InputError(
                f"{folder} is a saved model, which has no held-out images. Name a run folder, or "
                "score it on a table: hidc-tce evaluate --workdir=MODEL TABLE"
            )
        spec = read_run(folder)
        scorer = Scorer.create(spec.settings, spec.task)
        stacked = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((spec.settings.num_seeds, *leaf.shape), leaf.dtype),
            scorer.abstract_weights(),
        )
        saved = checkpoints.restore_best(folder, stacked, read_tuned_shapes(folder))
        seeds, tuned = [], saved.best_state.backbone
        for n, best in enumerate(saved.choices):
            seeds.append(TrainedModel(spec, scorer, of_seed(saved.best, n), best))
            if tuned and best.epoch > spec.settings.finetune.frozen_epochs:
                seeds[n] = seeds[n].with_tuned({k: v[n] for k, v in tuned.items()})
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
    def refit(self) -> "Run | None":
        """The same seeds, trained on every row up to their best epochs, if that was done."""
        folder = self.folder / REFIT
        refit = Run.open(folder) if checkpoints.latest_epoch(folder) else None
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

    def fold(self, split: str, seed_index: int) -> Fold:
        features, labels, files = self.held_out(split, seed_index)
        groups = read_groups(self.folder, split)
        return Fold(
            self.seeds[seed_index], features, labels, np.array(files) if groups is None else groups
        )

    @functools.cached_property
    def _cross_fitted(self) -> list[Calibration]:
        return read_calibrations(self.folder)

    def _calibration(self, seed_index: int, worlds: Sequence[str] = WORLDS) -> Calibration:
        """Returns the temperatures and the biases: cross-fitted, or else from validation."""
        if self._cross_fitted:
            return self._cross_fitted[seed_index]
        if "val" not in self.spec.pairs:
            return Calibration()
        return calibrate([self.fold("val", seed_index)], self.spec, worlds)

    def _sample(self, seed_index: int) -> Float[np.ndarray, "images size"] | None:
        return read_sample(self.folder, self.seeds[seed_index].tuned_digest)

    def _familiarity(self, seed_index: int, deployed: "Run") -> OutlierDetector:
        """Its limit comes from images that it was not fitted on."""
        # A refit's fine-tuned backbone gives other features than the held-out ones.
        is_alike = self.seeds[seed_index].tuned_digest == deployed.seeds[seed_index].tuned_digest
        images = (self if is_alike else deployed)._sample(seed_index)
        if "val" in self.spec.pairs and (is_alike or images is None):
            held_out = self.fold("val", seed_index).at_most(_MOST_FAMILIAR).features
            if images is not None:
                return fit_familiarity(images, held_out)
            images = held_out
        assert images is not None  # A run that was cross-fitted has a sample.
        return fit_familiarity(images[::2], images[len(images) > 1 :: 2])

    def _prior(self, seed_index: int, temperature: float) -> Float[np.ndarray, "_ _"] | None:
        if not self.spec.vocabulary.is_pairs or (sample := self._sample(seed_index)) is None:
            return None
        return implied_prior(self.seeds[seed_index], sample, temperature)

    def text_mix(
        self, seed_index: int, calibration: Calibration, load: TextLoader | None = None
    ) -> TextMix | None:
        """Returns what new words need; None without a text tower or a validation set."""
        spec = self.spec
        if (
            "val" not in spec.pairs
            or not spec.vocabulary.is_pairs
            or find_text_part(spec.parts) is None
        ):
            return None
        try:
            texts = PairTexts(spec, load or spec.text_encoder)
            return calibrate_text(self.fold("val", seed_index), calibration, texts)
        except InputError as error:  # It can still name images.
            _LOG.warning("The model is without what new words need: %s", error)
            return None

    def deployed_model(
        self, seed_index: int, refit: bool = True, load: TextLoader | None = None
    ) -> SavedModel:
        """Returns that seed, or its refit if there is one, with every part of its calibration."""
        deployed = (self.refit if refit else None) or self
        if (calibration := self._calibration(seed_index)).has_held_out:
            calibration = calibration.moved(self.spec, deployed.spec)._replace(
                familiarity=self._familiarity(seed_index, deployed),
                prior=deployed._prior(seed_index, calibration.temperature),
                text_mix=self.text_mix(seed_index, calibration, load),
            )
        return SavedModel(deployed.seeds[seed_index], calibration, deployed is not self)

    def predictor(
        self,
        seed_index: int,
        unseen_share: float | None = None,
        will_accept: bool = False,
        will_adapt: bool = False,
    ) -> Predictor:
        """As `predict` answers by default, but never the refit, which has seen every image.

        It has only the parts of the calibration that will be needed, since each takes time.
        """
        calibration = self._calibration(seed_index, [self.spec.default_world])
        if calibration.has_held_out and will_accept:
            calibration = calibration._replace(familiarity=self._familiarity(seed_index, self))
        if will_adapt:
            calibration = calibration._replace(
                prior=self._prior(seed_index, calibration.temperature)
            )
        return Predictor(self.seeds[seed_index], calibration, given_share=unseen_share)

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
        if not run.vocabulary.is_pairs and (top_k != 1 or adapt):
            raise InputError("top_k and adapt are for models of pairs, and this one has columns.")
        predictors = [
            self.predictor(n, unseen_share, precision is not None, adapt) for n in range(len(held))
        ]
        if not run.vocabulary.is_pairs:
            results = column_results(predictors, held, precision)
        else:
            results = self._pair_results(predictors, split, top_k, precision, adapt)
        return {
            "method": run.settings.method,
            "preset": run.settings.preset,
            "weights": name_weights(run.parts) or None,
            "finetuned": run.settings.finetune.rates or None,
            "split": split,
            "fingerprint": run.fingerprints["labels"],
            "epochs": self.epochs,
            "unseen_share": predictors[0].unseen_share,
            "has_refit": self.refit is not None,
            "not_measurable": not_measurable(run.vocabulary, held[0].labels),
            **results,
        }

    def _pair_results(
        self,
        predictors: Sequence[Predictor],
        split: str,
        top_k: int,
        precision: float | None,
        adapt: bool,
    ) -> dict[str, Any]:
        run, held = self.spec, [self.held_out(split, n) for n in range(len(self.seeds))]
        check_top_k(top_k, len(run.vocabulary.attributes) * len(run.vocabulary.objects))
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
            models = [self.deployed_model(n, refit=False) for n in range(len(held))]
            new, sizes = new_word_protocols(models, read_new_words(self.folder), held)
            figures = [own | {"new_words": more} for own, more in zip(figures, new, strict=True)]
        results = make_results(summaries[0], figures, about)
        results["candidate_sets"] |= sizes
        return results


def validation_figures(run: Run) -> dict[str, Any] | None:
    """Returns what training reports; None if the run has no validation set."""
    return run.evaluate("val") if "val" in run.spec.pairs else None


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
    return Run.open(workdir).evaluate(split, top_k, unseen_share, precision, adapt)
