"""A data set's overview for a terminal."""

from collections.abc import Mapping
from typing import Any

from feature_extraction.common.errors import name_some, shown
from hidc_tce_jax.data.audit.findings import describe_items
from hidc_tce_jax.data.audit.overview import describe_not_measurable

_MOST_LISTED = 20


def format_dataset(summary: Mapping[str, Any]) -> str:
    if "attributes" in summary:
        unit, kinds = "pairs", ["seen", "unseen"]
        lines = [
            f"{len(summary[kind])} {kind}: {name_some(map(shown, summary[kind]), _MOST_LISTED)}"
            for kind in ("attributes", "objects")
        ]
    else:
        unit, kinds = "combinations", ["seen", "unseen", "partial"]
        lines = [_column(name, column) for name, column in summary["columns"].items()]
    lines += [f"{summary['images']} images; split fingerprint {summary['fingerprint'][:12]}", ""]
    keys = [unit, f"seen_{unit}", f"unseen_{unit}", "images", *(f"{k}_images" for k in kinds)]
    titles = {key: key.partition("_")[0] for key in keys}
    for name, cells in {"": titles, **summary["splits"]}.items():
        padded = (str(cells[key]).rjust(max(9, len(titles[key]) + 2)) for key in keys)
        lines.append(name.ljust(5) + "".join(padded))
    not_measurable = describe_not_measurable(summary["not_measurable"], "test")
    if warnings := summary["warnings"] + not_measurable:
        lines += ["", *warnings]
    if "suspects" in summary:
        suspects, copies = map(_suspect, summary["suspects"]), map(_copy, summary["near_copies"])
        lines += ["", describe_items("Suspect labels", list(suspects), _MOST_LISTED)]
        lines += ["", describe_items("Near copies in two splits", list(copies), _MOST_LISTED)]
    return "\n".join(lines)


def _column(name: str, column: Mapping[str, Any]) -> str:
    values = sorted(column["values"], key=column["values"].get, reverse=True)
    counts = (
        f"{len(values)} values, {column['blank']} blank cells, {column['several']} with several"
    )
    return f"{shown(name)}: {counts}: {name_some(map(shown, values), 6)}"


def _suspect(suspect: Mapping[str, Any]) -> str:
    row = f"row {suspect['row']}: " if suspect["row"] else ""
    change = f"{suspect['column']} {suspect['label']} -> {suspect['suggested']}"
    return f"{suspect['probability']:4.0%}  {shown(change)}  {row}{shown(suspect['image'])}"


def _copy(copy: Mapping[str, Any]) -> str:
    images = map("{} ({})".format, map(shown, copy["images"]), copy["splits"])
    return f"{copy['similarity']:.3f}  {', '.join(images)}"
