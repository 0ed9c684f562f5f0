"""Gives a trained model attributes or objects that had no training photo."""

import dataclasses
import logging
from collections.abc import Sequence

import jax
import numpy as np

from feature_extraction.common.errors import InputError, name_some, shown
from hidc_tce_jax.data import limits
from hidc_tce_jax.data.labels import Vocabulary
from hidc_tce_jax.data.names import fold
from hidc_tce_jax.methods._new_words import have_photos
from hidc_tce_jax.methods.contract import NewWords
from hidc_tce_jax.scoring.calibration import Calibration
from hidc_tce_jax.scoring.predictor import Predictor
from hidc_tce_jax.scoring.scorer import Scorer, Weights
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.scoring.text_mix import PairTexts, TextMix
from hidc_tce_jax.scoring.trained_model import TrainedModel

_LOG = logging.getLogger(__name__)


def with_words(
    spec: ModelSpec, words: Sequence[Sequence[str]], names: Sequence[tuple[str, str]] = ()
) -> ModelSpec:
    """Adds the new attributes and the new objects in `words`, each listed with every partner."""
    if not spec.vocabulary.is_pairs:
        raise InputError("New words are for models of pairs, and this one has other columns.")
    if spec.new_words or not len(spec.pairs["train"]):
        raise InputError(
            "Words can be added only once, and only to a trained model. Name them all together."
        )
    values, vectors = [], []
    for column, given, has_photos, old_vectors in zip(
        spec.vocabulary.columns,
        words,
        have_photos(spec.task),
        (spec.task.attribute_vectors, spec.task.object_vectors),
        strict=True,
    ):
        known = dict(zip(map(fold, column.values), has_photos, strict=True))
        if repeated := [shown(word) for word in given if known.get(fold(word))]:
            raise InputError(
                f"The model was trained on {name_some(repeated)}. Name new words only."
            )
        added = tuple(word for word in given if fold(word) not in known)
        values.append(column.values + added)
        vectors.append(np.pad(old_vectors, ((0, len(added)), (0, 0))))
    vocabulary = Vocabulary.of_pairs(values[0], values[1], spec.vocabulary.titles)
    data = dataclasses.replace(spec.settings.data, names=(*spec.settings.data.names, *names))
    spec = dataclasses.replace(
        spec,
        settings=dataclasses.replace(spec.settings, data=data),
        vocabulary=vocabulary,
        word_vectors=np.concatenate(vectors),
    )
    is_new = ~np.outer(*have_photos(spec.task))
    # A user's model answers among all pairs, so the text tower reads them all.
    is_new |= not spec.is_benchmark
    if (prompts := min(is_new.sum() + len(spec.task.listed_pairs), is_new.size)) > limits.PROMPTS:
        raise InputError(f"These words need {prompts:,} prompts; the limit is {limits.PROMPTS:,}.")
    return dataclasses.replace(
        spec, pairs=spec.pairs | {"new": np.argwhere(is_new).astype(np.int32)}
    )


def extend(
    trained: TrainedModel, calibration: Calibration, spec: ModelSpec, texts: PairTexts
) -> TrainedModel:
    """Returns the model for a `spec` from `with_words`. Its scores need no further calibration."""
    if not (mix := calibration.text_mix):
        _LOG.warning(
            "This model has no held-out images to weigh its head against the text tower with, so "
            "the head alone decides among the known words."
        )
        mix = TextMix()
    old, columns = trained.spec.task, texts.columns
    about = NewWords((old.num_attributes, old.num_objects), columns.start, texts.prompts.shape[1])
    spec = dataclasses.replace(spec, new_words=about)
    bias = Predictor(trained, calibration).bias
    mix_weights = (1 - mix.text_share) / calibration.temperature, mix.text_share
    known = have_photos(spec.task)
    buffers = {
        "listed": spec.task.listed_pairs,
        "seen": spec.task.seen_pairs,
        "known_attributes": known[0],
        "known_objects": known[1],
        "prompts": texts.prompts / np.float32(mix.text_temperature),
        "standardization": np.stack([spec.feature_mean[columns], spec.feature_scale[columns]]),
        "mix": np.array([*np.divide(mix_weights, mix.temperature), bias], np.float32),
    }
    params, head_buffers = ({"head": arrays} if arrays else {} for arrays in trained.weights)
    weights = jax.device_put(Weights(params, head_buffers | buffers))
    return dataclasses.replace(
        trained, spec=spec, scorer=Scorer.create(spec.settings, spec.task), weights=weights
    )
