"""Gives a split to the audited rows that lack one, with identical files kept together."""

import collections
import logging
from collections.abc import Sequence

from feature_extraction.common.errors import InputError
from hidc_tce_jax.data.copies import join_copies
from hidc_tce_jax.data.listing import Row
from hidc_tce_jax.data.splits.algorithm import make_split
from hidc_tce_jax.data.splits.named_pairs import find_named_pairs
from hidc_tce_jax.settings import DataSettings

_LOG = logging.getLogger(__name__)


class NoSplitError(InputError):
    """No pair can be left out of training."""


def assign_splits(
    rows: list[Row], copies: Sequence[Sequence[str]], settings: DataSettings, are_pairs: bool
) -> list[Row]:
    """Returns the rows with their split, and with the groups that hold their copies together.

    A placeholder photo under every label would tie all combinations together. Where that leaves
    validation or test without an unseen one, only the copies with equal labels are joined.
    """
    copies = copies if settings.group_copies else []
    joined = join_copies(rows, copies)
    named, new = find_named_pairs(settings.holdout_pairs, rows), sum(not row.split for row in rows)
    if not (new or named):
        return joined

    def with_splits(grouped: list[Row]) -> list[Row]:
        seed, share = settings.split_seed, settings.unseen_share
        names = make_split(grouped, seed, share, are_pairs=are_pairs, for_test=named)
        return [row._replace(split=name) for row, name in zip(grouped, names, strict=True)]

    best = with_splits(joined)
    if (by_label := join_copies(rows, copies, same_labels_only=True)) != joined:
        best = max(best, with_splits(by_label), key=_count_splits_with_unseen)
    if new < len(rows):
        _LOG.warning("%d rows keep their split, and %d are given one.", len(rows) - new, new)
    elif are_pairs and not _count_splits_with_unseen(best):
        raise NoSplitError(_why_no_split(rows))
    else:
        _LOG.info("Made a split with seed %d.", settings.split_seed)
    return best


def _count_splits_with_unseen(rows: Sequence[Row]) -> int:
    seen = {row.labels for row in rows if row.split == "train"}
    return len({row.split for row in rows if row.labels not in seen})


def _why_no_split(rows: Sequence[Row]) -> str:
    pairs = {row.labels for row in rows}
    partners = collections.Counter(value for pair in pairs for value in enumerate(pair))
    if any(all(partners[value] > 1 for value in enumerate(pair)) for pair in pairs):
        return (
            "No compositional split keeps the groups together: the groups that show any one pair "
            "hold all the images of some attribute or object. Use smaller groups, or "
            "data.group_column=none."
        )
    return (
        f"No compositional split exists: each of the {len(pairs)} pairs is the only one of its "
        "attribute or of its object, so none can be left out of training. Add images, so that some "
        "attribute and some object each occur in a second pair."
    )
