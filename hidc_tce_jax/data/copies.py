"""Files with the same bytes. Parted by a split, they would be tested on after being trained on."""

import collections
import contextlib
import logging
import os
from collections.abc import Iterable, Mapping, Sequence

from etils import epath

from feature_extraction.common.folders import is_remote
from feature_extraction.store import image_digests
from hidc_tce_jax.data.assigning import SplitBy, assign_splits
from hidc_tce_jax.data.audit.findings import Findings, describe
from hidc_tce_jax.data.listing import Row
from hidc_tce_jax.data.splitting import NoSplitError
from hidc_tce_jax.settings import DataSettings

_LOG = logging.getLogger(__name__)


def find_copies(
    folder: epath.Path, files: Sequence[str], recorded: Mapping[str, str]
) -> list[list[str]]:
    """Returns each sorted set of identical files. A `recorded` digest stands in for a file."""
    digests, sizes, root = dict(recorded), {}, os.fspath(folder)
    for name in () if is_remote(folder) else (name for name in files if name not in recorded):
        with contextlib.suppress(OSError, ValueError):
            sizes[name] = os.path.getsize(os.path.join(root, name))
    # Only files of the same size need be read.
    unread = [name for names in _alike(sizes) for name in names]
    digests.update(zip(unread, image_digests([folder / name for name in unread]), strict=True))
    return sorted(map(sorted, _alike(digests)))


def _alike(keys: Mapping[str, object]) -> Iterable[list[str]]:
    by_key = collections.defaultdict(list)
    for name, key in keys.items():
        by_key[key].append(name)
    return (names for key, names in by_key.items() if key and len(names) > 1)


def split_with_copies(
    rows: list[Row],
    copies: Sequence[Sequence[str]],
    images: epath.Path,
    settings: DataSettings,
    are_pairs: bool,
) -> tuple[list[Row], SplitBy]:
    """Returns the rows with their split, and with the groups that hold their copies together.

    A placeholder photo under every label would tie all combinations together. Where that leaves
    validation or test without an unseen one, only the copies with equal labels are joined.
    """
    ways = [_grouped(rows, copies)]
    if (by_label := _grouped(rows, copies, by_label=True)) != ways[0]:
        ways.append(by_label)
    splits = []
    for grouped in ways:
        try:
            splits.append(assign_splits(grouped, images, settings, are_pairs))
        except NoSplitError:
            if grouped is ways[-1] and not splits:
                raise
    if len(splits) == 1:
        return splits[0]
    return max(splits, key=lambda split: _sides_with_unseen(split[0]))


def _sides_with_unseen(rows: Sequence[Row]) -> int:
    seen = {row.labels for row in rows if row.split == "train"}
    return len({row.split for row in rows if row.labels not in seen})


def _grouped(rows: list[Row], copies: Sequence[Sequence[str]], by_label: bool = False) -> list[Row]:
    """Joins the groups of identical files; `by_label`, only of those with the same labels."""
    if not copies:
        return rows
    by_image = {row.image: row for row in rows}
    joined: dict[str, str] = {}  # A group, and another that it is part of.

    def top(row: Row) -> str:
        group = row.group or f"file {row.image}"
        while (above := joined.get(group, group)) != group:
            joined[group], group = joined.get(above, above), above
        return group

    for files in copies:
        first: dict[object, Row] = {}
        for row in map(by_image.__getitem__, files):
            one, other = sorted([top(first.setdefault(by_label and row.labels, row)), top(row)])
            joined[one] = joined[other] = one
    return [row._replace(group=top(row)) if top(row) in joined else row for row in rows]


def note_copies(
    copies: Sequence[Sequence[str]], split_of: Mapping[str, str], findings: Findings
) -> None:
    noted = Findings()
    for files in copies:
        is_parted = len({split_of[file] for file in files}) > 1
        named = ", ".join(f"{file} ({split_of[file]})" for file in files)
        noted.add(
            "copies_in_two_splits" if is_parted else "copies_in_one_split", [named], is_fault=False
        )
    findings.notices |= noted.notices
    if copies:
        _LOG.warning("%s", describe(noted.notices, 3))
