"""Reads a label column from each level of folders: `sketch/dog/1.jpg`."""

import collections
import posixpath
from collections.abc import Sequence

from etils import epath

from feature_extraction.common.errors import InputError, name_some, shown
from feature_extraction.common.lists import split_names
from hidc_tce_jax.data.labels import PAIR_COLUMNS
from hidc_tce_jax.data.listing import Listing, Row, split_named
from hidc_tce_jax.data.names import fold
from hidc_tce_jax.settings import DataSettings

WRAPPERS = ("images", "release_dataset", "ut-zap50k-images")


class Levels:
    """The levels of folders above most of the images. Each holds labels, splits or a wrapper."""

    def __init__(self, images: Sequence[str]) -> None:
        self.paths = {image: image.split("/")[:-1] for image in images}
        ((self.depth, _),) = collections.Counter(map(len, self.paths.values())).most_common(1)
        usual = {tuple(path) for path in self.paths.values() if len(path) == self.depth}
        names = [set(level) for level in zip(*usual, strict=True)]
        # A whole level must agree, since `train` is also a vehicle.
        self.of_splits = [n for n, level in enumerate(names) if all(map(split_named, level))]
        self.of_labels = [
            n
            for n, level in enumerate(names)
            if n not in self.of_splits and not set(map(fold, level)) <= set(WRAPPERS)
        ]
        self.combinations = {tuple(fold(path[n]) for n in self.of_labels) for path in usual}

    @property
    def are_crossed(self) -> bool:
        """Says whether the second level's names recur below several of the first, as labels do."""
        pairs = {labels[:2] for labels in self.combinations if labels[1:]}
        return len({second for _, second in pairs}) < len(pairs)


def read_nested_folders(root: epath.Path, levels: Levels, settings: DataSettings) -> Listing:
    """Lists the images. If `data.columns` names the levels, any folders below those are free."""
    named, count = split_names(settings.columns), len(levels.of_labels)
    if count < max(len(named), 1):
        wanted = f", and data.columns names {len(named)}" if named else ""
        raise InputError(f"{root} has {count} levels of folders that could be labels{wanted}.")
    titles = named or (PAIR_COLUMNS if count == 2 else [f"level_{n + 1}" for n in range(count)])
    of_labels, rows = levels.of_labels[: len(titles)], []
    needed = max(of_labels + levels.of_splits) + 1
    for image, path in levels.paths.items():
        if len(path) == levels.depth or (named and len(path) >= needed):
            split = path[levels.of_splits[0]] if levels.of_splits else ""
            rows.append(Row(image, tuple(path[n] for n in of_labels), split))
        else:
            fault = f"is at depth {len(path)}, and most images are at depth {levels.depth}"
            rows.append(Row(image, ("",) * len(titles), fault=fault))
    odd = collections.Counter(posixpath.dirname(row.image) or "." for row in rows if row.fault)
    if odd and not (named or settings.skip_bad_rows):
        folders = name_some(f"{shown(folder)}/ has {images}" for folder, images in odd.items())
        raise InputError(
            f"{root} has folders of uneven depth. Most images lie {levels.depth} deep, and "
            f"{odd.total()} do not: {folders}. Move them, or leave them out with "
            "data.skip_bad_rows=True. If only the first levels are labels, name those with "
            "data.columns."
        )
    return Listing(root, root, rows, columns=tuple(titles))
