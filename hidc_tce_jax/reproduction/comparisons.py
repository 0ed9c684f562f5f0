"""Measured against published: do the papers' ablation claims hold, and how far is each method?"""

import statistics
from collections.abc import Sequence

from hidc_tce_jax.reproduction import exhibits
from hidc_tce_jax.reproduction.blocks import NOT_MEASURED, Block, Collection
from hidc_tce_jax.reproduction.exhibits import METRICS, Claim, Printed, Row
from hidc_tce_jax.reproduction.sections import (
    Part,
    Record,
    Section,
    about_data,
    idle_constraint,
    mean_and_deviation,
    mean_of,
    seed_list,
)

_LEVEL = 0.05
_CLAIMS_NOTE = (
    "Each claim is a difference between two rows of a paper's table. By Welch's two-sided t-test "
    "over the seeds, at 95% and without a correction for the number of claims, the measured "
    "difference has the paper's sign (holds), has the other (reversed), or is within noise. With "
    "three seeds, within noise does not show that there is no effect."
)
_GAPS_NOTE = (
    "The gap is measured minus published. On the old split it is in H-mean, against HiDC's "
    "Table 4. On the natural split it is in our standard AUC, against the later literature's "
    "standard AUC where there is one, and else against the 100-bin AUC of TCE's Table 2; then our "
    "100-bin AUC stands beside it. TCE's figure for HiDC is that of a rebuild with fixed margins."
)


def claims_section(collection: Collection) -> Section:
    parts = [
        _claims(block, claims)
        for exhibit, claims in exhibits.CLAIMS
        for block in collection.blocks(exhibit)
    ]
    return Section("claims", "The papers' ablation claims", _CLAIMS_NOTE, parts)


def gaps_section(collection: Collection) -> Section:
    parts = [
        _gaps(block)
        for exhibit in (exhibits.HIDC_TABLE4, exhibits.LITERATURE)
        for block in collection.blocks(exhibit)
    ]
    return Section("gaps", "Gaps to the published figures", _GAPS_NOTE, parts)


def _welch(first: Sequence[float], second: Sequence[float]) -> float:
    """The two-sided p-value."""
    from scipy import stats  # Slow to import.

    ones, others = ((statistics.fmean(x), statistics.stdev(x), len(x)) for x in (first, second))
    if not ones[1] and not others[1]:  # Without any noise the statistic is not defined.
        return float(ones[0] == others[0])
    return float(stats.ttest_ind_from_stats(*ones, *others, equal_var=False).pvalue)


def _signed(value: float | None, digits: int = 1) -> str:
    return "" if value is None else f"{value:+z.{digits}f}"


def _claims(block: Block, claims: Sequence[Claim]) -> Part:
    rows = [["Change", "Rows", "Metric", "Published", "Measured", "p", "Verdict", "Seeds"]]
    records: list[Record] = []
    for change, *numbers, metric in claims:
        pair = [block.exhibit.rows[number - 1] for number in numbers]
        printed = [row.printed[block.dataset].values[metric] for row in pair]
        published = round(float(printed[0]) - float(printed[1]), 2)
        entries = [block.entry(row.choice) for row in pair]
        first, second = (entry.current(metric) for entry in entries)
        measured = p = None
        verdict = next((e.state for e in entries if e.state != "measured"), NOT_MEASURED)
        seeds = []
        if first and second:
            measured = round(statistics.fmean(first) - statistics.fmean(second), 4)
            verdict, seeds = "too few seeds", list(dict.fromkeys(e.seeds for e in entries))
            if min(len(first), len(second)) > 1:
                p = _welch(first, second)
                verdict = "holds" if measured * published > 0 else "reversed"
                verdict = verdict if p < _LEVEL else "within noise"
        digits, compared = len(printed[0].partition(".")[2]), "({}) - ({})".format(*numbers)
        shown_p = "" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"
        figures = [_signed(published, digits), _signed(measured, digits), shown_p]
        shown_seeds = "; ".join(map(seed_list, seeds))
        rows.append([change, compared, METRICS[metric], *figures, verdict, shown_seeds])
        records.append(
            {
                "table": block.exhibit.name,
                "change": change,
                "rows": compared,
                "metric": metric,
                "published_difference": published,
                "measured_difference": measured,
                "p": None if p is None else float(f"{p:.4g}"),
                "verdict": verdict,
                "seeds": "; ".join(" ".join(map(str, numbers)) for numbers in seeds),
                **about_data(block),
            }
        )
    subject = block.exhibit.title.partition(":")[0]
    return Part(block, rows, records, idle_constraint(block), subject=subject)


def _taken(row: Row, dataset: str) -> Printed | None:
    """By a fixed rule, and not by which source is nearer to the measurement."""
    in_tce = (other for other in exhibits.TCE_TABLE2.rows if other.choice == row.choice)
    return next((r.printed[dataset] for r in (row, *in_tce) if dataset in r.printed), None)


def _gaps(block: Block) -> Part:
    is_old = block.exhibit.split == "old"
    metric, beside = ("hidc.h_mean", []) if is_old else ("standard.auc", ["Measured, 100 bins"])
    rows = [[METRICS[metric], "Source", "Published", "Measured", "Gap", *beside, "Seeds"]]
    records: list[Record] = []
    for row in block.exhibit.rows:
        if not row.choice or not (taken := _taken(row, block.dataset)):
            continue
        entry, is_binned = block.entry(row.choice), metric not in taken.values
        printed = taken.values["tce.auc" if is_binned else metric]
        values, binned = entry.current(metric), entry.current("tce.auc") if is_binned else ()
        gap = round(statistics.fmean(values) - float(printed), 4) if values else None
        source = f"{taken.source}, 100 bins" if is_binned else taken.source
        figures = [printed, mean_and_deviation(values) or entry.state, _signed(gap)]
        figures += [mean_and_deviation(binned)] * len(beside)
        rows.append([row.label, source, *figures, seed_list(entry.seeds)])
        records.append(
            {
                "model": row.label,
                "metric": metric,
                "published": float(printed),
                "published_in": source,
                "state": entry.state,
                "measured_mean": mean_of(values),
                "gap": gap,
                "measured_100_bin_auc": mean_of(binned),
                "seeds": " ".join(map(str, entry.seeds)),
                **about_data(block),
            }
        )
    return Part(block, rows, records)
