"""Tables and plots from made-up results."""

import csv
import dataclasses
import json
import pathlib

import pytest

from hidc_tce_jax import InputError
from hidc_tce_jax.reproduction.cells import choose_cells, deciding_settings, without_slowest
from hidc_tce_jax.reproduction.exhibits import EXHIBITS, HIDC_TABLE4, TCE_TABLE1, TCE_TABLE3
from hidc_tce_jax.reproduction.page import draw
from hidc_tce_jax.reproduction.results import Result, ResultsFolder

from ..support import contents, run

NOTE = "50% <b>mine</b> | $x_1$"


def made_up(cells, name, values, metric="hidc.h_mean", features="f", words="", **fields):
    (cell,) = choose_cells(cells, [f"ut_zappos/{name}"])
    result = Result(
        cell=cell.name,
        seeds=tuple(range(len(values))),
        weights=f"owner/{features}",
        word_vectors=words,
        split_note="",
        fingerprints={
            "labels": cell.settings.data.split,
            "features": features,
            "word_vectors": words * 8,
        },
        settings=deciding_settings(cell.settings),
        figures={"test": {metric: tuple(values)}, "val": {metric: tuple(v / 2 for v in values)}},
    )
    return dataclasses.replace(result, **fields)


@pytest.fixture(scope="module")
def drawn(cells, tmp_path_factory):
    output = ResultsFolder(tmp_path_factory.mktemp("results"))
    stale = made_up(cells, "hidc_old-table2_row5", [1, 2, 3])
    stale.settings["train"]["epochs"] += 1
    with output.locked():
        for result in [
            made_up(cells, "tce-rvc_margin_1", [30, 40, 50], "tce.all_hm", rvc_active=(0.0,) * 3),
            made_up(cells, "hidc_old-table2_row1", [9, 10, 11]),
            made_up(cells, "hidc_old-table2_row2", [4, 5, 6]),
            made_up(cells, "hidc_old-table2_row3", [39, 40, 41]),
            made_up(cells, "hidc_old-table2_row4", [40, 44, 48]),
            stale,
            made_up(cells, "hidc_old", [50, 51, 55], split_note=NOTE),
            made_up(cells, "hidc_old", [70, 71, 72], features="g"),
            made_up(cells, "advfg_old", [30], words="a"),
            made_up(cells, "advfg_old", [20], words="b"),
            made_up(cells, "redwine_old", [0], figures={}, diverged="The loss became non-finite"),
            made_up(cells, "taskmod", [30], "standard.auc"),
            made_up(cells, "pairae", [30], "standard.auc"),
        ]:
            output.write(result)
    draw(output, cells)
    return output.path


def read_csv(path, **wanted):
    rows = csv.DictReader(path.read_bytes().decode("utf-8-sig").splitlines())
    return [row for row in rows if wanted.items() <= row.items()]


def test_published_harmonic_means_follow_from_the_figures_beside_them():
    checks = [
        (HIDC_TABLE4, "hidc.closed", "hidc.open", "hidc.h_mean", 0.06),
        (TCE_TABLE1, "tce.closed_unseen", "tce.open_unseen", "tce.unseen_hm", 0.02),
        (TCE_TABLE1, "tce.open_unseen", "tce.open_seen", "tce.all_hm", 0.02),
        (TCE_TABLE3, "tce.open_unseen", "tce.open_seen", "tce.all_hm", 0.02),
    ]
    for table, *metrics, rounding in checks:
        for printed in (x for row in table.rows for x in row.printed.values()):
            a, b, mean = (float(printed.values[metric]) for metric in metrics)
            assert mean == pytest.approx(2 * a * b / (a + b), abs=rounding)


def test_equal_settings_share_a_cell_and_figures_ask_for_no_more_than_they_show(cells):
    hidc, tce = choose_cells(cells, ["ut_zappos/hidc_old-table2_row6", "ut_zappos/tce"])
    assert {"hidc_table2", "hidc_table3", "hidc_table4"} <= set(hidc.exhibits)
    assert {"tce_table1", "tce_table2", "tce_table3", "literature"} <= set(tce.exhibits)
    assert hidc.settings.num_seeds == tce.settings.num_seeds == 3
    assert len({json.dumps([c.dataset, deciding_settings(c.settings)]) for c in cells}) == len(
        cells
    )
    points = [c for c in choose_cells(cells, ["tce_figure2"]) if "tce_table3" not in c.exhibits]
    assert {(cell.scores_test, cell.settings.num_seeds) for cell in points} == {(False, 3)}
    assert len(choose_cells(cells, ["mit_states/literature"])) == 16
    with pytest.raises(InputError, match="Did you mean tce_table3"):
        choose_cells(cells, ["tce_tabel3"])


def test_the_cell_that_takes_days_runs_only_when_it_is_named(cells, caplog):
    slowest = "mit_states/tce-rvc_exact"
    kept = without_slowest(cells, ["tce_figure2a"])
    assert [cell.name for cell in cells if cell not in kept] == [slowest]
    assert f"--only={slowest} runs it" in caplog.text
    assert without_slowest(cells, ["hidc", slowest]) == cells


def test_only_a_changed_value_outdates_a_result(cells):
    (cell,) = choose_cells(cells, ["ut_zappos/tce"])
    result = made_up(cells, "tce", [1, 2, 3])
    del result.settings["data"]["holdout_seed"]  # As if the key were newer than the result.
    assert result.state(cell) == "done"
    assert made_up(cells, "tce", [1]).state(cell) == "incomplete"
    result.settings["model"]["size"] += 1
    assert result.state(cell) == "outdated"


def test_measured_and_published_figures_have_rows_of_their_own(drawn):
    text = (drawn / "tables/hidc_table2.md").read_text(encoding="utf-8")
    assert "| (6) all | measured |  |  | 52.0±2.6 | 0-2 |\n|  | published (HiDC) | 53.4 |" in text
    assert "| outdated |  |  | 2.0±1.0 |" in text
    assert "| (6) all | not measured |  |  |  |  |\n|  | published (HiDC) | 15.4 |" in text
    assert r"50% \<b\>mine\</b\> \| \$x\_1\$" in text
    assert r"50\% \textless{}b" in (drawn / "tables/hidc_table2.tex").read_text(encoding="utf-8")


def test_other_features_and_word_vectors_get_tables_of_their_own(drawn):
    blocks = {}
    for row in read_csv(drawn / "tables/hidc_table4.csv", metric="hidc.h_mean"):
        if row["state"] != "not measured":
            key = row["weights"], row["word_vectors"]
            blocks.setdefault(key, []).append(row["measured_mean"] or row["state"])
    assert blocks == {
        ("owner/f", "a"): ["diverged", "30.0", "52.0"],
        ("owner/f", "b"): ["diverged", "20.0", "52.0"],
        ("owner/g", ""): ["71.0"],
    }


def test_claims_are_judged_by_welchs_test(drawn):
    found = read_csv(drawn / "tables/claims.csv", weights="owner/f", table="hidc_table2")
    conc, comp, rec, stale = found[:4]
    assert (conc["published_difference"], conc["measured_difference"]) == ("0.9", "-5.0")
    verdicts = [claim["verdict"] for claim in (conc, comp, rec, stale)]
    assert verdicts == ["reversed", "holds", "within noise", "outdated"]
    # t = 1.680 on 2.25 degrees of freedom. Student's test, on 4, would give 0.168.
    assert float(rec["p"]) == pytest.approx(0.22, abs=0.005)


def test_gaps_name_their_source(drawn):
    found = read_csv(drawn / "tables/gaps.csv", state="measured", split="natural")
    gaps = {row["model"]: (row["published_in"], row["gap"]) for row in found if row["gap"]}
    assert gaps == {"TaskMod": ("DeCa", "0.7"), "PairAE": ("TCE, 100 bins", "1.52")}


def test_figure_2_shows_the_mean_on_validation_and_an_idle_constraint(drawn):
    point, _ = read_csv(drawn / "figures/tce_figure2b.csv", margin="1", metric="tce.all_hm")
    assert (point["measured_mean"], point["seeds"]) == ("20.0", "0 1 2")
    assert "never acted at margin 1:" in (drawn / "README.md").read_text("utf-8")


def test_the_command_lists_each_result_of_a_cell(drawn, tmp_path):
    only = "--only=ut_zappos/hidc_table3,ut_zappos/*row5"
    out, _ = run("hidc_tce_jax.reproduce", f"--output={drawn}", "--list", only, cwd=tmp_path)
    lines = dict(line.split(maxsplit=1) for line in out.splitlines())
    assert all(f"done (owner/{name})" in lines["ut_zappos/hidc_old"] for name in "fg")
    assert lines["ut_zappos/hidc_old-table2_row5"].endswith("outdated (owner/f)")
    assert lines["ut_zappos/hidc_old-table3_quintuplet"].endswith("to do")


def test_drawing_again_gives_the_same_bytes(drawn, cells):
    before = contents(pathlib.Path(drawn))
    plots = [path for path in before if path.suffix == ".svg"]
    assert any(path.name.startswith("tce_figure2b") for path in plots)
    for path in [*plots, drawn / "README.md"]:
        path.unlink()
    (drawn / "figures/hidc_figure5-ut_zappos-0123abcd.svg").write_text("of a result that is gone")
    draw(ResultsFolder(drawn), cells)
    assert contents(pathlib.Path(drawn)) == before
    index = (drawn / "README.md").read_text(encoding="utf-8")
    assert all(f"(figures/{path.name})" in index for path in plots)
    assert all(f"## {exhibit.title}" in index for exhibit in EXHIBITS)


def test_foreign_folders_and_damaged_results_are_refused(cells, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(InputError, match="holds other files"):
        ResultsFolder(tmp_path)
    output = ResultsFolder(tmp_path / "results")
    output.write(made_up(cells, "tce", [1]))
    (path,) = tmp_path.rglob("tce-*.json")
    fields = json.loads(path.read_text())
    for change, message in [({"seeds": [0, 1]}, "damaged"), ({"format_version": 2}, "Upgrade")]:
        path.write_text(json.dumps(fields | change))
        with pytest.raises(InputError, match=f"{path.name}.*{message}"):
            output.read_all()
