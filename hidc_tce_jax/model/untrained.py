"""A model that needs no data: the config `zero_shot`, with a vocabulary that the user gives."""

import dataclasses

import jax
import numpy as np

from feature_extraction.common.errors import InputError
from feature_extraction.recipes import make_recipe
from feature_extraction.weights import find_weights
from hidc_tce_jax.data import limits
from hidc_tce_jax.data.extraction import planned_passes
from hidc_tce_jax.data.image_features import FeatureSource
from hidc_tce_jax.data.labels import PAIR_COLUMNS, Column, Vocabulary
from hidc_tce_jax.methods import method_of
from hidc_tce_jax.methods.contract import Examples
from hidc_tce_jax.model.backbone import Backbone, backbones_of
from hidc_tce_jax.model.opening import Learnt
from hidc_tce_jax.model.words import Words, read_words
from hidc_tce_jax.scoring.calibration import Calibration
from hidc_tce_jax.scoring.scorer import Scorer, Weights
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.scoring.trained_model import BestEpoch, TrainedModel
from hidc_tce_jax.settings import RunSettings

_NAME = "The zero-shot model"


def bare_backbone(settings: RunSettings) -> Backbone:
    return Backbone(_NAME, _source(settings), "", "")


def untrained(settings: RunSettings, words: Words) -> Learnt:
    given, names = read_words(words)
    vocabulary = _vocabulary(given)
    titles = () if vocabulary.titles == PAIR_COLUMNS and vocabulary.is_pairs else words
    data = dataclasses.replace(
        settings.data, demo=False, names=settings.data.names + names, columns=",".join(titles)
    )
    settings, none = dataclasses.replace(settings, data=data), np.zeros((0, len(words)), np.int32)
    pairs = {"train": none} | ({} if not vocabulary.is_pairs else {"test": vocabulary.all_pairs()})
    empty = np.zeros(0, np.float32)
    words_count = len(vocabulary.attributes + vocabulary.objects)
    no_vectors = np.zeros((words_count, 0), np.float32)
    spec = ModelSpec(
        settings, vocabulary, pairs, (_source(settings),), {}, no_vectors, empty, empty
    )
    kind, own = method_of(settings, spec.task)
    no_rows = none[:, 0]
    examples = Examples(no_vectors[:0], no_rows, no_rows, no_rows, spec.prompter())
    buffers = kind.fit(own, spec.task, examples)
    size = buffers["prompts"].shape[-1]
    spec = dataclasses.replace(
        spec,
        parts=(spec.parts[0]._replace(size=size),),
        feature_mean=np.zeros(size, np.float32),
        feature_scale=np.ones(size, np.float32),
    )
    weights = jax.device_put(Weights({}, buffers))
    fitted = TrainedModel(
        spec, Scorer.create(settings, spec.task), weights, BestEpoch(settings.seed)
    )
    return Learnt(fitted, backbones_of(fitted, _NAME, ""), Calibration())


def _source(settings: RunSettings) -> FeatureSource:
    (weights, options), *others = planned_passes(settings.data)
    if others:
        raise InputError("Without training, there is one backbone in one view. Name only one.")
    return FeatureSource(make_recipe(find_weights(weights), options), ("features",), 0)


def _vocabulary(columns: list[Column]) -> Vocabulary:
    """Two columns are pairs."""
    sizes = [len(column.values) for column in columns]
    if (prompts := np.prod(sizes) if len(sizes) == 2 else sum(sizes)) > limits.PROMPTS:
        raise InputError(
            f"This vocabulary needs {prompts:,} prompts; the limit is {limits.PROMPTS:,}."
        )
    if len(columns) != 2:
        return Vocabulary(tuple(columns))
    return Vocabulary(tuple(columns), is_pairs=True)
