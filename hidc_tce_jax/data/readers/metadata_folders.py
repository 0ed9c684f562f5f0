"""Reads Hugging Face's imagefolder layout: `train/metadata.csv`, beside that split's images."""

import collections
import posixpath

from etils import epath

from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import is_remote
from hidc_tce_jax.data.listing import Listing, split_named
from hidc_tce_jax.data.readers.table import read_table
from hidc_tce_jax.settings import DataSettings

_TABLE_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def find_metadata(root: epath.Path) -> list[epath.Path]:
    """Returns the folder's own table, or else those of its splits, which may be under `data`."""
    if is_remote(root):
        return []
    subfolders = _subfolders(root) + _subfolders(root / "data")
    for folders in ([root], [folder for folder in subfolders if split_named(folder.name)]):
        paths = (folder / name for folder in folders for name in _TABLE_NAMES)
        if tables := [path for path in paths if path.exists()]:
            return tables
    return []


def read_metadata(root: epath.Path, tables: list[epath.Path], settings: DataSettings) -> Listing:
    folders = [table.parent for table in tables]
    if twice := [folder for folder in folders if folders.count(folder) > 1]:
        both = " and ".join(table.name for table in tables if table.parent == twice[0])
        raise InputError(f"{twice[0]} has both {both}. Remove one.")
    rows, notices = [], collections.defaultdict(list)
    if folders != [root]:
        notices["passed_over"] = [
            f"{folder.name}/, which is no split with metadata"
            for folder in _subfolders(folders[0].parent)
            if folder not in folders and not folder.name.startswith(".")
        ]
    for table in tables:
        listing = read_table(table, settings)
        prefix = "" if table.parent == root else table.parent.relative_to(root).as_posix()
        # A data set that was never split has all its images in train/.
        split = table.parent.name if len(tables) > 1 else ""
        for row in listing.rows:
            is_path = row.image and not is_remote(row.image)
            image = posixpath.join(prefix, row.image) if is_path else row.image
            rows.append(row._replace(image=image, split=row.split or split))
        for kind, items in listing.notices.items():
            notices[kind] += (f"{prefix}: {item}" if prefix else item for item in items)
    return Listing(root, root, rows, notices=dict(notices), columns=listing.columns)


def _subfolders(parent: epath.Path) -> list[epath.Path]:
    return sorted(child for child in parent.iterdir() if child.is_dir()) if parent.is_dir() else []
