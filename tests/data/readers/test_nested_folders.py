"""Folders with a label on each level, and how they are told from folders named as pairs."""

import itertools

import pytest

from feature_extraction import InputError
from hidc_tce_jax.data.readers.root import read_listing
from hidc_tce_jax.data.sources import read_labels
from hidc_tce_jax.settings import DataSettings

from ...support import write_images

STYLES, OBJECTS = ("art_painting", "photo", "sketch"), ("dog", "train", "ice cream")
PAIRS = list(itertools.product(STYLES, OBJECTS))


def listed(root, paths, known=(), **keys):
    for folder in paths:
        (root / folder).mkdir(parents=True, exist_ok=True)
        (root / folder / "1.png").touch()
    return read_listing(DataSettings(root=str(root), **keys), known)


def labels_in(listing):
    return {row.labels for row in listing.rows if not row.fault}


def test_two_levels_give_what_a_table_of_pairs_gives(tmp_path):
    rows = [(f"{a}/{o}/{n}.png", a, o) for a, o in PAIRS for n in range(3)]
    write_images(tmp_path, [row[0] for row in rows])
    (tmp_path / "t.csv").write_text("\n".join(["image,attribute,object", *map(",".join, rows)]))
    folders, table = (
        read_labels(DataSettings(root=str(root)), [], needs_pairs=True).labels
        for root in (tmp_path, tmp_path / "t.csv")
    )
    assert folders.fingerprint() == table.fingerprint()


@pytest.mark.parametrize("form", ["{2}/{0}/{1}", "images/{0}/{2}/{1}", "{0}/{1}/{2}/Images"])
def test_a_level_of_splits_or_of_wrappers_is_no_column(tmp_path, form):
    expected = {(pair, split) for pair in PAIRS for split in ("train", "Test")}
    listing = listed(tmp_path, [form.format(*pair, split) for pair, split in expected])
    assert {(row.labels, row.split) for row in listing.rows} == expected


def test_three_levels_are_three_columns_unless_fewer_are_named(tmp_path):
    triples = list(itertools.product(STYLES, OBJECTS, ["day", "night"]))
    write_images(tmp_path, [f"{'/'.join(triple)}/{n}.png" for triple in triples for n in (1, 2)])
    vocabulary = read_labels(DataSettings(root=str(tmp_path)), []).labels.vocabulary
    assert vocabulary.titles == ("level_1", "level_2", "level_3")
    assert vocabulary.columns[2].values == ("day", "night")
    with pytest.raises(InputError, match="has 3 levels of folders"):
        read_labels(DataSettings(root=str(tmp_path)), [], needs_pairs=True)
    two = listed(tmp_path, ["photo/dog", "photo/dog/a/b"], columns="style,thing")
    assert (two.columns, labels_in(two)) == (("style", "thing"), set(PAIRS))
    assert not any(row.fault for row in two.rows)
    with pytest.raises(InputError, match=r"3 levels .* names 4"):
        listed(tmp_path, [], columns="a,b,c,d", folders="nested")


def test_uneven_depth_is_named_by_folder(tmp_path):
    folders = [*map("/".join, PAIRS), "photo", "sketch/dog/old", "."]
    message = r"lie 2 deep, and 3 do not: \./ has 1, photo/ has 1, sketch/dog/old/ has 1\."
    with pytest.raises(InputError, match=message):
        listed(tmp_path, folders)
    listing = listed(tmp_path, [], skip_bad_rows=True)
    assert labels_in(listing) == set(PAIRS)
    assert sum(bool(row.fault) for row in listing.rows) == 3


def test_folders_that_are_named_as_pairs_stay_pairs_with_a_notice(tmp_path):
    tops = ["wet_dog", "dry_dog", "wet_cat", "misc"]
    listing = listed(tmp_path, [f"{top}/{view}" for top in tops for view in ("front", "back")])
    assert labels_in(listing) == {("wet", "dog"), ("dry", "dog"), ("wet", "cat")}
    assert "data.folders=nested" in listing.notices["guessed_layout"][0]
    assert "guessed_layout" not in listed(tmp_path, [], folders="pairs").notices
    assert ("wet_dog", "front") in labels_in(listed(tmp_path, [], folders="nested"))


def test_a_models_labels_say_how_one_styles_folders_are_meant(tmp_path):
    folders, keys = [f"art_painting/{name}" for name in OBJECTS], {"columns": "attribute,object"}
    assert labels_in(listed(tmp_path, folders, STYLES, **keys)) == set(PAIRS[:3])
    assert labels_in(listed(tmp_path, [], ["art", "wet"], **keys)) == {("art", "painting")}


def test_the_folders_beside_a_table_are_not_taken_for_its_columns(tmp_path):
    assert labels_in(listed(tmp_path, ["a", "b"], columns="colour")) == {("a",), ("b",)}
    (tmp_path / "labels.csv").touch()
    with pytest.raises(InputError, match=r"name the table itself, such as labels\.csv"):
        listed(tmp_path, [], columns="colour")
