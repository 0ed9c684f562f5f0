"""A file means what its format says, or the message names why that is unclear."""

import bz2
import gzip
import lzma
import zipfile

import numpy as np
import openpyxl
import pandas
import polars
import pytest
from etils import epath

from feature_extraction import InputError
from hidc_tce_jax.data import limits
from hidc_tce_jax.data.audit.cells import CellReader
from hidc_tce_jax.data.audit.image_files import find_paths
from hidc_tce_jax.data.names import find_similar, fold, merge_spellings
from hidc_tce_jax.data.readers.dataframe import memory_table
from hidc_tce_jax.data.readers.root import read_listing
from hidc_tce_jax.data.readers.table import list_table
from hidc_tce_jax.settings import DataSettings

from ...support import write_images
from ...workbooks import write_raw_book
from .test_table import HEADER, ROWS, as_text, cells, read


@pytest.mark.parametrize("sign", ["\t", ","])
@pytest.mark.parametrize(("ending", "last"), [(".jpg", 1), ("", 1), (".jpg", 3)])
@pytest.mark.parametrize("below", [1, 17])
def test_two_stray_quotes_do_not_swallow_the_rows_between(tmp_path, sign, ending, last, below):
    rows = [[f"{n}{ending}", "A title", "red", "hat"] for n in range(20)]
    rows[1][1] = '"Big sale'
    rows[1 + below][last] += ' 12"'
    text = "\n".join(map(sign.join, [["image", "title", "attribute", "object"], *rows]))
    with pytest.raises(InputError, match=f"row 3: a cell starts with a quote .* row {3 + below},"):
        read(tmp_path / "l.txt", text)


def test_a_description_may_have_lines_with_commas_and_names_of_photos(tmp_path):
    texts = ["Soft, warm, light, dry\nRed, blue", "a.jpg, b.jpg\nc.jpg, d.jpg", "One,\n\ntwo"]
    rows = [[*row, text] for row, text in zip(ROWS, texts, strict=True)]
    assert cells(read(tmp_path / "l.csv", as_text([[*HEADER, "text"], *rows]))) == ROWS


@pytest.mark.parametrize(("ending", "packer"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_packed_table_is_the_same_table(tmp_path, monkeypatch, ending, packer):
    content = packer.compress(as_text([HEADER, *ROWS * 200]).encode("utf-16"))
    assert cells(read(tmp_path / f"l.csv.{ending}", content)) == ROWS * 200
    pandas.DataFrame(ROWS, columns=HEADER).to_json(
        tmp_path / f"l.jsonl.{ending}", orient="records", lines=True
    )
    assert cells(read(tmp_path / f"l.jsonl.{ending}")) == ROWS
    with pytest.raises(InputError, match="is damaged"):
        read(tmp_path / f"cut.csv.{ending}", content[:-9])
    monkeypatch.setattr(limits, "TABLE_BYTES", 2 * len(content))
    with pytest.raises(InputError, match="the limit is"):
        read(tmp_path / f"l.csv.{ending}")


@pytest.mark.parametrize(
    ("member", "message"), [("l.csv", "a zip archive"), ("content.xml", "an OpenDocument")]
)
def test_another_kind_of_archive_is_named(tmp_path, member, message):
    with zipfile.ZipFile(tmp_path / "l.zip", "w") as archive:
        archive.writestr(member, "image")
    with pytest.raises(InputError, match=message):
        read(tmp_path / "l.zip")


def test_a_workbooks_escapes_are_undone(tmp_path):
    strings = [*HEADER, "a_x005F_x0041_.jpg", "red_x000D_", "_xD83D__xDC52_ x005F_"]
    rows = ("".join(f'<c t="s"><v>{n}</v></c>' for n in range(at, at + 3)) for at in (0, 3))
    body = "<sheetData>" + "".join(f"<row>{row}</row>" for row in rows) + "</sheetData>"
    path = write_raw_book(tmp_path / "l.xlsx", body, strings)
    assert cells(read(path)) == [["a_x0041_.jpg", "red", "👒 x005F_"]]


def test_a_workbooks_format_rounds_no_label_and_a_formula_needs_its_result(tmp_path):
    book = openpyxl.Workbook()
    for row in [HEADER, ["1.jpg", 7.5, 7.5, "=B2"], ["2.jpg", "=B2", 8], ["=A2", "=B2", "=C2"]]:
        book.active.append(row)
    book.active["B2"].number_format, book.active["C2"].number_format = "0", "0.00"
    book.save(tmp_path / "l.xlsx")
    first, *others = read(tmp_path / "l.xlsx")
    assert (first.labels, first.fault) == (("7.5", "7.50"), "")
    assert ["formula without a saved result" in row.fault for row in others] == [True, True]


def test_a_number_has_one_label(tmp_path):
    sizes = {
        "image": ["1", "2", "3"],
        "attribute": [4, None, 6.1],
        "object": np.float32([6.1, 4, 0.5]),
    }
    pandas.DataFrame(sizes).to_parquet(tmp_path / "l.parquet")
    frames, settings = (
        [pandas.DataFrame(sizes), polars.read_parquet(tmp_path / "l.parquet")],
        DataSettings(),
    )
    listings = [list_table(memory_table(frame, None, settings), settings) for frame in frames]
    listings.append(read_listing(DataSettings(root=str(tmp_path / "l.parquet"))))
    for listing in listings:
        assert [row.labels for row in listing.rows] == [("4", "6.1"), ("", "4"), ("6.1", "0.5")]
    assert merge_spellings(["4", "4.0", "4", "-4.00"], "sizes") == {
        "4": "4",
        "4.0": "4",
        "-4.00": "-4.00",
    }
    assert len(set(map(fold, ["1", "1.000", "001", "1.1", "1.10", "10"]))) == 6


def test_numbers_do_not_look_alike_for_their_sign_or_point():
    labels = ["-1", "1", "15", "1.5", "1,5", "1.50", "t-shirt", "tshirt"]
    assert find_similar(labels) == [["1,5", "1.5", "1.50"], ["t-shirt", "tshirt"]]


def test_a_table_parted_by_spaces_is_named_as_such(tmp_path):
    text = "202599\nBald Young\n000001.jpg -1  1\n000002.jpg  1 -1\n"
    with pytest.raises(InputError, match=r"spaces do not part them\. Save it as CSV, with a title"):
        read(tmp_path / "list_attr_celeba.txt", text, columns="Bald,Young")


@pytest.mark.parametrize(
    ("separator", "cell", "values"),
    [
        (",", r"Cups\, Mugs & Jugs, Tea", ["Cups, Mugs & Jugs", "Tea"]),
        (",", '["Cups, Mugs", "Tea"]', ["Cups, Mugs", "Tea"]),
        (";", r"a\b;c\,d", [r"a\b", r"c\,d"]),
        ("Product Tags=,,Size=|", "a,b|c", ["a", "b|c"]),
        ("Size=|,product_tags=,;", "a,b;c", ["a", "b", "c"]),
        ("Size=,", "a,b", ["a,b"]),
        ("=;", "a=b;c", ["a", "b", "c"]),
    ],
)
def test_a_cell_is_parted_by_its_columns_separator(separator, cell, values):
    assert CellReader("Product Tags", DataSettings(separator=separator)).values(cell) == values


def test_a_separator_for_a_column_that_is_not_there_is_named(tmp_path):
    (tmp_path / "l.csv").write_text(as_text([HEADER, *ROWS]))
    listing = read_listing(DataSettings(root=str(tmp_path / "l.csv"), separator="Object=;,Tgas=;"))
    assert listing.notices["unused_settings"] == ["data.separator, for Tgas, which is no column"]


def test_another_machines_path_is_found_by_its_end_unless_that_is_unclear(tmp_path):
    names = ["ab12-p0.jpg", "a b.jpg", "3/c.jpg", "4/c.jpg", "blue/1.jpg", "twice.jpg", "1000.jpg"]
    folder = epath.Path(write_images(tmp_path, names))
    found = {
        "/data/upload/3/ab12-p0.jpg": "ab12-p0.jpg",
        "https://shop.example/files/a%20b.jpg?v=2": "a b.jpg",
        "C:\\photos\\3\\c.jpg": "3/c.jpg",
        "/data/local-files/?d=set/4/c.jpg": "4/c.jpg",
        "1000.0": "1000.jpg",
    }
    lost = ["red/1.jpg", "/one/twice.jpg", "/two/twice.jpg", "/data/c.jpg"]
    assert find_paths(folder, [*found, *lost], True) == found | {path: path for path in lost}
    assert find_paths(folder, ["/data/ab12-p0.jpg"], False) == {
        "/data/ab12-p0.jpg": "/data/ab12-p0.jpg"
    }


def test_japanese_labels_are_guessed_or_named_by_the_user(tmp_path):
    rows = [
        [f"{n}.jpg", a, o]
        for n, (a, o) in enumerate(zip("赤青緑", ["帽子", "靴", "鞄"], strict=True))
    ]
    assert cells(read(tmp_path / "l.csv", as_text([HEADER, *rows]).encode("cp932"))) == rows
    few = [[image, a, "hat"] for image, a, _ in rows]
    content = as_text([HEADER, *few]).encode("cp932")
    assert cells(read(tmp_path / "l.csv", content, encoding="shift_jis")) == few
    (notice,) = read_listing(DataSettings(root=str(tmp_path / "l.csv"))).notices["guessed_encoding"]
    assert "If wrong, set data.encoding" in notice
