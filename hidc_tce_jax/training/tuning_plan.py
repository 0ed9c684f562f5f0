"""Checks the `finetune` settings against the backbone."""

import logging

from feature_extraction.backbones.tower import ImageTower
from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import as_path
from feature_extraction.common.lists import split_paths
from feature_extraction.recipes import load_tower, make_recipe, recorded_weights
from feature_extraction.store import STORE_FORMAT
from feature_extraction.tuning import TrainablePaths, plan_tuning
from feature_extraction.weights import find_weights
from hidc_tce_jax.data.extraction import planned_passes
from hidc_tce_jax.settings import FinetuneSettings, RunSettings

_LOG = logging.getLogger(__name__)


def plan_for(tower: ImageTower, settings: FinetuneSettings) -> TrainablePaths:
    sizes = {"adapters": settings.adapter_size, "lora": settings.lora_rank}
    return plan_tuning(tower, settings.patterns, sizes)


def check_finetune(settings: RunSettings) -> None:
    """Refuses what cannot be tuned, before any features are extracted."""
    own, data = settings.finetune, settings.data
    if not own.rates:
        if changed := [k for k, v in vars(own).items() if v != getattr(FinetuneSettings, k)]:
            _LOG.warning("Without config.finetune.rates, finetune.%s has no effect.", changed[0])
        return
    if own.frozen_epochs >= settings.train.epochs:
        raise InputError(
            f"config.train.epochs counts the {own.frozen_epochs} of finetune.frozen_epochs too, so "
            f"{settings.train.epochs} leaves none for fine-tuning."
        )
    if data.holdout_words:
        raise InputError("New words need a frozen backbone. Leave out data.holdout_words.")
    if data.features:
        store = as_path(split_paths(data.features)[0])
        if not STORE_FORMAT.is_at(store):
            raise InputError(
                f"Fine-tuning must know the backbone, and {store} is no feature store."
            )
        recipe = STORE_FORMAT.read(store)["recipe"]
    else:
        weights, options = planned_passes(data)[0]
        recipe = make_recipe(find_weights(weights), options)
    if "tuned" in recipe or recipe["preprocessing"].get("flip"):
        raise InputError(
            "Fine-tuning needs a frozen backbone's features without data.flip. "
            "finetune.augment mirrors the training images."
        )
    plan_for(load_tower(recipe, recorded_weights(recipe))[0], own)
