"""A model that needs no data: the config `zero_shot`, with a vocabulary that the user gives."""

import dataclasses
import math

import jax

from feature_extraction.common.errors import InputError
from feature_extraction.recipes import make_recipe
from feature_extraction.weights import find_weights
from hidc_tce_jax.data import limits
from hidc_tce_jax.data.extraction import planned_passes
from hidc_tce_jax.data.image_features import FeatureSource
from hidc_tce_jax.data.labels import PAIR_COLUMNS, Vocabulary
from hidc_tce_jax.data.prompts import Prompter
from hidc_tce_jax.model.backbone import Backbone
from hidc_tce_jax.model.loaded_model import LoadedModel
from hidc_tce_jax.model.query import Words, read_words
from hidc_tce_jax.scoring.calibration import Calibration
from hidc_tce_jax.scoring.scorer import Scorer, Weights
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.scoring.trained_model import BestEpoch, TrainedModel
from hidc_tce_jax.settings import RunSettings


def zero_shot_backbone(settings: RunSettings) -> Backbone:
    (weights, options), *others = planned_passes(settings.data)
    if others:
        raise InputError("Without training, there is one backbone in one view. Name only one.")
    source = FeatureSource(make_recipe(find_weights(weights), options), ("features",), 0)
    return Backbone("The zero-shot model", source)


def zero_shot_model(settings: RunSettings, words: Words) -> LoadedModel:
    """Embeds the words' prompts. Two columns are asked about as pairs."""
    columns, names = read_words(words)
    vocabulary = Vocabulary(tuple(columns), is_pairs=len(columns) == 2)
    sizes = [len(column.values) for column in columns]
    if (count := math.prod(sizes) if vocabulary.is_pairs else sum(sizes)) > limits.PROMPTS:
        raise InputError(
            f"This vocabulary needs {count:,} prompts; the limit is {limits.PROMPTS:,}."
        )
    titles = "" if vocabulary.titles == PAIR_COLUMNS else ",".join(words)
    names = settings.data.names + names
    data = dataclasses.replace(settings.data, demo=False, names=names, columns=titles)
    settings, backbone = dataclasses.replace(settings, data=data), zero_shot_backbone(settings)

    prompter = Prompter(vocabulary, names, lambda: backbone.texts)
    prompts = prompter.classifier(settings.model["templates"])
    source = FeatureSource(backbone.recipe, backbone.arrays, prompts.shape[-1])
    spec = ModelSpec.without_data(settings, vocabulary, source)
    spec.check_comparable_with_texts()
    weights = jax.device_put(Weights({}, {"prompts": prompts}))
    scorer = Scorer.create(settings, spec.task)
    trained = TrainedModel(spec, scorer, weights, BestEpoch(settings.seed))
    return LoadedModel(trained, [backbone], Calibration())
