"""Results as a table for a terminal."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from feature_extraction.common.errors import name_some, shown
from hidc_tce_jax.data.audit.overview import describe_not_measurable
from hidc_tce_jax.reporting.tables import as_aligned_lines
from hidc_tce_jax.settings import flatten

_TITLES = {
    "deployed": "Deployed: as predict answers",
    "accepted": "Accepted at the wanted precision",
    "transductive": "Transductive: adapted to this split's images",
    "best_bias": "Deployed, at a best bias that no user has",
    "standard": "The field's standard protocol",
    "exact": "The exact curve",
    "validation_bias": "That curve at validation's bias",
    "hidc": "HiDC's protocol (unseen images, no bias)",
    "tce": "TCE's protocol",
    "new_words": "With the held-out words added",
}
# Training prints these, and `evaluate` prints every metric.
HEADLINES = (
    *(f"deployed.{name}" for name in ("accuracy", "attr_acc", "obj_acc", "seen", "unseen")),
    "deployed.hm",
    "deployed.ece",
    "standard.auc",
    "standard.best_hm",
    "standard.best_seen",
    "standard.best_unseen",
    "hidc.closed",
    "hidc.open",
    "hidc.h_mean",
    "tce.all_hm",
)
_COLUMN_METRICS = ("accuracy", "seen", "unseen", "new_pairs", "partial", "exact", "ece")
_KINDS = {
    "seen": "of seen combinations",
    "unseen": "of unseen ones",
    "partial": "with a blank cell",
    "new_pairs": "of these with a new pair of values",
    "unknown": "with an unknown value",
}
_BY_KIND = re.compile("seen|new_pairs|partial")  # Which images these have depends on the model.
_BY_SEED = ("deployed.accuracy", "deployed.hm", "standard.auc", "standard.best_hm", "hidc.h_mean")


def format_results(results: Mapping[str, Any], only: Sequence[str] | None = None) -> str:
    """Formats every metric that the split can give, or those named in `only`."""
    body = _column_tables(results) if "columns" in results else _protocol_tables(results, only)
    lines = [_heading(results), *_seed_table(results["seeds"]), *body]
    if absent := results.get("not_measurable"):
        lines += ["", *describe_not_measurable(absent, results["split"])]
    lines += _about_bias(results)
    if results.get("has_refit"):
        lines += [
            "All figures are those of the model that was trained on the split. predict, search and",
            "export use its refit on every row, which has no held-out image to be measured on.",
        ]
    return "\n".join(lines)


def format_table_results(results: Mapping[str, Any]) -> str:
    """Formats what `Model.evaluate` returns. Its `baseline`, if any, is another model's."""
    counts = ", ".join(f"{n} {_KINDS[kind]}" for kind, n in results["images"].items() if n)
    lines = [f"{results['method']}:{results['preset']}, as predict answers", f"Images: {counts}"]
    lines += _column_tables(results)
    if baseline := results.get("baseline"):
        lines += ["", "In brackets is the change from the baseline, in points."]
        if baseline["images"] != results["images"]:
            lines.append("The two saw different combinations, so those figures are not compared.")
    for name, values in results["unknown_values"].items():
        listed = name_some((f"{shown(value)} ({count})" for value, count in values.items()), 10)
        lines += ["", f"The model knows no {shown(name)} {listed}."]
    return "\n".join(lines + _about_bias(results))


def _about_bias(results: Mapping[str, Any]) -> list[str]:
    if percent := 100 * (results.get("unseen_share") or 0):
        return ["", f"The deployed bias expects {percent:.3g}% of the images to show a new pair."]
    return []


def _column_tables(results: Mapping[str, Any]) -> list[str]:
    """Returns the accuracies, and then what is accepted. An empty column is left out."""

    def rows(tree: Mapping[str, Any]) -> list[tuple[str, dict[str, Any]]]:
        whole = tree["deployed"] | {"accepted": tree.get("accepted", {})}
        every = [*tree["columns"].items(), ("all together", whole)]
        return [(shown(name), flatten(metrics)) for name, metrics in every]

    means = rows(results)
    spreads = [row for _, row in rows(results["std"])] if "std" in results else [{}] * len(means)
    baseline = results.get("baseline")
    before = {name.casefold(): row for name, row in rows(baseline)} if baseline else {}
    has_same_kinds = baseline and baseline["images"] == results["images"]

    def cell(name: str, key: str, mean: float | None, spread: float | None) -> str:
        old = before.get(name.casefold(), {}).get(key)
        if mean is None or old is None or (_BY_KIND.search(key) and not has_same_kinds):
            return _with_spread(mean, spread)
        return f"{mean:.2f} ({mean - old:+z.2f})"

    accepted = {f"accepted.{key}": key for key in results.get("accepted", ())}
    lines = []
    for corner, titles in (("%", {key: key for key in _COLUMN_METRICS}), ("accepted, %", accepted)):
        keys = [key for key in titles if any(row.get(key) is not None for _, row in means)]
        table = [[corner, *(titles[key] for key in keys)]]
        for (name, mean), spread in zip(means, spreads, strict=True):
            table.append([name, *(cell(name, key, mean.get(key), spread.get(key)) for key in keys)])
        if keys and corner == "%":  # A figure of 100 may rest on one image.
            table.append(["images", *(str(results["images"].get(key, "")) for key in keys)])
        if keys:
            lines += ["", *as_aligned_lines(table)]
    return lines


def _with_spread(mean: float | None, spread: float | None) -> str:
    return " +- ".join(f"{number:.2f}" for number in (mean, spread) if number is not None)


def protocol_title(key: str) -> str:
    """Returns the heading for a metric such as `open_world.exact.auc`."""
    *world, kind, _ = key.split(".")
    return _TITLES[kind] + (", open world" if world else "")


def _protocol_tables(results: Mapping[str, Any], only: Sequence[str] | None) -> list[str]:
    values, spreads, chances = flatten(results), flatten(results["std"]), flatten(results["chance"])
    lines, protocol = [], None
    for key, candidates in flatten(results["candidates"]).items():
        if values[key] is None or (only is not None and key not in only):
            continue
        section, _, name = key.rpartition(".")
        if section != protocol:
            protocol = section
            lines += ["", f"{protocol_title(key):<46}{'%':>6}{'chance':>17}  candidates"]
        spread = "" if spreads[key] is None else f" +- {spreads[key]:.2f}"
        chance = "" if chances[key] is None else f"{chances[key]:.2f}"
        sets = ", ".join(
            f"{part.replace('_', ' ')} ({results['candidate_sets'][part]})"
            for part in candidates.split("+")
        )
        lines.append(f"  {name:<44}{values[key]:6.2f}{spread:<9}{chance:>8}  {sets}")
    return lines


def _heading(results: Mapping[str, Any]) -> str:
    images = results["images"]
    counts = f"{images['seen']} seen and {images['unseen']} unseen images, "
    counts += f"k = {results['k']}" if "k" in results else f"{images['partial']} with a blank cell"
    if "method" not in results:
        return counts
    weights = results["weights"] or "unrecorded weights"
    if results["finetuned"]:
        weights += ", fine-tuned"
    return (
        f"{results['method']}:{results['preset']} on {weights}\n"
        f"{results['split']} split, {counts}, fingerprint {results['fingerprint'][:12]}"
    )


def _seed_table(seeds: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns each seed's best epoch, its deployed bias and its main metrics."""
    if not seeds:
        return []
    flat = [flatten(seed) for seed in seeds]
    formats = {"seed": "d", "epoch": "d", "deployed_bias": ".4g", **dict.fromkeys(_BY_SEED, ".2f")}
    keys = [key for key in formats if flat[0].get(key) is not None]
    rows = [[format(seed[key], formats[key]) for key in keys] for seed in flat]
    return ["", *as_aligned_lines([keys, *rows])]


def format_sweep(ranking: Mapping[str, Any]) -> str:
    rows = [
        [f"val {ranking['ranked_by']}", *ranking["runs"][0]["values"], "best epochs", "workdir"]
    ]
    for run in ranking["runs"]:
        score, epochs = "diverged" if run["error"] else "none", ""
        if run["score"] is not None:
            score = _with_spread(run["score"], run["std"])
            best = " ".join(str(seed["epoch"]) for seed in run["validation"]["seeds"])
            epochs = f"{best} of {run['validation']['epochs']}"
        rows.append([score, *map(str, run["values"].values()), epochs, run["workdir"]])
    return "\n".join(as_aligned_lines(rows))
