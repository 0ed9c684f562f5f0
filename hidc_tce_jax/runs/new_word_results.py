"""Scores the photos of the words that `data.holdout_words` kept out of a run."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from hidc_tce_jax.data.dataset import NewWordImages
from hidc_tce_jax.evaluation.protocols import Metric, Protocol, share_of
from hidc_tce_jax.runs.folder import HeldOut
from hidc_tce_jax.runs.saved_model import SavedModel
from hidc_tce_jax.scoring.new_words import extend, with_words
from hidc_tce_jax.scoring.text_mix import PairTexts

_CANDIDATES = "with_new_words"


def new_word_protocols(
    models: Sequence[SavedModel], new: NewWordImages, others: Sequence[HeldOut]
) -> tuple[list[Protocol], dict[str, int]]:
    """For each seed, with its test set: the pairs' accuracy once the words are added. Then the
    number of candidates."""
    trained = models[0].fitted.spec
    columns = trained.vocabulary.columns
    words = [
        sorted(set(own) - set(one.values))
        for one, own in zip(columns, new.names.T.tolist(), strict=True)
    ]
    spec = with_words(trained, words)
    texts, labels = (
        PairTexts(spec, spec.text_encoder),
        spec.vocabulary.encode(map(tuple, new.names.tolist())),
    )

    def accuracy(scores: Float[np.ndarray, "n pairs"], truth: Int[np.ndarray, "n 2"]) -> Metric:
        right = (texts.pairs[scores.argmax(axis=1)] == truth).all(axis=1)
        return Metric(share_of(right), _CANDIDATES, 1 / len(texts.pairs))

    protocols = []
    for model, held in zip(models, others, strict=True):
        fitted, figures = extend(model.fitted, model.calibration, spec, texts), {}
        for name, features, truth in ("new", new.features, labels), ("known", *held[:2]):
            scores = np.concatenate(list(fitted.score_chunks(features, texts.pairs)))
            figures[name] = accuracy(scores, truth)
            figures[f"{name}_zero_shot"] = accuracy(texts.logits(features), truth)
        protocols.append(figures)
    return protocols, {_CANDIDATES: len(texts.pairs)}
