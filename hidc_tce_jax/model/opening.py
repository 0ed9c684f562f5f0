"""Opens a saved model or a run folder as all that is needed to answer."""

import functools
import logging
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from etils import epath

from feature_extraction.common.errors import InputError, name_some
from feature_extraction.common.folders import PathLike, as_path
from hidc_tce_jax.data.labels import PairIds
from hidc_tce_jax.formats import RUN_FORMAT
from hidc_tce_jax.model.backbone import Backbone, backbones_of
from hidc_tce_jax.model.run_cache import Opened, remembered
from hidc_tce_jax.model.saving import MODEL_FORMAT, read_model
from hidc_tce_jax.model.words import read_candidates, read_column, read_words
from hidc_tce_jax.runs.folder import REFIT
from hidc_tce_jax.scoring.calibration import WORLDS, Calibration
from hidc_tce_jax.scoring.column_predictor import ColumnPredictor
from hidc_tce_jax.scoring.fitted import Fitted
from hidc_tce_jax.scoring.new_words import extend, with_words
from hidc_tce_jax.scoring.predictor import Predictor
from hidc_tce_jax.scoring.text_mix import PairTexts

CandidatesLike = PathLike | Iterable[Sequence[str]]

_LOG = logging.getLogger(__name__)


class Learnt(NamedTuple):
    fitted: Fitted
    backbones: list[Backbone]
    calibration: Calibration

    def with_words(self, words: object) -> "Learnt":
        columns, names = read_words(words)
        by_place: dict[int, tuple[str, ...]] = {}
        for column in columns:
            if (place := read_column(self.fitted.spec, column.name)) in by_place:
                raise InputError(f"The column {column.name} is named twice.")
            by_place[place] = column.values
        spec = with_words(self.fitted.spec, [by_place.get(n, ()) for n in (0, 1)], names)
        texts = PairTexts(spec, lambda part: self.backbones[part].texts)
        fitted = extend(self.fitted, self.calibration, spec, texts)
        return Learnt(fitted, self.backbones, Calibration())

    def candidates(self, candidates: CandidatesLike) -> PairIds:
        if self.fitted.spec.vocabulary.columns:
            raise InputError("This model has no pairs. Name one of its columns.")
        if isinstance(candidates, str) and candidates in WORLDS:
            return self.fitted.spec.candidates(candidates)
        return read_candidates(self.fitted.spec.vocabulary, candidates)

    def predictor(
        self,
        candidates: CandidatesLike,
        bias: float | None,
        unseen_share: float | None,
        adapt: bool = False,
    ) -> Predictor:
        pairs = self.candidates(candidates)
        return Predictor(self.fitted, self.calibration, pairs, bias, unseen_share, adapt)

    def column_predictor(
        self,
        candidates: CandidatesLike,
        bias: float | None,
        unseen_share: float | None,
        adapt: bool = False,
    ) -> ColumnPredictor:
        if not (isinstance(candidates, str) and candidates in WORLDS) or bias is not None or adapt:
            raise InputError(
                "candidates, bias and adapt are for models of pairs. This one may answer any "
                "combination of its columns; unseen_share says how often a new one is expected."
            )
        return ColumnPredictor(self.fitted, self.calibration, unseen_share)


def open_model(
    path: PathLike,
    seed: int | None = None,
    weights: PathLike | None = None,
    refit: bool = True,
    is_kept: bool = False,
) -> Learnt:
    """With `is_kept` a run opens faster the next time, but must not change while it is in use."""
    folder = as_path(path)
    if MODEL_FORMAT.is_at(folder):
        fitted, calibration = read_model(folder)
        _choose_seed(folder, [fitted], seed)
    elif RUN_FORMAT.is_at(folder):
        open_run = functools.partial(_open_run, folder, seed, refit)
        opened = remembered(folder, (seed, refit), open_run) if is_kept else open_run()
        fitted, calibration = opened.fitted, opened.calibration
        if opened.is_refit:
            _LOG.info("This is the model that was refit on every row.")
        elif refit and RUN_FORMAT.is_at(folder / REFIT):
            _LOG.warning(
                "The run's refit is unfinished or out of date, so the model that was trained on "
                "the split answers. Train again with --refit."
            )
    else:
        reason = "it has no model.json or run.json" if folder.exists() else "it does not exist"
        raise InputError(f"{folder} is neither a saved model nor a run folder: {reason}.")
    backbones = backbones_of(fitted, str(folder), os.fspath(weights or ""))
    return Learnt(fitted, backbones, calibration)


def _open_run(folder: epath.Path, seed: int | None, refit: bool) -> Opened:
    from hidc_tce_jax.runs.trained import Trained  # It imports Orbax.

    trained = Trained.open(folder)
    index = trained.best_seed_index if seed is None else _choose_seed(folder, trained.seeds, seed)
    deployed = (trained.refit if refit else None) or trained
    calibration, is_finished = (
        trained.calibration(index, deployed),
        trained.epochs >= trained.spec.settings.train.epochs,
    )
    return Opened(deployed.seeds[index], calibration, deployed is not trained, is_finished)


def _choose_seed(folder: epath.Path, held: Sequence[Fitted], seed: int | None) -> int:
    seeds = [fitted.best.seed for fitted in held]
    if seed is not None and seed not in seeds:
        raise InputError(f"{folder} has no seed {seed}; it has {name_some(seeds, 10)}.")
    return 0 if seed is None else seeds.index(seed)
