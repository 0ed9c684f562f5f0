"""Labelled images as their source lists them: not yet audited, and perhaps not yet split."""

import dataclasses
from typing import NamedTuple

from etils import epath

from hidc_tce_jax.data.labels import NamedPair

SPLITS = ("train", "val", "test")


class Row(NamedTuple):
    """Text as it was found. The audit tidies it, and names what is empty or unknown."""

    image: str  # A path from `Listing.images`.
    attribute: str
    object: str
    split: str = ""
    group: str = ""
    number: int = 0  # Its row or record in the source, for messages. 0 if it has none.


@dataclasses.dataclass(frozen=True)
class Listing:
    source: epath.Path
    images: epath.Path
    rows: list[Row]
    # A published split's pair lists. Such a split is taken as it is, and its faults only named.
    pairs: dict[str, set[NamedPair]] | None = None
