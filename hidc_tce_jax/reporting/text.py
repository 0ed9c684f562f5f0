"""Results as a table for a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from hidc_tce_jax.settings import flatten

_TITLES = {
    "standard": "The field's standard protocol",
    "exact": "The exact curve",
    "validation_bias": "At the bias chosen on validation",
    "hidc": "HiDC's protocol (unseen images, no bias)",
    "tce": "TCE's protocol",
}
# What training prints; `evaluate` prints everything.
HEADLINES = (
    "standard.auc",
    "standard.best_hm",
    "standard.best_seen",
    "standard.best_unseen",
    "hidc.closed",
    "hidc.open",
    "hidc.h_mean",
    "tce.all_hm",
)


def format_results(results: Mapping[str, Any], only: Sequence[str] | None = None) -> str:
    """A row for each figure that the split can give, or for those named in `only`."""
    values, spreads, chances = flatten(results), flatten(results["std"]), flatten(results["chance"])
    lines = [_heading(results)]
    lines += [_describe_seed(seed) for seed in results["seeds"]]
    protocol = None
    for key, candidates in flatten(results["candidates"]).items():
        if values[key] is None or (only is not None and key not in only):
            continue
        section, _, name = key.rpartition(".")
        if section != protocol:
            protocol = section
            world, _, kind = section.rpartition(".")
            title = _TITLES[kind] + (", open world" if world else "")
            lines += ["", f"{title:<46}{'%':>6}{'chance':>17}  candidates"]
        spread = "" if spreads[key] is None else f" +- {spreads[key]:.2f}"
        chance = "" if chances[key] is None else f"{chances[key]:.2f}"
        sets = ", ".join(
            f"{part.replace('_', ' ')} ({results['candidate_sets'][part]})"
            for part in candidates.split("+")
        )
        lines.append(f"  {name:<44}{values[key]:6.2f}{spread:<9}{chance:>8}  {sets}")
    return "\n".join(lines)


def _heading(results: Mapping[str, Any]) -> str:
    images = results["images"]
    counts = f"{images['seen']} seen and {images['unseen']} unseen images, k = {results['k']}"
    if "method" not in results:
        return counts
    weights = results["weights"] or "unrecorded weights"
    return (
        f"{results['method']}:{results['preset']} on {weights}\n{results['split']} split, {counts}"
    )


def _describe_seed(seed: Mapping[str, Any]) -> str:
    bias = "" if seed["bias"] is None else f", validation bias {seed['bias']:.4g}"
    return f"seed {seed['seed']}: epoch {seed['epoch']}{bias}"
