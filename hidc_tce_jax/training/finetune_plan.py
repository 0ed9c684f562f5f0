"""What a run's `finetune` settings ask of its backbone, worked out before any training."""

import dataclasses
import logging

import jax
import numpy as np

from feature_extraction.backbones.resnet import ResNet
from feature_extraction.backbones.tower import ImageTower
from feature_extraction.cache import FeatureCache, Images
from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import as_path
from feature_extraction.common.lists import split_paths
from feature_extraction.frozen_blocks import cached_blocks
from feature_extraction.recipes import make_recipe, read_preprocessing
from feature_extraction.store import STORE_FORMAT
from feature_extraction.tuning import TrainablePaths, plan_tuning
from feature_extraction.weights import find_weights
from hidc_tce_jax.data.extraction import planned_passes
from hidc_tce_jax.methods import find_method
from hidc_tce_jax.scoring.spec import QUADRANTS, ModelSpec
from hidc_tce_jax.settings import FinetuneSettings, RunSettings
from hidc_tce_jax.training.input_cache import InputCache

_LOG = logging.getLogger(__name__)


def check_finetune(settings: RunSettings, inputs: InputCache) -> None:
    """Refuses what cannot be tuned, before any features are extracted."""
    finetune, data = settings.finetune, settings.data
    if _needs_tokens(settings) and (not finetune.rates or finetune.frozen_epochs):
        raise InputError(
            f"{settings.method} reads patch tokens, which are never stored, so the backbone must "
            "train in every epoch. To read four quadrants' means in their place, set "
            f"data.poolings=grid and data.arrays=features,{QUADRANTS}."
        )
    if not finetune.rates:
        if changed := [k for k, v in vars(finetune).items() if v != getattr(FinetuneSettings, k)]:
            _LOG.warning("Without config.finetune.rates, finetune.%s has no effect.", changed[0])
        return
    if finetune.frozen_epochs >= settings.train.epochs:
        raise InputError(
            f"config.train.epochs counts the {finetune.frozen_epochs} of finetune.frozen_epochs "
            f"too, so {settings.train.epochs} leaves none for fine-tuning."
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
    tower = inputs.image_tower(recipe)
    if finetune.batch_norm and not isinstance(tower, ResNet):
        raise InputError(f"finetune.batch_norm needs a ResNet, and {recipe['weights']} is none.")
    if finetune.patch_dropout and isinstance(tower, ResNet):
        raise InputError("finetune.patch_dropout needs a transformer. A ResNet has no patches.")
    if finetune.patch_dropout and "grid" in recipe.get("poolings", ()):
        raise InputError("The grid pooling needs every patch. Set finetune.patch_dropout=0.")
    paths = trainable_paths(tower, finetune)
    if _needs_tokens(settings) and paths.start == len(tower.layers):
        raise InputError(f"{settings.method} reads patch tokens, so a block must train too.")


def _needs_tokens(settings: RunSettings) -> bool:
    return find_method(settings.method).reads_tokens and QUADRANTS not in settings.data.arrays


def with_tokens(spec: ModelSpec, inputs: InputCache) -> ModelSpec:
    """Returns the spec with columns for the patch tokens, if its method needs them."""
    if not _needs_tokens(spec.settings):
        return spec
    (recipe, _, size), *others = spec.sources
    if not recipe or others or spec.settings.data.standardize:
        raise InputError("Patch tokens need one backbone, and data.standardize=False.")
    tower, side = inputs.image_tower(recipe), read_preprocessing(recipe).crop
    image = jax.ShapeDtypeStruct((1, side, side, 3), np.float32)
    maps = jax.eval_shape(lambda x: tower(x).stages[-1], image)
    mean, scale = np.zeros(size + maps.size, np.float32), np.ones(size + maps.size, np.float32)
    return dataclasses.replace(
        spec, feature_mean=mean, feature_scale=scale, token_size=maps.shape[-1]
    )


def extract_with_blocks(
    settings: RunSettings, inputs: InputCache, features: FeatureCache, images: Images
) -> None:
    """Has the pass that extracts the features keep the frozen blocks' output too, if it is used."""
    if not (finetune := settings.finetune).rates:
        return
    tower, batch_size = inputs.image_tower(features.recipe), settings.data.extraction_batch_size
    if (stop := block_to_cache(trainable_paths(tower, finetune), finetune)) is not None:
        cached_blocks(features.recipe, tower, stop, images, batch_size or None, features)


def trainable_paths(tower: ImageTower, settings: FinetuneSettings) -> TrainablePaths:
    sizes = {"adapters": settings.adapter_size, "lora": settings.lora_rank}
    return plan_tuning(tower, settings.patterns, sizes, settings.depth_decay, settings.batch_norm)


def block_to_cache(paths: TrainablePaths, finetune: FinetuneSettings) -> int | None:
    """Returns the block whose input is cached, or None if each step starts from pixels."""
    return paths.start if finetune.cache and not finetune.augment else None
