"""Reads Hugging Face's imagefolder layout: `train/metadata.csv`, beside that split's images."""

import dataclasses
import posixpath

from etils import epath

from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import is_remote
from hidc_tce_jax.data.listing import Listing, Row, split_named
from hidc_tce_jax.data.readers.parquet import is_parquet, read_parquet
from hidc_tce_jax.data.readers.table import read_table
from hidc_tce_jax.settings import DataSettings

_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def find_metadata(root: epath.Path) -> list[epath.Path]:
    """The folder's own table; or else those of the splits' folders, which may be under `data`."""
    if is_remote(root):
        return []
    splits = [
        child for child in _folders(root) + _folders(root / "data") if split_named(child.name)
    ]
    for folders in ([root], splits):
        if tables := [
            folder / name for folder in folders for name in _NAMES if (folder / name).exists()
        ]:
            return tables
    return []


def read_metadata(root: epath.Path, tables: list[epath.Path], settings: DataSettings) -> Listing:
    folders = [table.parent for table in tables]
    if twice := [folder for folder in folders if folders.count(folder) > 1]:
        both = " and ".join(table.name for table in tables if table.parent == twice[0])
        raise InputError(f"{twice[0]} has both {both}. Remove one.")
    rows: list[Row] = []
    others = [] if folders == [root] else _folders(folders[0].parent)
    unread = (child for child in others if child not in folders and not child.name.startswith("."))
    notices = {
        "passed_over": [f"{child.name}/, which is no split with metadata" for child in unread]
    }
    for table in tables:
        read = read_parquet if is_parquet(table) else read_table
        listing = read(table, dataclasses.replace(settings, images=""))
        start = "" if table.parent == root else table.parent.relative_to(root).as_posix()
        # A data set that was never split is all in train.
        split = table.parent.name if len(tables) > 1 else ""
        for row in listing.rows:
            is_link = is_remote(row.image) or not row.image
            image = row.image if is_link else posixpath.join(start, row.image)
            rows.append(row._replace(image=image, split=row.split or split))
        for kind, items in listing.notices.items():
            notices.setdefault(kind, []).extend(
                f"{start}: {item}" if start else item for item in items
            )
    return Listing(root, root, rows, notices=notices, columns=listing.columns)


def _folders(parent: epath.Path) -> list[epath.Path]:
    return sorted(child for child in parent.iterdir() if child.is_dir()) if parent.is_dir() else []
