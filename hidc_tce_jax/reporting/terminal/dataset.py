"""A data set's overview for a terminal."""

from collections.abc import Mapping
from typing import Any

from feature_extraction.common.errors import name_some, shown
from hidc_tce_jax.data.audit.overview import describe_not_measurable

_MOST_LISTED = 20


def format_dataset(found: Mapping[str, Any]) -> str:
    if "attributes" in found:
        unit, kinds = "pairs", ["seen", "unseen"]
        lines = [
            f"{len(found[kind])} {kind}: {name_some(map(shown, found[kind]), _MOST_LISTED)}"
            for kind in ("attributes", "objects")
        ]
    else:
        unit, kinds = "combinations", ["seen", "unseen", "partial"]
        lines = [_column(name, column) for name, column in found["columns"].items()]
    lines += [f"{found['images']} images; split fingerprint {found['fingerprint'][:12]}", ""]
    keys = [unit, f"seen_{unit}", f"unseen_{unit}", "images", *(f"{k}_images" for k in kinds)]
    widths = {key: max(9, len(key.split("_")[0]) + 2) for key in keys}
    lines.append(" " * 5 + "".join(key.split("_")[0].rjust(widths[key]) for key in keys))
    for name, counts in found["splits"].items():
        lines.append(f"{name:<5}" + "".join(str(counts[key]).rjust(widths[key]) for key in keys))
    if warnings := found["warnings"] + describe_not_measurable(found["not_measurable"], "test"):
        lines += ["", *warnings]
    if "suspects" in found:
        lines += _listed("Suspect labels", list(map(_suspect, found["suspects"])))
        lines += _listed("Near copies in two splits", list(map(_copy, found["near_copies"])))
    return "\n".join(lines)


def _column(name: str, column: Mapping[str, Any]) -> str:
    values = sorted(column["values"], key=column["values"].get, reverse=True)
    counts = (
        f"{len(values)} values, {column['blank']} blank cells, {column['several']} with several"
    )
    return f"{shown(name)}: {counts}: {name_some(map(shown, values), 6)}"


def _listed(title: str, items: list[str]) -> list[str]:
    rest = [f"  and {len(items) - _MOST_LISTED} more"] if len(items) > _MOST_LISTED else []
    return ["", f"{title} ({len(items)}):", *(f"  {item}" for item in items[:_MOST_LISTED]), *rest]


def _suspect(one: Mapping[str, Any]) -> str:
    row = f"row {one['row']}: " if one["row"] else ""
    change = f"{one['column']} {one['label']} -> {one['suggested']}"
    return f"{one['probability']:4.0%}  {shown(change)}  {row}{shown(one['image'])}"


def _copy(one: Mapping[str, Any]) -> str:
    both = zip(one["images"], one["splits"], strict=True)
    return f"{one['similarity']:.3f}  " + ", ".join(f"{shown(i)} ({split})" for i, split in both)
