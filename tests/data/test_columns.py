"""Tables with any number of label columns, as they come: from their cells to their split."""

import collections
import csv
import json
import random

import numpy as np
import pandas
import pytest

from hidc_tce_jax import InputError
from hidc_tce_jax.data import limits
from hidc_tce_jax.data.labels import BLANK, distinct, kinds_of, rows_of
from hidc_tce_jax.data.sources import read_labels
from hidc_tce_jax.settings import DataSettings

from ..support import run, write_images

TITLES = ["image", "sku", "Colour", "Type", "Closure", "price"]
COLUMNS = {"columns": "Colour,Type,Closure", "separator": ";"}


def make_rows(count, seed=0):
    draw, rows = random.Random(seed), []
    for number in range(count):
        closure = draw.choice(["zip", "lace", "zip;lace", "", "buckle"])
        labels = draw.choice(["red", "blue", "grün", "black"]), draw.choice(["hat", "bag", "007"])
        rows.append([f"p/{number}.png", f"s{number // 2}", *labels, closure, f"-{number}"])
    return rows


ROWS = make_rows(240)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("shop"), [row[0] for row in ROWS])


def write(path, rows, titles=TITLES):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([titles, *rows])
    return path


def audit(shop, rows=ROWS, titles=TITLES, **keys):
    path = write(shop / "table.csv", rows, titles)
    return read_labels(DataSettings(root=str(path), **COLUMNS | keys), [])


def cells(labels):
    columns = labels.vocabulary.columns
    return {
        file: [set(column.words(cell)) for column, cell in zip(columns, ids, strict=True)]
        for file, ids in zip(labels.files(), labels.ids().tolist(), strict=True)
    }


def sides(labels):
    return {file: name for name, split in labels.splits.items() for file in split.files}


def test_blank_cells_keep_their_rows_and_several_values_are_several_labels(shop):
    labels = audit(shop).labels
    assert cells(labels) == {r[0]: [set(cell.split(";")) - {""} for cell in r[2:5]] for r in ROWS}
    assert labels.vocabulary.columns[2].values == ("buckle", "lace", "zip")


@pytest.mark.parametrize(
    "typed",
    ["lace | Zip", "zip;;lace;zip;NA", '["zip", "lace"]', "['lace', 'zip']", "['zip' 'lace']"],
)
def test_several_values_however_they_were_typed(shop, typed):
    rows = [[typed if cell == "zip;lace" else cell or "NA" for cell in row] for row in ROWS]
    rows += [[*row[:4], "zip", ""] for row in ROWS if row[4] == "zip"]  # The commonest spelling.
    found = audit(shop, rows, separator=";|", blank_values="NA").labels
    assert found.fingerprint() == audit(shop).labels.fingerprint()


def test_lists_in_json_and_parquet_need_no_separator_and_ids_no_folder(shop):
    frame = pandas.DataFrame(ROWS, columns=TITLES)
    frame["Closure"] = [cell.split(";") if cell else None for cell in frame["Closure"]]
    frame["Colour"], frame["image"] = frame["Colour"].astype("category"), range(len(frame))
    frame = frame.rename(columns={"image": "id"})
    frame.to_parquet(shop / "t.parquet", row_group_size=50)
    frame.to_json(shop / "t.json", orient="records")
    keys = {"columns": COLUMNS["columns"], "image_column": "id", "images": str(shop)}
    for name in ("t.parquet", "t.json"):
        found = read_labels(DataSettings(root=str(shop / name), **keys), []).labels
        assert found.fingerprint() == audit(shop).labels.fingerprint()
    (shop / "cut.parquet").write_bytes((shop / "t.parquet").read_bytes()[:-20])
    with pytest.raises(InputError, match="damaged Parquet"):
        read_labels(DataSettings(root=str(shop / "cut.parquet"), **keys), [])


def test_without_a_separator_the_audit_points_the_cells_out(shop):
    (notice,) = audit(shop, separator="").findings.notices["several_values"]
    assert notice.startswith("Closure 'zip;lace' (")
    assert notice.endswith("set data.separator")


def test_two_whole_columns_are_the_pairs_that_they_were(shop):
    named = audit(shop, columns="Colour,Type").labels
    old = audit(shop, columns="", attribute_column="Colour", object_column="Type").labels
    assert (named.fingerprint(), named.vocabulary.is_pairs) == (old.fingerprint(), True)
    nested = [[*row[:3], row[2] + row[3], *row[4:]] for row in ROWS]  # These allow no such split.
    assert not audit(shop, nested, columns="Colour,Type").labels.vocabulary.is_pairs


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("Colour,Type,Closure", "takes two columns, an attribute and an object, and .* names 3"),
        ("Type,Closure", "has no Closure, and this method takes one in each of two columns"),
    ],
)
def test_a_pair_method_says_that_it_takes_two_columns(shop, columns, message):
    settings = DataSettings(root=str(write(shop / "table.csv", ROWS)), columns=columns)
    with pytest.raises(InputError, match=message):
        read_labels(settings, [], needs_pairs=True)


@pytest.mark.parametrize(
    ("where", "is_kept"),
    [
        ("colour=RED", lambda row: row[2] == "red"),
        (
            "Colour=red,Colour=blue,Closure!=zip",
            lambda r: r[2] in ("red", "blue") and "zip" not in r[4],
        ),
        ("closure=", lambda row: not row[4]),
        ("price!=-3", lambda row: row[5] != "-3"),
    ],
)
def test_conditions_keep_rows(shop, where, is_kept):
    labels = audit(shop, where=where, columns="Type").labels
    assert set(labels.files()) == {row[0] for row in ROWS if is_kept(row)}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"where": "Colour=blu"}, "no row that meets .* Did you mean blue"),
        ({"where": "Size=3"}, "no column 'Size'"),
        ({"where": "red"}, "A condition is COLUMN=VALUE"),
        ({"columns": "Colour,colour "}, "Colour cannot be two label columns"),
        ({"columns": "Closure", "where": "Closure="}, "no value in Closure"),
        ({"attribute_column": "Colour"}, "Give one or the other"),
        ({"merge_rare": "other"}, "needs data.min_count"),
        ({"columns": ",".join(map(str, range(65)))}, "names 65 columns; the limit is 64"),
    ],
)
def test_a_mistake_is_named(shop, keys, message):
    with pytest.raises(InputError, match=message):
        audit(shop, **keys)


def test_too_many_values_are_refused_before_any_image_is_opened(shop, monkeypatch):
    monkeypatch.setattr(limits, "LABELS", 100)
    with pytest.raises(InputError, match=r"240 of them in price. The limit is 100"):
        audit(shop, [["gone.png", *row[1:]] for row in ROWS], columns="Type,Closure,price")


def test_a_rare_label_trains_or_is_dropped_or_merged(shop):
    rows = [[*ROWS[0][:2], "pink", "hat", "zip;toggle", ""], *ROWS[1:]]
    first = ROWS[0][0]
    for seed in range(8):
        assert sides(audit(shop, rows, split_seed=seed).labels)[first] == "train"
    out, _ = run(
        "hidc_tce_jax.dataset", shop / "table.csv", "--columns=Colour,Closure", "--separator=;"
    )
    assert "Not measurable, with no test image: Colour pink." in out
    assert cells(audit(shop, rows, min_count=2).labels)[first] == [set(), {"hat"}, {"zip"}]
    merged = audit(shop, rows, min_count=2, merge_rare="other")
    assert cells(merged.labels)[first] == [{"other"}, {"hat"}, {"zip", "other"}]
    assert merged.findings.notices["rare_labels"][0] == "Colour 'pink' (1), merged into 'other'"
    assert first not in audit(shop, rows, min_count=2, columns="Colour,Type").labels.files()


def test_a_sample_is_the_same_in_any_order_and_part_of_a_larger_one(shop):
    small = set(audit(shop, sample=50).labels.files())
    assert len(small) == 50
    assert small == set(audit(shop, ROWS[::-1], sample=50).labels.files())
    assert small < set(audit(shop, sample=100).labels.files())


@pytest.mark.parametrize("columns", ["Type", "Colour,Type", "Colour,Type,Closure"])
@pytest.mark.parametrize("holdout", [0.0, 0.3])
def test_the_split_keeps_groups_whole_and_holds_out_combinations(shop, columns, holdout):
    rows = [[row[0], f"{row[2]}{row[3]}{n % 7}", *row[2:]] for n, row in enumerate(ROWS)]
    labels = audit(shop, rows, columns=columns, group_column="sku", holdout=holdout).labels
    side, train = sides(labels), labels.splits["train"]
    places = {(row[1], side[row[0]]) for row in rows if row[0] in side}
    assert len(places) == len(dict(places))
    for name in ("val", "test"):
        kinds = kinds_of(labels.splits[name].labels, train.pairs)
        assert kinds["unseen"].any() == ("," in columns)
        assert kinds["seen"].any() or holdout
    for column, own in zip(labels.vocabulary.columns, train.labels.T, strict=True):
        assert column.counts(own).all()


@pytest.mark.parametrize("keys", [COLUMNS, {"attribute_column": "Colour", "object_column": "Type"}])
def test_a_saved_split_keeps_the_users_columns_and_takes_new_rows(shop, tmp_path, keys):
    flags = [f"--{key}={value}" for key, value in keys.items()]
    table, saved = write(shop / "old.csv", ROWS[:200]), tmp_path / "split.csv"
    out, _ = run("hidc_tce_jax.dataset", table, *flags, f"--output={saved}", "--json")
    frame = pandas.read_csv(saved, dtype=str, keep_default_na=False)
    assert set(TITLES) < set(frame.columns)
    by_name = frame.set_index(frame["image"].str.rpartition("/")[2])
    assert [by_name.loc[row[0][2:], "sku"] for row in ROWS[:200]] == [row[1] for row in ROWS[:200]]
    new = pandas.DataFrame([[str(shop / row[0]), *row[1:]] for row in ROWS[200:]], columns=TITLES)
    pandas.concat([frame, new]).to_csv(saved, index=False)
    side = sides(read_labels(DataSettings(root=str(saved), **keys), []).labels)
    assert (len(side), [side[name] for name in frame["image"]]) == (240, list(frame["split"]))
    counts = {name: split["images"] for name, split in json.loads(out)["splits"].items()}
    assert counts == collections.Counter(frame["split"])


def test_rows_of_many_columns_are_told_apart_by_every_column():
    table = np.random.RandomState(0).randint(BLANK, 50_000, (40, 12)).astype(np.int32)
    table[1:, :-1] = table[0, :-1]
    assert rows_of(table[::-1], table).tolist() == list(range(40))[::-1]
    assert distinct(np.vstack([table, table])).tolist() == sorted(table.tolist())
