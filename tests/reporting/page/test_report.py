import base64
import collections
import csv
import dataclasses
import hashlib
import io
import json
import re
import shutil
import types

import numpy as np
import openpyxl
import pytest
from PIL import Image

from feature_extraction.common.folders import as_path
from hidc_tce_jax import InputError, write_report
from hidc_tce_jax.data.labels import rows_of
from hidc_tce_jax.reporting.page import charts, exports, main_table, pages, run_report
from hidc_tce_jax.reporting.page.comparison import compare
from hidc_tce_jax.reporting.page.reports import check_outputs
from hidc_tce_jax.reporting.page.run_report import examine, find_image_folder
from hidc_tce_jax.reporting.tables import write_table
from hidc_tce_jax.runs.evaluate import evaluate
from hidc_tce_jax.runs.run import Run
from hidc_tce_jax.settings import flatten

from ...support import (
    AWKWARD_NAME,
    SAMPLES,
    contents,
    read_log,
    run,
    write_images,
)
from .pages import made_up_run, notices, parse, section, text

SAMPLE = SAMPLES / "run-1-hidc"


@pytest.fixture(autouse=True)
def made_up_runs_need_no_network(monkeypatch):
    real = run_report.retrieval_scores
    monkeypatch.setattr(
        run_report,
        "retrieval_scores",
        lambda p, *inputs: (
            p.trained.retrieved(*inputs) if hasattr(p.trained, "retrieved") else real(p, *inputs)
        ),
    )


@pytest.fixture(scope="module")
def trained():
    return Run.open(SAMPLE)


@pytest.fixture(scope="module")
def findings(trained):
    return examine(trained, "sample", "test", None)


@pytest.fixture(scope="module")
def report(trained, tmp_path_factory):
    """The sample's report. Each photo has a colour that gives its row."""
    folder = tmp_path_factory.mktemp("report") / AWKWARD_NAME
    for row, file in enumerate(trained.held_out("test").files):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (12, 9), (8 * (row % 32), 8 * (row // 32), 128)).save(folder / file)
    before = contents(SAMPLE)
    files = {"predictions": folder / "new/all.csv", "table": folder / "table.csv"}
    written = write_report(SAMPLE, folder / "page.html", images=folder, **files)
    assert written == [str(folder / "page.html"), *map(str, files.values())]
    assert contents(SAMPLE) == before
    return types.SimpleNamespace(
        folder=folder, page=parse((folder / "page.html").read_bytes()), **files
    )


@pytest.fixture(scope="module")
def counted(trained):
    """Each test image's file, true pair and prediction, from the whole score matrix."""
    manifest, held = json.loads((SAMPLE / "run.json").read_text()), trained.held_out("test")
    choice = max((fitted.best for fitted in trained.seeds), key=lambda choice: choice.score)
    seen = manifest["pairs"]["train"]
    pairs = seen + [p for p in trained.spec.vocabulary.all_pairs().tolist() if p not in seen]
    seed_index = manifest["seeds"].index(choice.seed)
    (scores,) = trained.seeds[seed_index].score_chunks(held.features, np.array(pairs, np.int32))
    bias = trained.predictor(seed_index).bias
    biased = scores + np.array([[0 if pair in seen else bias for pair in pairs]])
    assert (biased.argmax(1) != scores.argmax(1)).any()

    def named(pair):
        return manifest["vocabulary"]["attributes"][pair[0]], manifest["vocabulary"]["objects"][
            pair[1]
        ]

    return [
        types.SimpleNamespace(
            file=file,
            true=named(label),
            predicted=named(pairs[row.argmax()]),
            is_seen=label in seen,
            score=row.max(),
            seed=choice.seed,
        )
        for file, label, row in zip(held.files, held.labels.tolist(), biased, strict=True)
    ]


@pytest.fixture
def no_drawing(monkeypatch):
    """Plots take most of a page's time."""
    monkeypatch.setattr(charts, "draw", lambda *_, **__: b"")


def render_report(runs, baseline=None):
    groups = compare(runs, baseline)
    return pages.render_report(groups, list(map(main_table.main_table, groups)))


def read_csv(path):
    return list(csv.DictReader(io.StringIO(path.read_text("utf-8-sig"))))


def labels_in(element):
    return tuple(label.text for label in element.iterfind(".//bdi[@class='label']"))


def row_shown(figure):
    content = base64.b64decode(figure.find("img").get("src").partition(",")[2])
    red, green, _ = Image.open(io.BytesIO(content)).getpixel((60, 60))
    return round(red / 8) + 32 * round(green / 8)


def test_the_metrics_are_those_of_evaluate(report, trained):
    results = evaluate(trained, "test")
    means, spreads, chances = flatten(results), flatten(results["std"]), flatten(results["chance"])
    every = report.page.find(".//details[@class='more every-figure']")
    cells = every.findall(".//td[@data-figure]")
    assert {cell.get("data-figure") for cell in cells} == set(spreads)
    for cell in cells:
        key = cell.get("data-figure")
        assert text(cell) == f"{means[key]:.2f} ± {spreads[key]:.2f}"
    main = report.page.find(".//table[@class='metrics main']")
    keys = [cell.get("title") for cell in main.iterfind("thead//th[@title]")]
    shown = main.findall("tbody/tr/td[@data-figure]")
    (chance,) = main.iterfind(".//tr[@class='chance']")
    for key, cell, level in zip(keys, shown, chance[2:], strict=True):
        figures = list(map(float, [*text(cell).split("±"), level.text]))
        assert figures == pytest.approx([means[key], spreads[key], chances[key]], abs=0.05)

    rows = [list(map(text, row)) for row in every.iterfind(".//tbody/tr")]
    assert ["20.00", "unseen (5)"] in [row[-2:] for row in rows if row[0] == "hidc.closed"]
    # Each figure at a bias follows those that have the same candidates.
    figures = [row for row in rows if row[1:]]
    starts = [
        [row[0] for row in figures].index(k) for k in ("best_bias.hm", "validation_bias.seen")
    ]
    assert [(figures[n - 1][-1], figures[n][-1]) for n in starts] == [
        ("open world (30)",) * 2,
        ("closed world (20)",) * 2,
    ]

    own, by_chance = read_csv(report.table)
    for key, spread in spreads.items():
        assert [float(own[key]), float(own[f"{key}.std"])] == pytest.approx([means[key], spread])
    assert (by_chance["run"], float(by_chance["hidc.closed"])) == ("chance", 20)


def test_what_the_interval_resamples_is_what_evaluate_gives(findings):
    everyone = np.ones(len(findings.outcomes.files), bool)
    for key, like in {"deployed.hm": "deployed.hm", "standard.auc": "exact.auc"}.items():
        expected = [flatten(seed)[like] for seed in findings.results["seeds"]]
        assert [measure(everyone) for measure in findings.measures[key]] == pytest.approx(expected)


def test_the_totals_match_a_count_and_evaluate(report, counted, findings):
    hits = {
        "seen pairs": [x.true == x.predicted for x in counted if x.is_seen],
        "unseen pairs": [x.true == x.predicted for x in counted if not x.is_seen],
        "attribute": [x.true[0] == x.predicted[0] for x in counted],
        "object": [x.true[1] == x.predicted[1] for x in counted],
    }
    shown = {x.get("data-total"): text(x) for x in report.page.iterfind(".//dd[@data-total]")}
    assert shown == {k: f"{100 * np.mean(v):.1f}% {sum(v)} of {len(v)}" for k, v in hits.items()}
    point = pytest.approx([100 * np.mean(hits[f"{kind} pairs"]) for kind in ("unseen", "seen")])
    assert [findings.seed["deployed"][kind] for kind in ("unseen", "seen")] == point
    (series,) = charts.probability_charts(findings.outcomes.judged[:1])[1].series
    right = [x.true == x.predicted for x in counted]
    assert [axis[-1] for axis in series.lines[0]] == pytest.approx([100, 100 * np.mean(right)])
    point = pytest.approx([findings.seed["validation_bias"][kind] for kind in ("unseen", "seen")])
    (series,) = charts.curve_chart([findings], "closed_world").series
    assert list(series.dot) == point
    assert any(list(on) == point for on in zip(*series.lines[series.shown_line], strict=True))


def test_accuracy_by_pair_and_confusions_match_a_count(report, counted):
    images = collections.Counter(x.true for x in counted)
    right = collections.Counter(x.true for x in counted if x.true == x.predicted)
    by_pair = {pair: f"{right[pair]} of {n}" for pair, n in images.items()}
    listed = report.page.iterfind(".//details[@class='more every-combination']//tbody/tr")
    assert {labels_in(row): text(row.find("td")) for row in listed} == by_pair

    def filled(table):
        columns = labels_in(table.find("thead"))
        return {
            (*labels_in(row), column): cell
            for row in table.iterfind("tbody/tr")
            for column, cell in zip(columns, row.iterfind("td"), strict=True)
            if cell.text
        }

    grid = filled(report.page.find(".//table[@class='heat pairs']"))
    assert {pair: cell.get("title") for pair, cell in grid.items()} == by_pair
    framed = {pair for pair, cell in grid.items() if "unseen" in cell.get("class")}
    assert framed == {x.true for x in counted if not x.is_seen}

    for part, title in enumerate(["attribute", "object"]):
        cells = filled(report.page.find(f".//div[@data-confusion='{title}']//table"))
        times = collections.Counter((x.true[part], x.predicted[part]) for x in counted)
        totals = collections.Counter(x.true[part] for x in counted)
        assert {key: (cell.get("title"), cell.text) for key, cell in cells.items()} == {
            key: (f"{n} of {totals[key[0]]}", f"{100 * n / totals[key[0]]:.0f}")
            for key, n in times.items()
        }

    wrong = collections.Counter(x.true + x.predicted for x in counted if x.true != x.predicted)
    rows = report.page.findall(".//table[@class='list mistakes']/tbody/tr")
    assert [wrong[labels_in(row)] for row in rows] == [n for _, n in wrong.most_common(10)]
    for row in rows:
        assert text(row.find("td")) == f"{wrong[labels_in(row)]} of {images[labels_in(row)[:2]]}"


def test_retrieval_shows_the_best_photos(report, counted, trained):
    queries = report.page.findall(".//div[@class='query']")
    pairs = [labels_in(query.find("h4")) for query in queries]
    assert sorted(pairs) == sorted({x.true for x in counted if not x.is_seen})
    predictor = trained.predictor(trained.best_seed_index)
    (posterior,) = predictor.posteriors(trained.held_out("test").features)
    scores = posterior.probabilities[
        :, rows_of(trained.spec.vocabulary.encode(pairs), predictor.pairs)
    ]
    for query, pair, column in zip(queries, pairs, scores.T, strict=True):
        figures = query.findall(".//figure")
        rows = list(map(row_shown, figures))
        # The page ranks by float32 logarithms, so images that nearly tie may swap.
        assert column[rows] == pytest.approx(sorted(column, reverse=True)[:6], abs=1e-5)
        for figure, row in zip(figures, rows, strict=True):
            expected = ("✓", ()) if counted[row].true == pair else ("✗", counted[row].true)
            assert (figure.find("span").text, labels_in(figure)) == expected


def test_the_examples_are_in_the_four_groups(report, counted):
    def kind(x):
        return x.true[0] == x.predicted[0], x.true[1] == x.predicted[1]

    sizes = collections.Counter(map(kind, counted))
    groups = report.page.findall(".//div[@class='kind']")
    expected = [
        ("All right", True, True),
        ("Only attribute wrong", False, True),
        ("Only object wrong", True, False),
        ("More than one wrong", False, False),
    ]
    for group, (title, *wanted) in zip(groups, expected, strict=True):
        size = sizes[tuple(wanted)]
        assert text(group.find("h4")).startswith(f"{title} {size} of {len(counted)}")
        assert len(group.findall(".//figure")) == min(size, 6)
        for figure in group.iterfind(".//figure"):
            shown = counted[row_shown(figure)]
            assert list(kind(shown)) == wanted
            assert labels_in(figure) == shown.true + (() if all(wanted) else shown.predicted)


def test_the_exported_predictions_match_a_count(report, counted):
    for row, x in zip(read_csv(report.predictions), counted, strict=True):
        assert (row["image"], int(row["seed"]), int(row["seen"])) == (x.file, x.seed, x.is_seen)
        assert (row["attribute"], row["object"]) == x.true
        assert (row["predicted_attribute"], row["predicted_object"]) == x.predicted
        assert int(row["correct"]) == (x.true == x.predicted)
        assert float(row["score"]) == pytest.approx(x.score, abs=1e-4)


def test_the_training_plot_is_the_log(findings):
    chart = charts.training_charts([findings])[1]
    (series,) = chart.series
    assert chart.note == "standard.auc"
    for seed, (epochs, scores) in enumerate(series.lines):
        logged = {
            r["epoch"]: r["val"]["standard.auc"] for r in read_log(SAMPLE) if r["seed"] == seed
        }
        assert list(zip(epochs, scores, strict=True)) == list(logged.items())
    assert series.dot[1] == max(max(scores) for _, scores in series.lines)


def test_the_page_stands_alone_and_names_its_sources(report, trained):
    policy = report.page.find(".//meta[@http-equiv]").get("content")
    digest = base64.b64encode(hashlib.sha256(report.page.find(".//style").text.encode()).digest())
    assert policy.startswith(
        f"default-src 'none'; img-src data:; style-src 'sha256-{digest.decode()}';"
    )
    for element in report.page.iter():
        assert "style" not in element.attrib  # The policy would drop it.
        assert re.match("data:|#", element.get("src") or element.get("href") or "#")
    assert len(report.page.findall(".//figure[@class='plot']")) == 8
    assert not notices(report.page)
    assert str(SAMPLES) not in text(report.page)
    for part in report.page.iter("section"):
        source = text(part.find(".//p[@class='source']"))
        assert trained.spec.fingerprints["labels"][:8] in source
        assert "unrecorded weights" in source
    choice = trained.seeds[trained.best_seed_index].best
    assert text(section(report.page, "examples").find(".//p[@class='source']")).startswith(
        f"test split seed {choice.seed}, epoch {choice.epoch} as predict answers, 30 candidates "
        f"bias {trained.predictor(trained.best_seed_index).bias:.4g}"
    )


def test_runs_share_a_table_whatever_their_features_but_not_across_splits(findings, no_drawing):
    def changed(name, gain, **fingerprints):
        seeds = [
            seed | {"standard": seed["standard"] | {"auc": seed["standard"]["auc"] + gain}}
            for seed in findings.results["seeds"]
        ]
        results, fingerprints = (
            findings.results | {"seeds": seeds},
            findings.fingerprints | fingerprints,
        )
        return dataclasses.replace(findings, name=name, results=results, fingerprints=fingerprints)

    runs = [
        findings,
        changed("stranger", 9, labels="0" * 64),
        changed("rival", 5, features="0" * 64),
    ]
    page = parse(render_report(runs, baseline="rival"))
    assert "different splits" in notices(page)
    together, apart = page.findall(".//table[@class='metrics main']")
    best = ".//tr[@data-run]/td[@data-figure='standard.auc'][@class='best']/.."
    assert [row.get("data-run") for row in together.iterfind(best)] == ["rival"]
    features = together.iterfind(".//td[@class='features']")
    assert list(map(text, features)) == ["stored, 4-d (1)", "stored, 4-d (2)"]
    ours, baseline = map(text, together.iterfind(".//td[@data-gain='standard.auc']"))
    assert (ours.split()[0], baseline) == ("\N{MINUS SIGN}5.00", "baseline")
    assert [row.get("data-run") for row in apart.iterfind(".//tr[@data-run]")] == ["stranger"]
    assert not apart.findall(best)
    assert len({path.get("stroke") for path in section(page, "metrics").iter("path")}) == 3

    header, *rows = exports.metric_rows(compare(runs))
    assert [row[0] for row in rows] == ["sample", "rival", "chance", "stranger", "chance"]
    assert {len(row) for row in rows} == {len(header)}
    assert rows[1][header.index("standard.auc.gain")] == pytest.approx(5)


def test_many_runs_do_not_all_get_photos(findings, no_drawing):
    page = parse(render_report([dataclasses.replace(findings, name=str(n)) for n in range(18)]))
    assert len(page.findall(".//table[@class='metrics main']//tr[@data-run]")) == 18
    assert len({path.get("stroke") for path in section(page, "metrics").iter("path")}) == 18
    assert len(section(page, "examples").findall("details")) == 16
    assert "first 16 runs" in notices(page)


def test_photos_are_found_or_said_to_be_missing(trained, findings, report, tmp_path, no_drawing):
    def with_sources(images=None, **data):
        settings = trained.spec.settings
        settings = dataclasses.replace(settings, data=dataclasses.replace(settings.data, **data))
        own = dataclasses.replace(trained.spec, settings=settings, images=images)
        image_folder = find_image_folder(own, findings.outcomes.files, None)
        return dataclasses.replace(findings, image_folder=image_folder)

    assert "photos were not found" in notices(parse(render_report([with_sources(str(tmp_path))])))
    assert with_sources(str(report.folder)).image_folder == as_path(report.folder)
    assert with_sources(root=str(report.folder / "labels.csv")).image_folder == as_path(
        report.folder
    )
    demo = shutil.copytree(report.folder, tmp_path / "cache/hidc_tce_jax/demo-1")
    assert with_sources(demo=True).image_folder == as_path(demo)

    moved = with_sources(root=str(shutil.move(demo, tmp_path / "images").parent))
    gone, cut = (moved.outcomes.files[row] for row in moved.queries[0].best_rows[:2])
    (tmp_path / "images" / gone).unlink()
    (tmp_path / "images" / cut).write_bytes((report.folder / cut).read_bytes()[:50])
    page = parse(render_report([moved]))
    assert "Missing or damaged photos: 2." in notices(page)
    assert {x.get("title") for x in page.iterfind(".//div[@class='photo absent']")} == {gone, cut}


def test_the_old_split_with_one_seed(trained):
    seen, unseen = np.int32([[0, 0], [1, 1]]), np.int32([[0, 1], [1, 0]])
    files = [f"{n}.png" for n in range(40)]
    old = made_up_run(trained, "ab", "xy", seen, unseen, np.tile(unseen, (20, 1)), files, bias=None)
    found = examine(old, "old", "test", None)
    page = parse(render_report([found, dataclasses.replace(found, name="twin")]))
    assert text(page.findall(".//td[@data-gain='hidc.h_mean']")[1]) == "+0.0 (+0.0, +0.0)"
    assert found.measures["hidc.h_mean"][0](np.ones(40, bool)) == found.results["hidc"]["h_mean"]
    right = int((old.held_out("test").features.argmax(axis=1) == np.tile([2, 3], 20)).sum())
    assert text(page.find(".//td[@data-figure='hidc.open']")) == f"{100 * right / 40:.1f}"
    assert text(page.find(".//dd[@data-total='unseen pairs']")).endswith(f"{right} of 40")
    assert page.find(".//td[@data-figure='standard.auc']") is None
    assert "no images of seen pairs" in text(section(page, "curves"))
    assert "no bias" in text(section(page, "combinations"))
    assert not re.search(r"\b(nan|None)\b", text(page.find("body")))


def test_awkward_text_stays_text_and_hits_and_ties_are_right(trained, tmp_path, no_drawing):
    attributes = ["<script>alert(1)</script>", "$x$", "=1+1", "_", "%", '"><img src=x>', "{{ 1 }}"]
    objects = ["猫", "قطة", "बिल्ली", "long " * 40]
    pairs = np.int32(list(np.ndindex(7, 4)))
    is_seen = pairs.sum(axis=1) % 4 > 0
    files = [f'=<b onclick="{n}">%20&amp;.png' for n in range(27)] + ["bad\udcff.png"]
    write_images(tmp_path, files[:14])
    made = made_up_run(
        trained, attributes, objects, pairs[is_seen], pairs[~is_seen], pairs, files, bias=1.0
    )
    found = examine(made, "</title><script>$_^", "test", as_path(tmp_path))
    page = parse(render_report([found]))
    assert {*attributes, *objects} <= set(labels_in(page))
    assert page.find(".//h1/bdi").text == found.name
    assert not [x for x in page.iter() if x.tag == "script" or "onclick" in x.attrib]
    assert all(image.get("src").startswith("data:") for image in page.iter("img"))
    titles = {x.get("title") for x in page.iterfind(".//figure/*[@title]")}
    assert set(files[:14]) & titles
    assert titles <= {*files, "bad\\udcff.png"}

    signs = set()
    for query in page.iterfind(".//div[@class='query']"):
        wanted = made.spec.vocabulary.encode([labels_in(query.find("h4"))])[0].tolist()
        own_file = files[pairs.tolist().index(wanted)].replace("\udcff", "\\udcff")
        for figure in query.iterfind(".//figure"):
            signs.add((figure[0].get("title") == own_file, figure.find("span").text))
    assert signs == {(True, "✓"), (False, "✗")}

    # With a bias of 1, many scores are tied.
    for kind in ("seen", "unseen"):
        shown = text(page.find(f".//dd[@data-total='{kind} pairs']"))
        assert shown.startswith(f"{found.results['deployed'][kind]:.1f}%")

    write_table(as_path(tmp_path / "all.xlsx"), exports.prediction_rows([found]))
    _, *rows = openpyxl.load_workbook(tmp_path / "all.xlsx").active.iter_rows()
    assert {(row[5].value, row[5].data_type) for row in rows} == {(a, "s") for a in attributes}


@pytest.mark.slow
def test_a_vocabulary_the_size_of_mit_states_gives_a_bounded_page(trained, no_drawing):
    random = np.random.RandomState(0)
    pairs = np.int32(np.divmod(random.permutation(115 * 245)[:1962], 245)).T
    names = [f"attribute {n}" for n in range(115)], [f"object {n}" for n in range(245)]
    labels, files = pairs[-1100:], [f"{n}.jpg" for n in range(1100)]
    made = made_up_run(trained, *names, pairs[:1262], pairs[1262:], labels, files, bias=0.5)
    found = examine(made, "large", "test", None)
    content = render_report([found])
    assert len(content) < 500_000
    page = parse(content)
    assert "1,000 of 1,100 pairs" in text(section(page, "combinations"))
    assert len(page.findall(".//div[@class='query']")) == 8
    for part, matrix in enumerate(page.iterfind(".//div[@data-confusion]")):
        both = zip(labels[:, part], found.outcomes.answers.cells[:, part], strict=True)
        wrong = collections.Counter((a, b) for a, b in both if a != b)
        rows = matrix.findall(".//tbody/tr")
        assert len(rows) == 16
        shown = [
            [int(cell.get("title", "0").split()[0]) for cell in row.iterfind("td")] for row in rows
        ]
        assert np.where(np.eye(16), 0, np.array(shown)[:, :16]).max() == max(wrong.values())
        # With the last column, a row has all of its label's images.
        numbers = [names[part].index(*labels_in(row)) for row in rows]
        assert (
            list(map(sum, shown)) == np.bincount(labels[:, part], minlength=245)[numbers].tolist()
        )


def test_the_command_reports_on_a_run_that_is_still_training(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / AWKWARD_NAME)
    manifest = json.loads((folder / "run.json").read_text())
    manifest["config"]["train"]["epochs"] = 50
    (folder / "run.json").write_text(json.dumps(manifest))
    with (folder / "metrics.jsonl").open("a") as log:
        log.write('{"epoch": 4, "seed": 0, "train": {"lo')
    out, err = run("hidc_tce_jax.report", folder, "--split=val", "--table=t.tex", cwd=tmp_path)
    assert out.splitlines() == [str(tmp_path / "report.html"), str(tmp_path / "t.tex")]
    assert "--images" in err
    said = notices(parse((tmp_path / "report.html").read_bytes()))
    assert "after epoch 3 of 50" in said
    assert "optimistic" in said
    assert r"100\%25 \#a{*}b (unfinished) & stored" in (tmp_path / "t.tex").read_text("utf-8")
    assert f"{AWKWARD_NAME} (unfinished)" in err


def test_earlier_output_is_replaced_and_runs_are_told_apart(report, tmp_path, no_drawing):
    old = [shutil.copy(x, tmp_path) for x in (report.folder / "page.html", report.table)]
    twin = shutil.copytree(SAMPLE, tmp_path / "copy" / SAMPLE.name)
    write_report([SAMPLE, twin, f"{twin}/"], old[0], table=old[1])
    names = [row["run"] for row in read_csv(tmp_path / "table.csv")]
    assert names == ["samples/run-1-hidc", "copy/run-1-hidc", "chance"]
    (tmp_path / "released.md").write_text("| run | split | fingerprints | seeds | AUC |\n")
    check_outputs(as_path(old[0]), None, [as_path(tmp_path / "released.md")])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"workdirs": []}, "at least one run"),
        ({"workdirs": [SAMPLE, "nowhere"]}, "nowhere is not a run folder"),
        ({"output": "report.pdf"}, r"must end in \.html"),
        ({"output": "index.html"}, "is not a report"),
        ({"predictions": "labels.csv"}, "holds something else"),
        ({"predictions": "all.tex"}, r"must end in \.csv or \.xlsx"),
        ({"table": "labels.csv"}, "holds something else"),
        ({"table": "a.csv", "predictions": "a.csv"}, "cannot hold both"),
        ({"table": "mine.tex"}, "holds something else"),
        ({"baseline": "run-1-hidk"}, "Did you mean run-1-hidc"),
        ({"images": "nowhere"}, "not a folder of images"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "index.html").write_text("<html>mine</html>")
    (tmp_path / "labels.csv").write_text("image,attribute,object\n")
    (tmp_path / "mine.tex").write_text("Run & Features & Seen")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=message):
        write_report(**{"workdirs": SAMPLE, **changes})
    assert contents(tmp_path) == before


def test_the_plots_hold_no_text_of_the_user(report, trained):
    words = {SAMPLE.name, *trained.spec.vocabulary.attributes, *trained.spec.vocabulary.objects}
    for image in report.page.iterfind(".//figure[@class='plot']/img"):
        svg = base64.b64decode(image.get("src").partition(",")[2]).decode()
        texts = set(re.findall(">([^<]*)</text>", svg))
        assert texts
        assert not texts & words


def test_a_run_on_columns_gets_the_same_parts_and_they_match_a_count(no_drawing):
    found = examine(Run.open(SAMPLES / "run-4-columns"), "columns", "test", None)
    page = parse(render_report([found]))
    parts = [part.get("id") for part in page.iter("section")]
    assert parts == [link.get("href")[1:] for link in page.iterfind(".//nav/a")]
    assert {"combinations", "values", "examples", "suspects"} < set(parts)
    assert not {"curves", "retrieval"} & set(parts)
    assert not re.search(r"\b(nan|None)\b", text(page.find("body")))

    totals = {x.get("data-total"): text(x) for x in page.iterfind(".//dd[@data-total]")}
    expected = {name: column["accuracy"] for name, column in found.results["columns"].items()}
    expected |= {f"{k} combinations": found.results["deployed"][k] for k in ("seen", "unseen")}
    assert {name: total.split("%")[0] for name, total in totals.items()} == {
        name: f"{accuracy:.1f}" for name, accuracy in expected.items()
    }
    listed = page.iterfind(".//details[@class='more every-combination']//tbody/tr")
    images = found.results["images"]
    assert images["partial"]
    assert sum(int(text(row.find("td")).split()[-1]) for row in listed) == (
        images["seen"] + images["unseen"]
    )

    header, *rows = exports.prediction_rows([found])
    rows = [dict(zip(header, row, strict=True)) for row in rows]
    wrong = sorted((row for row in rows if row["correct"] == 0), key=lambda r: -r["probability"])
    assert [labels_in(x) for x in section(page, "suspects").iterfind(".//figure")] == [
        (row["column"], row["label"], row["predicted"]) for row in wrong
    ]
    partial = {row["image"] for row in rows if not row["label"]}
    for name in found.results["columns"]:
        count = sum(r["image"] in partial for r in rows if r["column"] == name and r["label"])
        cell = text(page.find(f".//tr[@data-column='{name}']/td[@data-figure='partial']"))
        assert re.search(r"from (\d+) image", cell)[1] == str(count)
    marks = [row["label"].split(";") for row in rows if row["column"] == "Marks" and row["label"]]
    shown = page.iterfind(".//div[@data-values='Marks']//tbody/tr")
    assert {labels_in(row)[0]: int(text(row.find("td"))) for row in shown} == collections.Counter(
        value for cell in marks for value in cell
    )


def test_each_values_precision_and_recall_match_a_count(report, counted):
    for index, title in enumerate(["attribute", "object"]):
        true = collections.Counter(x.true[index] for x in counted)
        answered = collections.Counter(x.predicted[index] for x in counted)
        both = collections.Counter(
            x.true[index] for x in counted if x.true[index] == x.predicted[index]
        )
        rows = report.page.iterfind(f".//div[@data-values='{title}']//tbody/tr")
        assert {labels_in(row)[0]: list(map(text, row.findall("td")[:3])) for row in rows} == {
            value: [
                str(images),
                f"{100 * both[value] / answered[value]:.1f}" if answered[value] else "\N{EN DASH}",
                f"{100 * both[value] / images:.1f}",
            ]
            for value, images in true.items()
        }


def test_pairs_and_columns_are_not_reported_together(tmp_path):
    with pytest.raises(InputError, match="Report them apart"):
        write_report([SAMPLE, SAMPLES / "run-4-columns"], tmp_path / "page.html")
