"""A data set's counts, and what its split can and cannot measure."""

from collections.abc import Mapping
from typing import Any

from feature_extraction.common.errors import name_some, shown
from hidc_tce_jax.data.labels import BLANK, LabelIds, Labels, Vocabulary, kinds_of


def count_splits(labels: Labels) -> dict[str, dict[str, int]]:
    """Beyond pairs, a combination is a row of cells of which none is blank."""
    seen, has_columns = labels.splits["train"].pairs, not labels.vocabulary.is_pairs
    counts: dict[str, dict[str, int]] = {}
    for name, split in labels.splits.items():
        own = counts[name] = {"images": len(split.labels)}
        unit = "combinations" if has_columns else "pairs"
        for kind, rows in kinds_of(split.labels, seen).items():
            if has_columns or kind != "partial":
                own[f"{kind}_images"] = int(rows.sum())
        kinds = kinds_of(split.pairs, seen)
        own[unit] = int((~kinds["partial"]).sum())
        own |= {f"{kind}_{unit}": int(kinds[kind].sum()) for kind in ("seen", "unseen")}
    return counts


def not_measurable(vocabulary: Vocabulary, held_out: LabelIds) -> dict[str, list[str]]:
    """By column, the values that none of these rows has."""
    absent = {
        column.name: [
            v for v, count in zip(column.values, column.counts(cells), strict=True) if not count
        ]
        for column, cells in zip(vocabulary.columns, held_out.T, strict=True)
    }
    return {name: values for name, values in absent.items() if values}


def describe_not_measurable(absent: Mapping[str, list[str]], split: str) -> list[str]:
    return [
        f"Not measurable, with no {split} image: {shown(name)} {name_some(map(shown, values), 10)}."
        for name, values in absent.items()
    ]


def overview(labels: Labels) -> dict[str, Any]:
    vocabulary, ids = labels.vocabulary, labels.ids()
    pairs = {"attributes": list(vocabulary.attributes), "objects": list(vocabulary.objects)}
    columns = {
        column.name: {
            "values": dict(zip(column.values, column.counts(cells).tolist(), strict=True)),
            "blank": int((cells == BLANK).sum()),
            "several": int((cells >= len(column.values)).sum()),
        }
        for column, cells in zip(vocabulary.columns, ids.T, strict=True)
    }
    test = labels.splits.get("test")
    return ({} if not vocabulary.is_pairs else pairs) | {
        "columns": columns,
        "images": len(ids),
        "splits": count_splits(labels),
        "not_measurable": not_measurable(vocabulary, test.labels) if test else {},
        "fingerprint": labels.fingerprint(),
    }


def shortcomings(labels: Labels) -> list[str]:
    counts, found = count_splits(labels), []
    if "val" not in counts:
        found.append(
            "There is no validation set to choose an epoch and a bias on. data.holdout=0.25 "
            "makes one from the training pairs."
        )
    if "test" not in counts:
        found.append("There is no test set.")
    for name in ("val", "test"):
        for kind in ("seen", "unseen"):
            if name not in counts or counts[name][f"{kind}_images"]:
                continue
            if not labels.vocabulary.is_pairs and len(labels.vocabulary.columns) > 1:
                found.append(f"The {name} set has no image of {kind} combinations.")
            elif labels.vocabulary.is_pairs:
                lost = "no bias can be chosen" if name == "val" else "it has no AUC"
                found.append(f"The {name} set has no image of {kind} pairs, so {lost}.")
    return found
