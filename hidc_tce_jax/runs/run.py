"""A run, opened from its folder alone: each seed's best weights, and their calibration."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence

import jax
import numpy as np
from etils import epath
from jaxtyping import Float

from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import PathLike, as_path
from feature_extraction.texts import TextEncoder
from hidc_tce_jax.data.image_features import find_text_part
from hidc_tce_jax.evaluation.candidates import Candidates
from hidc_tce_jax.evaluation.selection import selection_metric
from hidc_tce_jax.evaluation.summary import Summary
from hidc_tce_jax.formats import MODEL_FORMAT, RUN_FORMAT
from hidc_tce_jax.migrations import checkpoint_has_prompts
from hidc_tce_jax.runs import checkpoints
from hidc_tce_jax.runs.folder import (
    REFIT,
    HeldOut,
    read_calibrations,
    read_groups,
    read_held_out,
    read_inner_model,
    read_run,
    read_sample,
    read_tuned_shapes,
)
from hidc_tce_jax.runs.saved_model import SavedModel
from hidc_tce_jax.scoring.calibration import WORLDS, Calibration
from hidc_tce_jax.scoring.calibrator import Fold, calibrate
from hidc_tce_jax.scoring.label_shift import implied_prior
from hidc_tce_jax.scoring.outliers import OutlierDetector, fit_outlier_detector
from hidc_tce_jax.scoring.predictor import Predictor
from hidc_tce_jax.scoring.scorer import Scorer, of_seed
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.scoring.text_calibrator import calibrate_text
from hidc_tce_jax.scoring.text_mix import PairTexts, TextLoader, TextMix
from hidc_tce_jax.scoring.tokens import on_disk
from hidc_tce_jax.scoring.trained_model import TrainedModel

TowerLoader = Callable[[TrainedModel], TextEncoder]

_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Run:
    folder: epath.Path
    spec: ModelSpec
    epochs: int  # How many were trained so far.
    seeds: list[TrainedModel]
    _load_texts: TowerLoader | None = None
    # These keep what was read or fitted: by split and backbone, by split and k, and by seed.
    _held_out: dict[tuple[str, str], HeldOut] = dataclasses.field(default_factory=dict)
    _summaries: dict[tuple[str, int], list[Summary]] = dataclasses.field(default_factory=dict)
    _calibrations: dict[int, Calibration] = dataclasses.field(default_factory=dict)

    @classmethod
    def open(cls, workdir: PathLike, load_texts: TowerLoader | None = None) -> "Run":
        """`load_texts` gives a model's text tower, if that is not where the run recorded it."""
        folder = as_path(workdir)
        if MODEL_FORMAT.is_at(folder) and not RUN_FORMAT.is_at(folder):
            raise InputError(
                f"{folder} is a saved model, which has no held-out images. Name a run folder, or "
                "score it on a table: hidc-tce evaluate --workdir=MODEL TABLE"
            )
        spec = read_run(folder)
        scorer = Scorer.create(spec.settings, spec.task)
        stored = scorer if checkpoint_has_prompts(folder) else scorer.for_training()
        stacked = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((spec.settings.num_seeds, *leaf.shape), leaf.dtype),
            stored.abstract_weights(),
        )
        saved = checkpoints.restore_best(folder, stacked, read_tuned_shapes(folder))
        seeds, tuned = [], saved.best_state.backbone
        for n, best in enumerate(saved.choices):
            seeds.append(TrainedModel(spec, scorer, of_seed(saved.best, n), best))
            if tuned and best.epoch > spec.settings.finetune.frozen_epochs:
                seeds[n] = seeds[n].with_tuned({k: v[n] for k, v in tuned.items()})
        if stacked.buffers.keys() != scorer.abstract_weights().buffers.keys():
            seeds = _with_prompts(folder, seeds, load_texts)
        return cls(folder, spec, saved.epoch, seeds, load_texts)

    @property
    def has_validation(self) -> bool:
        return "val" in self.spec.pairs

    @property
    def best_seed_index(self) -> int:
        """Picks the best validation score; or the first seed, without a validation set."""
        return int(np.argmax([trained.best.score or 0.0 for trained in self.seeds]))

    @property
    def best_epochs(self) -> list[int]:
        return [trained.best.epoch for trained in self.seeds]

    @property
    def select_by(self) -> str | None:
        """Names the validation metric that chose the epochs, if there is a validation set."""
        if not self.has_validation:
            return None
        spec, labels = self.spec, self.held_out("val").labels
        wanted = spec.settings.train.select_by
        return selection_metric(wanted, spec.vocabulary, spec.pairs["train"], labels)

    @functools.cached_property
    def refit(self) -> "Run | None":
        """Opens the same seeds, trained on every row up to their best epochs, if that was done."""
        folder = self.folder / REFIT
        refit = Run.open(folder, self._load_texts) if checkpoints.latest_epoch(folder) else None
        return refit if refit and refit.best_epochs == self.best_epochs else None

    def held_out(self, split: str, seed_index: int | None = None) -> HeldOut:
        """Returns a split with the features of that seed's backbone, or else of the best seed's."""
        has = [name for name in ("val", "test") if name in self.spec.pairs]
        if split not in has:
            others = f"it has {' and '.join(has)}" if has else "all its images were for training"
            raise InputError(f"{self.folder} has no {split} split to score; {others}.")
        trained = self.seeds[self.best_seed_index if seed_index is None else seed_index]
        if (key := (split, trained.tuned_digest)) not in self._held_out:
            images = read_held_out(self.folder, *key)
            if self.spec.token_size:  # Every seed has its own.
                images = images._replace(features=on_disk([images.features]))
            self._held_out[key] = images
        return self._held_out[key]

    def summaries(self, split: str, top_k: int = 1) -> list[Summary]:
        """Scores a held-out split against all pairs, once for each seed."""
        if (split, top_k) not in self._summaries:
            spec, summaries = self.spec, []
            candidates = Candidates.for_split(spec.vocabulary, spec.pairs, split, open_world=True)
            for seed_index, trained in enumerate(self.seeds):
                features, labels, _ = self.held_out(split, seed_index)
                inputs = features, labels, candidates, top_k, spec.scaled
                summaries.append(trained.scorer.summarise(trained.weights, *inputs))
            self._summaries[split, top_k] = summaries
        return self._summaries[split, top_k]

    def fold(self, split: str, seed_index: int) -> Fold:
        features, labels, files = self.held_out(split, seed_index)
        groups = read_groups(self.folder, split)
        groups = np.array(files) if groups is None else groups
        return Fold(self.seeds[seed_index], features, labels, groups)

    def deployed_model(
        self, seed_index: int, refit: bool = True, load: TextLoader | None = None
    ) -> SavedModel:
        """Returns that seed, or its refit if there is one, with every part of its calibration."""
        deployed = (self.refit if refit else None) or self
        if (calibration := self._calibration(seed_index, WORLDS)).has_held_out:
            calibration = calibration.moved(self.spec, deployed.spec)._replace(
                familiarity=self._outlier_detector(seed_index, deployed),
                prior=deployed._prior(seed_index, calibration.temperature),
                text_mix=self._text_mix(seed_index, calibration, load),
            )
        return SavedModel(deployed.seeds[seed_index], calibration, deployed is not self)

    def predictor(
        self,
        seed_index: int,
        unseen_share: float | None = None,
        will_accept: bool = False,
        will_adapt: bool = False,
    ) -> Predictor:
        """Returns what answers by default, but never the refit, which has seen every image.

        It has only the parts of the calibration that will be needed, since each takes time.
        """
        calibration = self._calibration(seed_index, [self.spec.default_world])
        if calibration.has_held_out and will_accept:
            calibration = calibration._replace(familiarity=self._outlier_detector(seed_index, self))
        if will_adapt:
            prior = self._prior(seed_index, calibration.temperature)
            calibration = calibration._replace(prior=prior)
        return Predictor(self.seeds[seed_index], calibration, given_share=unseen_share)

    @functools.cached_property
    def _cross_fitted(self) -> list[Calibration]:
        return read_calibrations(self.folder)

    def _calibration(self, seed_index: int, worlds: Sequence[str]) -> Calibration:
        """Returns the temperatures and the biases: cross-fitted, or else from validation."""
        if self._cross_fitted:
            return self._cross_fitted[seed_index]
        calibration = self._calibrations.get(seed_index, Calibration())
        if self.has_validation and set(worlds) - calibration.worlds.keys():
            calibration = calibrate([self.fold("val", seed_index)], self.spec, worlds)
            self._calibrations[seed_index] = calibration
        return calibration

    def _sample(self, seed_index: int) -> Float[np.ndarray, "images size"] | None:
        return read_sample(self.folder, self.seeds[seed_index].tuned_digest)

    def _outlier_detector(self, seed_index: int, deployed: "Run") -> OutlierDetector:
        """Fits on training images, and sets the limit on other images."""
        # A refit's fine-tuned backbone gives other features than the held-out ones.
        is_alike = self.seeds[seed_index].tuned_digest == deployed.seeds[seed_index].tuned_digest
        images = (self if is_alike else deployed)._sample(seed_index)
        width = self.spec.sources[0].size if self.spec.token_size else None
        if self.has_validation and (is_alike or images is None):
            held_out = self.held_out("val", seed_index).features
            if images is not None:
                return fit_outlier_detector(images, held_out, width)
            images = held_out
        assert images is not None  # A run that was cross-fitted has a sample.
        return fit_outlier_detector(images[::2], images[len(images) > 1 :: 2], width)

    def _prior(self, seed_index: int, temperature: float) -> Float[np.ndarray, "_ _"] | None:
        if not self.spec.vocabulary.is_pairs or (sample := self._sample(seed_index)) is None:
            return None
        return implied_prior(self.seeds[seed_index], sample, temperature)

    def _text_mix(
        self, seed_index: int, calibration: Calibration, load: TextLoader | None
    ) -> TextMix | None:
        """Returns what new words need, if the run has a text tower and a validation set."""
        spec = self.seeds[seed_index].spec  # A tuned backbone takes no new words.
        has_text_tower = find_text_part(spec.sources) is not None
        if not (self.has_validation and spec.vocabulary.is_pairs and has_text_tower):
            return None
        try:
            texts = PairTexts(spec, load or spec.text_encoder)
            return calibrate_text(self.fold("val", seed_index), calibration, texts)
        except InputError as error:  # The model can still name images.
            _LOG.warning("The model is without what new words need: %s", error)
            return None


def _with_prompts(
    folder: epath.Path, seeds: list[TrainedModel], load: TowerLoader | None
) -> list[TrainedModel]:
    """Returns the seeds with every pair's prompt. The run's saved model spares one the tower."""
    first, inner = seeds[0], read_inner_model(folder)
    known = {inner.trained.best: inner.trained.weights} if inner and not inner.is_refit else {}
    if lacking := [seed for seed in seeds if seed.best not in known]:
        _LOG.info("Embedding every pair's prompt for %d of %d seeds.", len(lacking), len(seeds))
        texts = (load(first) if load else first.spec.text_encoder(0)).reader()
        known |= {seed.best: seed.scorer.with_prompts(seed.weights, texts) for seed in lacking}
    return [dataclasses.replace(seed, weights=known[seed.best]) for seed in seeds]
