import pathlib
import re

import pytest

from hidc_tce_jax import load_config, train_and_evaluate

ROOT = pathlib.Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(not (ROOT / "docs").exists(), reason="the wheel has no docs")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken


def test_the_example_of_a_new_method_learns_unseen_pairs(toy, tmp_path, monkeypatch):
    page = (ROOT / "docs/adding-a-method.md").read_text(encoding="utf-8")
    for name, code in re.findall(r"^`(\S+\.py)`.*\n\n```python\n((?s:.*?))```", page, re.MULTILINE):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    changes = {"data.root": toy, "data.features": toy / "features.npz", "train.batch_size": 64}
    config = load_config(f"{tmp_path}/nearest_config.py:custom", changes | {"train.epochs": 10})
    assert train_and_evaluate(config, tmp_path / "run")["standard"]["auc"] > 50
