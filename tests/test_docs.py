"""The README and docs/: their links lead somewhere, their figures add up and their examples run."""

import dataclasses
import doctest
import fractions
import inspect
import json
import pathlib
import re
import shlex
import shutil
import sys

import numpy as np
import pytest

import feature_extraction
import hidc_tce_jax
from feature_extraction.common import command
from feature_extraction.recipes import Options
from hidc_tce_jax import evaluate_scores, load_config, train_and_evaluate
from hidc_tce_jax.cli import COMMANDS
from hidc_tce_jax.methods import check_settings
from hidc_tce_jax.training import config_files

from .feature_extraction.backbones.backbone_cases import RECORDED, write_model
from .support import run, write_images, write_toy_benchmark

ROOT = pathlib.Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(not (ROOT / "docs").exists(), reason="the wheel has no docs")

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PUBLIC = {name: getattr(p, name) for p in (hidc_tce_jax, feature_extraction) for name in p.__all__}
# These need a download, a TFDS data set, other hosts, or many minutes.
ONLY_PARSED = re.compile(
    r"hidc-tce (prepare|check|(compare|train) pacs|compare apparel)"
    r"|tfds:|--coordinator|reproduce --ut_zappos"
)
# What each page's examples must leave behind.
WRITTEN = {
    "README.md": ["run/run.json", "report.html", "model/model.json", "runs/best/run.json"],
    "backbones.md": ["store/store.json", "dinov2-store/store.json", "runs/*/run.json"],
    "columns.md": ["run/refit/run.json", "filled.csv", "suspects.html"],
    "comparing.md": ["ablation/table.tex", "ablation/split-1/*/run.json", "again.tex"],
    "data.md": [],
    "development.md": ["mine/nearest.py", "runs/*/run.json"],
    "evaluation.md": ["report.html", "predictions.csv", "metrics.tex"],
    "exporting.md": ["offline/model.json", "model.onnx", "model.stablehlo.json"],
    "finetuning.md": ["runs/tuned/refit/data/tuned/*.npz"],
    "predicting.md": ["run/refit/run.json", "model/model.json", "tags.csv"],
    "results.md": ["runs/recommended/run.json", "runs/sweep-hidc/sweep.json", "docs/results/*.md"],
    "reviewing.md": ["review.html", "catalogue.corrected.csv", "corrected/run.json"],
    "splits.md": ["split.csv"],
    "text.md": ["zero-shot/model.json", "runs/zero-shot/run.json", "hits.html", "more/model.json"],
    "training.md": ["runs/tce/run.json", "runs/margins/sweep.json", "runs/sweep-tce/sweep.json"],
}


def text_of(name):
    return PAGES[name].read_text(encoding="utf-8")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def table(name, corner):
    """The rows of the page's table whose first cell is `corner`, with its header."""
    lines = re.search(rf"^\| {corner} \|.*\n(\|.*\n)+", text_of(name), re.MULTILINE)[0].splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if "---" not in line]


def examples(name):
    """In order: ("python", code), ("sh", a hidc-tce line), and (a file's name, its code)."""
    blocks = r"^(?:`(\S+\.py)`.*\n\n)?```(python|sh|bash)\n((?s:.*?))^```"
    for file, language, code in re.findall(blocks, text_of(name), re.MULTILINE):
        if language == "python":
            yield file or language, code
        else:
            lines = code.replace("\\\n", "").splitlines()
            yield from (("sh", line) for line in lines if "hidc-tce " in line)


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8")


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for name, page in PAGES.items():
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", text_of(name)):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{name}: {link}")
    assert not broken


def test_the_reference_has_every_command_and_public_name():
    commands = {row[0]: row[1] for row in table("reference.md", "Command")[1:]}
    assert commands == {f"`{name}`": f"`{module}`" for name, (module, _) in COMMANDS.items()}
    names = {row[0]: set(re.findall(r"\w+", row[1])) for row in table("reference.md", "Module")[1:]}
    assert names == {f"`{p.__name__}`": set(p.__all__) for p in (hidc_tce_jax, feature_extraction)}


def test_the_auc_that_is_worked_by_hand_is_the_evaluators():
    header, *rows = table("concepts.md", "Image")
    pairs = [title.split()[:2] for title in header[2:-1]]
    seen = np.array(["(seen)" in title for title in header[2:-1]])
    scores = np.array([row[2:-1] for row in rows], float)
    labels = np.array([pairs.index(row[1].split()) for row in rows])
    results = evaluate_scores({"scores": scores, "labels": labels, "pairs": pairs, "seen": seen})
    stated = re.findall(r"`(\w+)\.(\w+)` is \*\*([\d.]+)\*\*", text_of("concepts.md"))
    assert ("exact", "auc") in [figure[:2] for figure in stated]
    for protocol, key, figure in stated:
        assert f"{results[protocol][key]:.1f}" == figure
    for column in list(zip(*table("concepts.md", "Bias"), strict=True))[1:]:
        bias, *accuracies = (float(fractions.Fraction(cell)) for cell in column)
        right = (scores + np.where(seen, 0, bias)[None]).argmax(axis=1) == labels
        assert [right[seen[labels]].mean(), right[~seen[labels]].mean()] == accuracies


def test_the_example_of_a_new_method_learns_unseen_pairs(toy, tmp_path, monkeypatch):
    for kind, code in examples("development.md"):
        if kind.endswith(".py"):
            write(tmp_path / kind, code)
    monkeypatch.syspath_prepend(tmp_path)
    changes = {"data.root": toy, "data.features": toy / "features.npz", "train.batch_size": 64}
    config = load_config(f"{tmp_path}/nearest_config.py:custom", changes | {"train.epochs": 10})
    assert train_and_evaluate(config, tmp_path / "run")["standard"]["auc"] > 50


@pytest.fixture
def workspace(tmp_path, monkeypatch, hub):
    """The files that the examples name. Every hub model is one random SigLIP, and all is tiny."""
    folder = tmp_path / "work"
    pairs = [(a, o) for a in ("suede", "canvas", "satin") for o in ("sandals", "boots", "heels")]
    rows = [(f"photos/{a}_{o}_{n}.jpg", a, o, f"{a}{o}{n}") for a, o in pairs for n in range(6)]
    write_images(folder, ["photo.jpg", *(row[0] for row in rows)])
    write(folder / "labels.csv", "\n".join(["image,attribute,object,sku", *map(",".join, rows)]))
    for name in ("long-tail.csv", "new.csv"):
        shutil.copy(folder / "labels.csv", folder / name)
    closures = ["Zipper", "Buckle;Zipper", "", "Buckle"]
    cells = [f"{','.join(row)},{closures[n % 4]},{2019 + n % 5}" for n, row in enumerate(rows)]
    write(folder / "catalogue.csv", "\n".join(["image,Material,Type,sku,Closure,season", *cells]))
    benchmark = write_toy_benchmark(folder / "ut-zap50k", per_pair=(4, 1, 2))
    with np.load(benchmark / "features.npz") as stored:
        write_images(benchmark / "images", stored["files"].tolist())
    shutil.copy(benchmark / "words.txt", folder / "glove.txt")
    for name in ("scores", "val_scores"):
        arrays = {"labels": [0, 1], "pairs": [[0, 0], [0, 1]], "seen": [True, False]}
        np.savez(folder / f"{name}.npz", scores=np.eye(2), **arrays)
    drawn = shutil.ignore_patterns("README.md", "tables", "figures")
    shutil.copytree(ROOT / "docs/results", folder / "docs/results", ignore=drawn)
    backbone = write_model(tmp_path / "hub model", json.loads(RECORDED.read_text())["siglip"])
    hub.commit({path.name: path.read_bytes() for path in backbone.iterdir()})

    apply, override = Options.apply, config_files.override

    def at_32_pixels(options, usual):
        return apply(dataclasses.replace(options, resolution=32), usual)

    def tiny(config, overrides):
        config = override(config, overrides)
        check_settings(config)  # As written, before anything is replaced.
        changes = {f"model.{key}": 8 for key in config.model if key.endswith("size")}
        changes |= {"train.epochs": 1, "train.batch_size": 64, "num_seeds": 1}
        changes |= {"data.word_vectors": "glove.txt"}
        if config.finetune.rates:
            changes |= {"finetune.rates": "blocks.3=1e-3", "finetune.frozen_epochs": 0}
        return override(config, changes)

    monkeypatch.setattr(Options, "apply", at_32_pixels)
    monkeypatch.setattr(config_files, "override", tiny)
    monkeypatch.chdir(folder)
    return folder


def run_line(line, monkeypatch):
    words = shlex.split(line, comments=True)
    if words[0] == "PYTHONPATH=.":
        monkeypatch.syspath_prepend(pathlib.Path.cwd())
        del words[0]
    assert words[0] == "hidc-tce"
    monkeypatch.delitem(sys.modules, COMMANDS[words[1]][0], raising=False)  # Or runpy warns.
    return run("hidc_tce_jax.cli", *words[1:])[0]


def test_every_page_with_examples_is_run():
    assert {name for name in PAGES if any(examples(name))} == set(WRITTEN)


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITTEN)
def test_a_pages_examples_run_in_order(name, workspace, monkeypatch):
    if name == "evaluation.md":  # It starts from a run.
        hidc_tce_jax.Model().fit("labels.csv", workdir="run")
    if name == "reviewing.md":  # A person has saved a correction, and new.csv has these columns.
        shutil.copy("catalogue.csv", "new.csv")
        settings = '"{""format_version"": 1, ""columns"": ""Closure""}"'
        change = f"4,,photos/suede_sandals_2.jpg,Closure,,Zipper,{settings}"
        write(workspace / "corrections.csv", f"row,product,image,column,old,new,settings\n{change}")
    assert not [pattern for pattern in WRITTEN[name] if any(workspace.glob(pattern))]
    variables = {}
    for kind, code in examples(name):
        if kind == "python":
            exec(compile(code, name, "exec"), variables)
        elif kind != "sh":
            write(workspace / kind, code)
        elif not ONLY_PARSED.search(code):
            assert run_line(code, monkeypatch), code
    assert not [pattern for pattern in WRITTEN[name] if not any(workspace.glob(pattern))]


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_name_has_an_example(name):
    assert doctest.DocTestParser().get_examples(inspect.getdoc(PUBLIC[name]))


@pytest.mark.slow
def test_the_public_names_examples_give_what_they_show(workspace):
    hidc_tce_jax.Model().fit("labels.csv", workdir="run")
    feature_extraction.extract_features("photos", "store")
    runner, report = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
    for name, item in PUBLIC.items():
        text = inspect.getdoc(item)
        runner.run(
            doctest.DocTestParser().get_doctest(text, PUBLIC, name, None, 0), out=report.append
        )
    assert not report, "".join(report)


def test_the_commands_that_cannot_run_here_have_real_flags_and_keys(monkeypatch):
    lines = [code for name in PAGES for kind, code in examples(name) if kind == "sh"]
    lines, started = list(filter(ONLY_PARSED.search, lines)), []
    monkeypatch.setattr(command, "_on_devices", lambda *_: started.append(True))
    for line in lines:
        run_line(line, monkeypatch)
        rest, overrides = command.split_overrides(shlex.split(line, comments=True))
        named = [word.partition("=")[2] for word in rest if word.startswith("--config=")]
        check_settings(load_config(*named or ["recommended"], overrides, has_data=True))
    assert len(started) == len(lines) > 0
