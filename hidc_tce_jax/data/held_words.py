"""Takes whole words out of the data, so that they can be tested as new ones."""

import dataclasses
from collections.abc import Sequence

from feature_extraction.common.errors import InputError, shown, suggest
from feature_extraction.common.lists import split_names
from hidc_tce_jax.data.listing import Listing, Row
from hidc_tce_jax.data.names import fold


def hold_out_words(
    listing: Listing, rows: Sequence[Row], words: str
) -> tuple[Listing, list[Row], list[Row]]:
    """The listing and the rows without these words, and the rows that have one."""
    labels = {fold(label): label for row in rows for label in row.labels}
    for word in split_names(words):
        if fold(word) not in labels:
            hint = suggest(word, labels.values())
            raise InputError(f"data.holdout_words has {shown(word)}, which is no label. {hint}")
    held = {labels[fold(word)] for word in split_names(words)}
    pairs = listing.pairs and {
        split: set(filter(held.isdisjoint, own)) for split, own in listing.pairs.items()
    }
    kept = [row for row in rows if held.isdisjoint(row.labels)]
    if not kept:
        raise InputError("Every row has one of data.holdout_words. Name fewer.")
    taken = sorted(row for row in rows if not held.isdisjoint(row.labels))
    return dataclasses.replace(listing, pairs=pairs), kept, taken
