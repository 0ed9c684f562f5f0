"""The split that a run folder holds, for resuming that run and for `data.keep_split`."""

import os
from typing import NamedTuple

from etils import epath

from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import read_arrays
from hidc_tce_jax.data.listing import Row
from hidc_tce_jax.migrations import read_run_manifest


class StoredSplit(NamedTuple):
    splits: dict[str, str]  # By image. The earliest runs do not list their training images.
    groups: dict[str, str]  # Of the images that have one, if the run kept them.
    images: str  # The folder that the paths started from, if the run recorded it.
    is_pairs: bool

    @property
    def lists_training(self) -> bool:
        return "train" in self.splits.values()


def read_stored_split(run: epath.Path) -> StoredSplit | None:
    """Returns None if the run was stopped before it had written its held-out images."""
    manifest, groups_path = read_run_manifest(run), run / "data/groups.npz"
    splits: dict[str, str] = {}
    groups: dict[str, str] = {}
    for name in manifest["pairs"]:
        if (path := run / f"data/{name}.npz").exists():
            files = read_arrays(path, ["files"])["files"].tolist()
            splits |= dict.fromkeys(files, name)
            if groups_path.exists():
                named = zip(files, read_arrays(groups_path, [name])[name].tolist(), strict=True)
                groups |= {file: group for file, group in named if group != file}
        elif name != "train":
            return None
    is_pairs = not manifest["vocabulary"]["columns"]
    return StoredSplit(splits, groups, manifest["images"] or "", is_pairs)


def resumed_rows(rows: list[Row], stored: StoredSplit, has_holdout: bool) -> list[Row]:
    """Returns the rows with the splits and groups that the run gave them, before `data.holdout`.

    The user's own splits stay and new rows train, so a table that has changed gets another
    fingerprint than the run's.
    """
    splits, unlisted = stored.splits, "train"
    if has_holdout:
        # The run's validation set came from training, and replaced one that it does not list.
        splits = {file: "train" if name == "val" else name for file, name in splits.items()}
        unlisted = "val" if stored.lists_training else "train"
    return [
        row._replace(
            split=row.split or splits.get(row.image, unlisted),
            group=stored.groups.get(row.image, row.group),
        )
        for row in rows
    ]


def kept_rows(rows: list[Row], images: epath.Path, run: epath.Path) -> list[Row]:
    """Returns the rows, with their split in another run for those that it had.

    Images are known by their whole path, or else by the path that the table gives.
    """
    stored = read_stored_split(run) or StoredSplit({}, {}, "", False)

    def whole(folder: epath.Path | str, file: str) -> str:
        return os.path.normpath(os.path.join(folder, file))

    by_path = {whole(stored.images, file): name for file, name in stored.splits.items()}
    names = [by_path.get(whole(images, row.image)) or stored.splits.get(row.image) for row in rows]
    if not any(names):
        raise InputError(f"data.keep_split is {run}, which has none of these images.")
    # If the run does not list its training images, any other may be one, and must not be held out.
    rest = "" if stored.lists_training else "train"
    return [
        row._replace(split=row.split or name or rest) for row, name in zip(rows, names, strict=True)
    ]
