"""Makes a validation set from the training images alone."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool

from feature_extraction.common.errors import InputError
from hidc_tce_jax.data.growing_split import grow_split
from hidc_tce_jax.data.labels import SEVERAL, Column, LabelIds, Labels, Split, distinct, rows_of
from hidc_tce_jax.data.listing import Row

_SEEN_SHARE = 0.05


def hold_out(
    labels: Labels, share: float, seed: int, groups: Mapping[str, str] | None = None
) -> Labels:
    """Turns up to `share` of the training pairs, and of the images, into unseen validation data.

    Every attribute and object stays in training. A twentieth of each remaining pair's images is
    held out too, so that the validation set has a seen-unseen curve.
    It takes the place of any validation set that the data has. Groups stay whole.
    """
    train, vocabulary = labels.splits["train"], labels.vocabulary
    if groups or not vocabulary.is_pairs:
        in_val = _whole_groups(labels, share, seed, groups or {})
        trained = distinct(train.labels[~in_val])
    else:
        in_val, trained = _pairs_and_images(train, share, seed)
    if not (in_val.any() if not vocabulary.is_pairs else len(trained) < len(train.pairs)):
        raise InputError(
            f"No training pair can be held out with data.holdout={share}: each is too large, or "
            "is the only one of its attribute or object. Raise data.holdout."
        )

    def part(chosen: Bool[np.ndarray, " images"], pairs: LabelIds) -> Split:
        files = [train.files[index] for index in np.flatnonzero(chosen)]
        return Split(files, train.labels[chosen], pairs)

    val = part(in_val, distinct(train.labels[in_val]))
    return Labels(vocabulary, {**labels.splits, "train": part(~in_val, trained), "val": val})


def _whole_groups(
    labels: Labels, share: float, seed: int, groups: Mapping[str, str]
) -> Bool[np.ndarray, " images"]:
    train, columns = labels.splits["train"], labels.vocabulary.columns
    rows = [
        Row(
            file,
            tuple(map(SEVERAL.join, map(Column.words, columns, ids))),
            "",
            groups.get(file, ""),
        )
        for file, ids in zip(train.files, train.labels.tolist(), strict=True)
    ]
    return np.equal(grow_split(rows, seed, share, _SEEN_SHARE, ["val"]), "val")


def _pairs_and_images(
    train: Split, share: float, seed: int
) -> tuple[Bool[np.ndarray, " images"], LabelIds]:
    """The images for validation, and the pairs that stay."""
    rows = rows_of(train.labels, train.pairs)
    sizes = np.bincount(rows, minlength=len(train.pairs))
    # RandomState's stream is frozen, so a seed means the same split under every NumPy version.
    random = np.random.RandomState(seed)
    held = np.zeros(len(train.pairs), bool)
    for row in random.permutation(np.flatnonzero(sizes)):
        others = train.pairs[~held & (sizes > 0)]
        keeps_both = ((others == train.pairs[row]).sum(axis=0) > 1).all()
        has_room = sizes[held].sum() + sizes[row] <= share * len(rows)
        held[row] = keeps_both and has_room and held.sum() + 1 <= share * len(held)
    in_val = held[rows]
    for row in np.flatnonzero(~held):
        images = random.permutation(np.flatnonzero(rows == row))
        in_val[images[: int(_SEEN_SHARE * len(images))]] = True
    return in_val, train.pairs[~held]
