"""A data set's counts, and what its split can and cannot measure."""

import itertools
from collections.abc import Mapping
from typing import Any

from feature_extraction.common.errors import name_some, shown
from hidc_tce_jax.data.labels import BLANK, LabelIds, Labels, Vocabulary, kinds_of


def overview(labels: Labels) -> dict[str, Any]:
    vocabulary, ids, test = labels.vocabulary, labels.ids(), labels.splits.get("test")
    columns = {
        column.name: {
            "values": dict(zip(column.values, column.counts(cells).tolist(), strict=True)),
            "blank": int((cells == BLANK).sum()),
            "several": int((cells >= len(column.values)).sum()),
        }
        for column, cells in zip(vocabulary.columns, ids.T, strict=True)
    }
    words = {"attributes": list(vocabulary.attributes), "objects": list(vocabulary.objects)}
    splits = _count_splits(labels)
    return (words if vocabulary.is_pairs else {}) | {
        "columns": columns,
        "images": len(ids),
        "splits": splits,
        "not_measurable": not_measurable(vocabulary, test.labels) if test else {},
        "fingerprint": labels.fingerprint(),
        "warnings": _shortcomings(vocabulary, splits),
    }


def _count_splits(labels: Labels) -> dict[str, dict[str, int]]:
    """Counts each split's images, and its pairs or combinations. Those have no blank cell."""
    seen, is_pairs = labels.splits["train"].pairs, labels.vocabulary.is_pairs
    unit, counts = "pairs" if is_pairs else "combinations", {}
    for name, split in labels.splits.items():
        images, units = (
            {kind: int(rows.sum()) for kind, rows in kinds_of(ids, seen).items()}
            for ids in (split.labels, split.pairs)
        )
        counts[name] = {
            "images": len(split.labels),
            "seen_images": images["seen"],
            "unseen_images": images["unseen"],
            **({} if is_pairs else {"partial_images": images["partial"]}),
            unit: units["seen"] + units["unseen"],
            f"seen_{unit}": units["seen"],
            f"unseen_{unit}": units["unseen"],
        }
    return counts


def _shortcomings(vocabulary: Vocabulary, counts: dict[str, dict[str, int]]) -> list[str]:
    warnings = []
    if "val" not in counts:
        warnings.append(
            "There is no validation set to choose an epoch and a bias on. data.holdout=0.25 "
            "makes one from the training pairs."
        )
    if "test" not in counts:
        warnings.append("There is no test set.")
    if len(vocabulary.columns) == 1:
        return warnings  # One column has no combinations.
    for name, loss in {"val": "no bias can be chosen", "test": "it has no AUC"}.items():
        unit = f"pairs, so {loss}" if vocabulary.is_pairs else "combinations"
        for kind in ("seen", "unseen"):
            if name in counts and not counts[name][f"{kind}_images"]:
                warnings.append(f"The {name} set has no image of {kind} {unit}.")
    return warnings


def not_measurable(vocabulary: Vocabulary, held_out: LabelIds) -> dict[str, list[str]]:
    """Returns, by column, the values that none of these rows has."""
    absent = {
        column.name: list(itertools.compress(column.values, column.counts(cells) == 0))
        for column, cells in zip(vocabulary.columns, held_out.T, strict=True)
    }
    return {name: values for name, values in absent.items() if values}


def describe_not_measurable(absent: Mapping[str, list[str]], split: str) -> list[str]:
    return [
        f"Not measurable, with no {split} image: {shown(name)} {name_some(map(shown, values), 10)}."
        for name, values in absent.items()
    ]
