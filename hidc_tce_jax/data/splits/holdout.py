"""Makes a validation set from the training images alone."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool

from feature_extraction.common.errors import InputError
from hidc_tce_jax.data.labels import SEVERAL, Column, Labels, Split, rows_of
from hidc_tce_jax.data.listing import Row
from hidc_tce_jax.data.splits.algorithm import make_split
from hidc_tce_jax.data.splits.stored import StoredSplit

_SEEN_FRACTION = 0.05


def hold_out(
    labels: Labels,
    fraction: float,
    seed: int,
    groups: Mapping[str, str] | None = None,
    stored: StoredSplit | None = None,
) -> Labels:
    """Turns up to `fraction` of the training pairs and images into unseen validation data.

    Every attribute and object stays in training, and groups stay whole. A twentieth of the other
    images is held out too, so that the validation set has a seen-unseen curve. It replaces any
    validation set that the data has. A run that resumes gets its `stored` one.
    """
    train, is_pairs = labels.splits["train"], labels.vocabulary.is_pairs
    if stored:
        in_val = np.array([stored.splits.get(file) == "val" for file in train.files])
    elif is_pairs and not groups:
        in_val = _as_in_the_recorded_results(train, fraction, seed)
    else:
        in_val = _whole_groups(labels, fraction, seed, groups or {})
    kept, val = train.take(np.flatnonzero(~in_val)), train.take(np.flatnonzero(in_val))
    is_unseen = (rows_of(train.pairs, val.pairs) >= 0) & (rows_of(train.pairs, kept.pairs) < 0)
    if not (stored or (is_unseen if is_pairs else in_val).any()):
        raise InputError(
            f"No training pair can be held out with data.holdout={fraction}: each is too large, or "
            "is the only one of its attribute or object. Raise data.holdout."
        )
    # A benchmark may list a training pair that has no image.
    kept = Split(kept.files, kept.labels, train.pairs[~is_unseen])
    return Labels(labels.vocabulary, labels.splits | {"train": kept, "val": val})


def _whole_groups(
    labels: Labels, fraction: float, seed: int, groups: Mapping[str, str]
) -> Bool[np.ndarray, " images"]:
    train, vocabulary = labels.splits["train"], labels.vocabulary
    rows = []
    for file, ids in zip(train.files, train.labels.tolist(), strict=True):
        cells = tuple(map(SEVERAL.join, map(Column.words, vocabulary.columns, ids)))
        rows.append(Row(file, cells, group=groups.get(file, "")))
    names = make_split(
        rows,
        seed,
        fraction,
        are_pairs=vocabulary.is_pairs,
        seen_fraction=_SEEN_FRACTION,
        held_out=["val"],
    )
    return np.equal(names, "val")


def _as_in_the_recorded_results(
    train: Split, fraction: float, seed: int
) -> Bool[np.ndarray, " images"]:
    """Marks the validation images. The benchmarks' results depend on exactly these draws."""
    pair_rows = rows_of(train.labels, train.pairs)
    sizes = np.bincount(pair_rows, minlength=len(train.pairs))
    # RandomState's stream is frozen, so a seed means the same split under every NumPy version.
    random = np.random.RandomState(seed)
    is_unseen = np.zeros(len(train.pairs), bool)
    for row in random.permutation(np.flatnonzero(sizes)):
        trained = train.pairs[~is_unseen & (sizes > 0)]
        is_unseen[row] = (
            ((trained == train.pairs[row]).sum(axis=0) > 1).all()  # Both its words stay.
            and sizes[is_unseen].sum() + sizes[row] <= fraction * len(pair_rows)
            and is_unseen.sum() + 1 <= fraction * len(is_unseen)
        )
    in_val = is_unseen[pair_rows]
    for row in np.flatnonzero(~is_unseen):
        images = random.permutation(np.flatnonzero(pair_rows == row))
        in_val[images[: int(_SEEN_FRACTION * len(images))]] = True
    return in_val
