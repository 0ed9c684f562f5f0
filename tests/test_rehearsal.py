"""The rehearsal, on a tiny benchmark with names as awkward as those of MIT-States."""

import collections
import csv
import io
import json
import zipfile

import numpy as np
import pytest
from etils import epath
from PIL import Image

from hidc_tce_jax import InputError
from hidc_tce_jax.data.download.downloads import Sources, gather
from hidc_tce_jax.data.readers.benchmark import read_benchmark

from .support import run, write_toy_benchmark

archives = pytest.importorskip("benchmarks.rehearsal.archives", reason="needs the checkout")

NAMES = ["a%20b+c,d", "?u=x%3A%2F*&y|z", "C:%5C(1)[2]", "-it's$;.", "n" * 226]


@pytest.fixture
def lists(tmp_path):
    folder = write_toy_benchmark(tmp_path / "lists", per_pair=(2, 1, 2))
    pairs = {row.labels for row in read_benchmark(epath.Path(folder), "old").rows}
    lines = (f"{a}_{o}/{name}.jpg\n" for a, o in sorted(pairs) for name in NAMES)
    (folder / "files.txt").write_text("".join(lines))
    (folder / "metadata.t7").unlink()
    return folder


def unpacked(name, split, mirror):
    folder = epath.Path(mirror / split)
    gather(name, split, Sources(str(mirror)), folder / "downloads", folder)
    listing = read_benchmark(folder, split)
    assert all((listing.images / row.image).exists() for row in listing.rows)
    return listing


@pytest.mark.parametrize(
    ("split", "sizes"),
    [("natural", {"train": 45, "val": 40, "test": 40}), ("old", {"train": 75, "test": 50})],
)
def test_the_archives_hold_every_name_in_both_splits(lists, tmp_path, split, sizes):
    archives.write_mit_states(epath.Path(lists), tmp_path, 9)
    rows = unpacked("mit_states", split, tmp_path).rows
    assert sorted(row.image for row in rows) == sorted((lists / "files.txt").read_text().split())
    assert collections.Counter(row.split for row in rows) == sizes
    with zipfile.ZipFile(tmp_path / "release_dataset.zip") as zipped:
        assert f"release_dataset/images/dry bag/{NAMES[0]}.jpg" in zipped.namelist()


def test_a_name_outside_the_listed_pairs_is_refused(lists, tmp_path):
    (lists / "files.txt").write_text("dry_bag/1.jpg\n\ndry bag/2.jpg\n", encoding="utf-16")
    with pytest.raises(InputError, match=r"no listed pair: dry bag\.$"):
        archives.write_mit_states(epath.Path(lists), tmp_path, 9)


def test_cgqas_archive_keeps_the_metadatas_split(lists, tmp_path):
    archives.write_cgqa(epath.Path(lists), tmp_path, 9)
    assert (
        unpacked("cgqa", "natural", tmp_path).rows == read_benchmark(epath.Path(lists), "auto").rows
    )


def test_pictures_are_the_more_alike_the_more_words_they_share():
    def pixels(*words):
        content = archives.draw(dict(zip(("attr", "obj", "image"), words, strict=True)), 24)
        return np.asarray(Image.open(io.BytesIO(content)), float)

    def distance(attribute, object_):
        pairs = ((pixels("a", "o", f"{n}"), pixels(attribute, object_, f"-{n}")) for n in range(9))
        return np.mean([np.square(first - second) for first, second in pairs])

    assert 0 < distance("a", "o") < distance("b", "o") < distance("b", "p")


@pytest.mark.slow
def test_it_goes_from_archives_to_tables_and_resumes(lists, tmp_path, random_weights):
    output = tmp_path / "out"
    command = "benchmarks.rehearsal", "mit_states", f"--lists={lists}", f"--output={output}"
    command += "--methods=visprod_mlp", f"--weights={random_weights}"
    table, _ = run(*command, "--resolution=32", LC_ALL="C.UTF-8")
    (row,) = (line for line in table.splitlines() if line.startswith("| visprod"))
    assert float(row.split("|")[2]) > 0
    assert "≈" not in row
    results = json.loads(
        json.loads((output / "steps/evaluate-visprod_mlp.json").read_text())["printed"]
    )
    assert results["candidate_sets"]["open_world"] == 30
    assert "| trial |" in (output / "tables/trial/README.md").read_text(encoding="utf-8")
    predictions = (output / "predictions.csv").read_text(encoding="utf-8-sig")
    images = {row["image"] for row in csv.DictReader(predictions.splitlines())}
    assert {name.partition("/")[2] for name in images} == {f"{name}.jpg" for name in NAMES}
    assert (output / "report.html").exists()

    assert run(*command, "--resolution=32") == (table, "")
    assert (
        "Name another --output" in run(*command, "--resolution=64", status=1, LC_ALL="C.UTF-8")[1]
    )
