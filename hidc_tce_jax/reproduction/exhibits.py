"""What each table and figure holds: its rows, the run behind each, and the papers' claims."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hidc_tce_jax.reproduction import published

SEEDS = 3
DATASETS = {"ut_zappos": "UT-Zappos", "mit_states": "MIT-States"}
METHODS = {
    "visprod_svm": "VisProd (SVM)",
    "visprod_mlp": "VisProd (MLP)",
    "analogous_attr": "AnalogousAttr",
    "redwine": "RedWine",
    "labelembed": "LabelEmbed",
    "labelembed_plus": "LabelEmbed+",
    "attr_as_op": "AttrAsOp",
    "taskmod": "TaskMod",
    "advfg": "AdvFG",
    "pairae": "PairAE",
    "symnet": "SymNet",
    "compcos": "CompCos",
    "cge": "CGE",
    "deca": "DeCa",
    "hidc": "HiDC",
    "tce": "TCE",
}
# A result file keeps these metrics. Their keys are those in the JSON of `evaluate`.
METRICS = {
    "hidc.closed": "Closed",
    "hidc.open": "Open",
    "hidc.h_mean": "H-mean",
    "hidc.attr_acc": "Attribute",
    "hidc.obj_acc": "Object",
    "tce.closed_unseen": "Closed unseen",
    "tce.closed_unseen_as_written": "Unseen only",
    "tce.open_unseen": "Open unseen",
    "tce.open_seen": "Open seen",
    "tce.unseen_hm": "Unseen HM",
    "tce.all_hm": "All HM",
    "tce.auc": "100-bin AUC",
    "tce.attr_acc": "Attribute",
    "tce.obj_acc": "Object",
    "standard.auc": "Standard AUC",
    "standard.best_hm": "Best HM",
    "standard.best_seen": "Best seen",
    "standard.best_unseen": "Best unseen",
}


class RunChoice(NamedTuple):
    """A run, whatever the data set."""

    method: str
    split: str
    variant: str = ""
    overrides: tuple[tuple[str, Any], ...] = ()

    @property
    def name(self) -> str:
        parts = [f"{self.method}_old" if self.split == "old" else self.method, self.variant]
        parts += [f"{key.removeprefix('model.')}_{value}" for key, value in self.overrides[-1:]]
        return "-".join(filter(None, parts))

    def config(self, dataset: str) -> str:
        preset = f"{dataset}_old" if self.split == "old" else dataset
        return f"configs/{self.method}.py:{preset},{self.variant}".rstrip(",")


class Printed(NamedTuple):
    """What a source prints for one row and data set, by metric."""

    source: str
    values: dict[str, str]


class Row(NamedTuple):
    label: str
    choice: RunChoice | None  # A method that is only quoted has none.
    printed: Mapping[str, Printed] = {}  # The keys are data sets.


class Claim(NamedTuple):
    """A paper says that `row` differs from `other` as its own figures do. Rows count from 1."""

    change: str
    row: int
    other: int
    metric: str


class Exhibit(NamedTuple):
    """A table; or, with an `axis`, a figure whose rows are its points."""

    name: str
    title: str
    split: str
    metrics: tuple[str, ...]
    rows: tuple[Row, ...]
    note: str
    claims: tuple[Claim, ...] = ()
    axis: str = ""
    scored: str = "test"

    @property
    def choices(self) -> list[RunChoice]:
        return [row.choice for row in self.rows if row.choice]

    @property
    def scored_set(self) -> str:
        return "validation" if self.scored == "val" else "test"


def _keys(protocol: str, names: str) -> tuple[str, ...]:
    return tuple(f"{protocol}.{name}" for name in names.split())


def _printed(source: str, metrics: tuple[str, ...], texts: Sequence[str]) -> dict[str, Printed]:
    return {
        dataset: Printed(source, dict(zip(metrics, text.split(), strict=True)))
        for dataset, text in zip(DATASETS, texts, strict=True)
        if text
    }


def _method_rows(
    source: str, split: str, metrics: tuple[str, ...], table: Mapping[str, tuple[str, str]]
) -> tuple[Row, ...]:
    return tuple(
        Row(
            METHODS[method] + (" (*)" if (method, split) == ("hidc", "natural") else ""),
            RunChoice(method, split),
            _printed(source, metrics, texts),
        )
        for method, texts in table.items()
    )


def _variant_rows(
    full: RunChoice, metrics: tuple[str, ...], table: Mapping[str, tuple[str, str, str]]
) -> tuple[Row, ...]:
    return tuple(
        Row(
            f"({number}) {label}",
            full._replace(variant=variant),
            _printed(METHODS[full.method], metrics, texts),
        )
        for number, (variant, (label, *texts)) in enumerate(table.items(), start=1)
    )


def _points(full: RunChoice, key: str, *values: float, **fixed: str) -> tuple[Row, ...]:
    kept = tuple((f"model.{name}", value) for name, value in fixed.items())
    return tuple(
        Row(str(value), full._replace(overrides=(*kept, (f"model.{key}", value))))
        for value in values
    )


def _literature_rows() -> tuple[Row, ...]:
    printed = {
        method: _printed(source, _STANDARD, texts)
        for source, table in published.LITERATURE.items()
        for method, texts in table.items()
    }
    ours = (Row(name, RunChoice(m, "natural"), printed.get(m, {})) for m, name in METHODS.items())
    return (*ours, *(Row(name, None, printed[name]) for name in printed if name not in METHODS))


HIDC, TCE = RunChoice("hidc", "old"), RunChoice("tce", "natural")
_HIDC = _keys("hidc", "closed open h_mean")
_HIDC_PARTS = _HIDC + _keys("hidc", "attr_acc obj_acc")
_TCE_1 = _keys("tce", "closed_unseen open_unseen open_seen unseen_hm all_hm")
_TCE_2 = _keys("tce", "auc attr_acc obj_acc")
_TCE_OPEN = _keys("tce", "open_unseen open_seen all_hm")
_TCE_3 = _keys("tce", "attr_acc obj_acc") + _TCE_OPEN
_STANDARD = _keys("standard", "auc best_hm best_seen best_unseen")
_REBUILD = (
    "(*) The measured HiDC is this library's natural-split preset; the published one is a "
    "rebuild by TCE's authors, with fixed margins."
)

HIDC_TABLE2 = Exhibit(
    "hidc_table2",
    "HiDC, Table 2: the modules",
    "old",
    _HIDC,
    _variant_rows(HIDC, _HIDC, published.HIDC_TABLE2),
    "Accuracy on unseen pairs, among the unseen (Closed) or all listed pairs (Open). Row 5 has no "
    "reconstruction, as the paper's text says; its table ticks it.",
    claims=(
        Claim("Adding conc", 2, 1, "hidc.h_mean"),
        Claim("Adding comp", 3, 2, "hidc.h_mean"),
        Claim("Adding rec, with fixed margins", 4, 3, "hidc.h_mean"),
        Claim("Adding rec, with adaptive margins", 6, 5, "hidc.h_mean"),
        Claim("Adaptive margins, without rec", 5, 3, "hidc.h_mean"),
        Claim("Adaptive margins, with rec", 6, 4, "hidc.h_mean"),
    ),
)
HIDC_TABLE3 = Exhibit(
    "hidc_table3",
    "HiDC, Table 3: the composition loss",
    "old",
    _HIDC_PARTS,
    _variant_rows(HIDC, _HIDC_PARTS, published.HIDC_TABLE3),
    "Attribute and object are those of the Open prediction.",
    claims=tuple(
        Claim("Composition for quintuplet", 2, 1, metric)
        for metric in _keys("hidc", "h_mean open attr_acc")
    ),
)
HIDC_TABLE4 = Exhibit(
    "hidc_table4",
    "HiDC, Table 4: baselines",
    "old",
    _HIDC,
    _method_rows("HiDC", "old", _HIDC, published.HIDC_TABLE4),
    "Seen pairs are never tested on this split, so a bias towards unseen pairs costs nothing.",
)
TCE_TABLE1 = Exhibit(
    "tce_table1",
    "TCE, Table 1: accuracy without a bias",
    "natural",
    (*_TCE_1, "tce.closed_unseen_as_written"),
    _method_rows("TCE", "natural", _TCE_1, published.TCE_TABLE1),
    "Closed unseen is measured among the training and test pairs, the reading that fits the "
    f"paper's numbers. Unseen only is what its text defines. {_REBUILD}",
)
TCE_TABLE2 = Exhibit(
    "tce_table2",
    "TCE, Table 2: AUC, attributes and objects",
    "natural",
    ("standard.auc", *_TCE_2),
    _method_rows("TCE", "natural", _TCE_2, published.TCE_TABLE2),
    "The 100-bin AUC depends on the scale and offset of the scores, which the paper leaves open, "
    f"so the standard AUC stands beside it. {_REBUILD}",
)
TCE_TABLE3 = Exhibit(
    "tce_table3",
    "TCE, Table 3: the losses",
    "natural",
    _TCE_3,
    _variant_rows(TCE, _TCE_3, published.TCE_TABLE3),
    "For the full model on UT-Zappos, the paper prints an object accuracy of 70.35 here and 71.18 "
    "in its Table 2.",
    claims=(
        Claim("Adding cls to tri", 2, 1, "tce.open_unseen"),
        Claim("Adding cls to tri", 2, 1, "tce.open_seen"),
        Claim("Adding rec", 3, 2, "tce.open_seen"),
        Claim("Adding op", 4, 3, "tce.open_unseen"),
        Claim("Adding op", 4, 3, "tce.attr_acc"),
        Claim("Adding op", 4, 3, "tce.obj_acc"),
        Claim("Adding cls last", 6, 5, "tce.open_unseen"),
        Claim("Adding cls last", 6, 5, "tce.all_hm"),
        Claim("Adding rvc", 6, 4, "tce.open_unseen"),
        Claim("Adding rvc", 6, 4, "tce.all_hm"),
    ),
)
LITERATURE = Exhibit(
    "literature",
    "All methods, by the standard protocol",
    "natural",
    _STANDARD,
    _literature_rows(),
    "Closed world, top 1. Published rows have a frozen ResNet-18 and come from the DeCa paper "
    "(Tables III and IV), the TOMCAT paper (Tables 17 and 18) or SymNet's README, which mostly "
    "quote earlier papers. TaskMod is also known as TMN, and PairAE as GenModel. OADis uses "
    "feature maps.",
)
EXHIBITS = (
    HIDC_TABLE2,
    HIDC_TABLE3,
    HIDC_TABLE4,
    Exhibit(
        "hidc_figure5",
        "HiDC, Figure 5: the scale of the adaptive margins",
        "old",
        _HIDC,
        _points(HIDC, "margin_lambda", 0.1, 0.2, 0.5, 1, 2, 5, 10),
        "The paper finds the best accuracy near 2.",
        axis="lambda",
    ),
    TCE_TABLE1,
    TCE_TABLE2,
    TCE_TABLE3,
    Exhibit(
        "tce_figure2a",
        "TCE, Figure 2a: pairs in the ratio variance",
        "natural",
        _TCE_OPEN,
        (
            *_points(TCE, "rvc_pairs", 10, 50, 100, 500, rvc="sampled"),
            Row("all", TCE._replace(overrides=(("model.rvc", "exact"),))),
        ),
        "The paper finds that unseen accuracy rises up to about 100 pairs.",
        axis="pairs",
        scored="val",
    ),
    Exhibit(
        "tce_figure2b",
        "TCE, Figure 2b: the margin of the ratio variance",
        "natural",
        _TCE_OPEN,
        _points(TCE, "rvc_margin", 0, 0.01, 0.03, 0.1, 1),
        "The paper finds that a smaller margin helps unseen pairs, and that 0 harms seen ones. "
        "These margins are not on its scale: the variance is relative to the squared mean.",
        axis="margin",
        scored="val",
    ),
    LITERATURE,
)
