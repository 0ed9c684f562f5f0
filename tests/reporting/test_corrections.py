"""Corrections reach their cells in a copy of the table, or are refused with their cause."""

import csv
import json

import openpyxl
import pandas
import pytest

from hidc_tce_jax import InputError
from hidc_tce_jax.reporting.corrections import apply_corrections

from ..support import SAMPLES, contents, run

SETTINGS = json.dumps({"format_version": 1, "separator": ";", "columns": "colour,marks"})
ROWS = [["a.png", "Red", "dot; bar", 1], ["b.png", "blue", None, 2], ["c.png", "blue", "dot", 3]]
FRAME = pandas.DataFrame(ROWS, columns=["image", "colour", "marks", "stock"])


def save(folder, *changes, settings=SETTINGS, row=""):
    with open(path := folder / "corrections.csv", "w", newline="", encoding="utf-8") as file:
        header = "product", "image", "column", "old", "new", "settings", "row"
        csv.writer(file).writerows([header, *((*change, settings, row) for change in changes)])
    return str(path)


def test_a_released_file_applies_without_flags(tmp_path):
    (tmp_path / "t.csv").write_text("image;colour;marks\nb.png;red;NA\na.png;red;dot\n")
    flag = f"--apply={SAMPLES / 'corrections-1.csv'}"
    printed, _ = run("hidc_tce_jax.review", tmp_path / "t.csv", flag)
    assert printed == f"{tmp_path / 't.corrected.csv'}\n"
    expected = "image;colour;marks\nb.png;red;dot|bar\na.png;'=blue;dot\n"
    assert (tmp_path / "t.corrected.csv").read_text() == expected
    assert "exists" in run("hidc_tce_jax.review", tmp_path / "t.csv", flag, status=1)[1]


@pytest.mark.parametrize(
    ("ending", "kind", "options"),
    [
        ("csv.gz", "csv", {"index": False}),
        ("xlsx", "excel", {"index": False}),
        ("parquet", "parquet", {}),
        ("json", "json", {"orient": "records"}),
    ],
)
def test_the_copy_has_the_tables_format_and_only_the_corrections(tmp_path, ending, kind, options):
    getattr(FRAME, f"to_{kind}")(tmp_path / f"t.{ending}", **options)
    corrections = save(
        tmp_path,
        ("", "c.png", "colour", "blue", "red"),
        ("", "b.png", "marks", "", '["bar", "new"]'),
        ("", "a.png", "marks", '["bar", "dot"]', ""),
        ("", "b.png", "colour", "green", "blue"),  # The table has this already.
    )
    copy = apply_corrections(str(tmp_path / f"t.{ending}"), corrections)
    assert copy.name == f"t.corrected.{ending}"
    assert getattr(pandas, f"read_{kind}")(str(copy)).fillna("").values.tolist() == [
        ["a.png", "Red", "", 1],
        ["b.png", "blue", "bar;new", 2],
        ["c.png", "Red", "dot", 3],
    ]


def test_a_products_correction_goes_where_its_label_stands(tmp_path):
    lines = ["Handle,Title,Type,Image Src", "hat,Hat,{},a.png", "hat,,,b.png", "cap,Cap,bag,b.png"]
    (tmp_path / "t.csv").write_text("\n".join(lines).format("bag"))
    settings = json.dumps({"format_version": 1, "columns": "Type"})
    change, other = ("hat", "b.png", "Type", "bag", "hat"), ("hat", "a.png", "Type", "bag", "cup")
    with pytest.raises(InputError, match="row 3, Type: row 2 gives the same cell another value"):
        apply_corrections(str(tmp_path / "t.csv"), save(tmp_path, change, other, settings=settings))
    copy = apply_corrections(str(tmp_path / "t.csv"), save(tmp_path, change, settings=settings))
    assert copy.read_text() == "\n".join(lines).format("hat")


def test_a_repeated_photo_is_corrected_in_each_row_and_loses_its_probability(tmp_path):
    lines = "image,colour,marks,colour_probability\na.png,{0},,{1}\na.png,{0},,{1}\n"
    (tmp_path / "t.csv").write_text(lines.format("red", 0.9))
    corrections = save(tmp_path, ("", "a.png", "colour", "red", "blue"))
    copy = apply_corrections(str(tmp_path / "t.csv"), corrections)
    assert list(csv.reader(copy.read_text().splitlines()))[1:] == [["a.png", "blue", "", ""]] * 2


def test_a_blank_of_a_repeated_photo_is_filled_in_its_own_row(tmp_path):
    (table := tmp_path / "t.csv").write_text("image,colour,marks\nsoon.png,,\nsoon.png,,\n")
    change = "", "soon.png", "colour", "", "red"
    with pytest.raises(InputError, match=r"several rows have the photo .*, and row 4 does not"):
        apply_corrections(str(table), save(tmp_path, change, row=4))
    copy = apply_corrections(str(table), save(tmp_path, change, row=3))
    assert copy.read_text() == "image,colour,marks\nsoon.png,,\nsoon.png,red,\n"


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (("", "z.png", "colour", "red", "blue"), SETTINGS, "row 3, colour: .* no photo z.png"),
        (("p", "a.png", "colour", "red", "blue"), SETTINGS, "no product p with the photo a.png"),
        (("", "a.png", "colour", "pink", "blue"), SETTINGS, "row 2 has 'Red' now, not 'pink'"),
        (("", "c.png", "marks", "", "bar"), SETTINGS, "row 4 has 'dot' now, not a blank"),
        (("", "a.png", "stock", "1", "2"), SETTINGS, "no such column"),
        (("", "a.png", "marks", "[dot", ""), SETTINGS, "row 3 cannot be read: .*JSON list"),
        ((), SETTINGS.replace("1", "2"), "a newer release"),
        ((), SETTINGS.replace("separator", "images"), "not as the page saved them"),
        ((), SETTINGS[:-1], "not as the page saved them"),
        ((), SETTINGS.replace("marks", "size"), "has no column 'size'"),
    ],
)
def test_a_correction_that_does_not_fit_stops_all(tmp_path, change, settings, message):
    FRAME.to_csv(tmp_path / "t.csv", index=False)
    changes = filter(None, [("", "b.png", "colour", "blue", "red"), change])
    corrections, before = save(tmp_path, *changes, settings=settings), contents(tmp_path)
    with pytest.raises(InputError, match=message):
        apply_corrections(str(tmp_path / "t.csv"), corrections)
    assert contents(tmp_path) == before


def test_a_merged_cell_is_not_changed_for_one_of_its_rows(tmp_path):
    FRAME.to_excel(table := tmp_path / "t.xlsx", index=False)
    book = openpyxl.load_workbook(table)
    book.active.merge_cells("B3:B4")
    book.save(table)
    with pytest.raises(InputError, match="formulas or merged cells"):
        apply_corrections(str(table), save(tmp_path, ("", "b.png", "colour", "blue", "red")))
    assert not (tmp_path / "t.corrected.xlsx").exists()
