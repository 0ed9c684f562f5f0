"""A filled copy differs from its table only in the answers. Each property is seeded."""

import bz2
import csv
import datetime
import decimal
import gzip
import io
import json
import lzma
import random
import re
import stat
import tracemalloc
import zipfile

import openpyxl
import pandas
import polars
import pyarrow
import pyarrow.parquet
import pytest
from etils import epath
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.chart import BarChart, Reference
from openpyxl.comments import Comment
from openpyxl.styles import Font
from openpyxl.worksheet.datavalidation import DataValidation
from openpyxl.worksheet.formula import ArrayFormula

from feature_extraction import InputError
from hidc_tce_jax.data.readers.root import read_listing
from hidc_tce_jax.data.readers.text_files import full_ending
from hidc_tce_jax.reporting.fill import Filler
from hidc_tce_jax.settings import DataSettings

from ..workbooks import parts_of, write_raw_book

TITLES = ["image", "colour", "size"]
ADDED = ["colour_probability", "size_probability"]


def listing_of(path, **keys):
    return read_listing(DataSettings(root=str(path), **{"columns": "colour,size", **keys}))


def fill(path, colour="red", size="4", output=None, **keys):
    """Gives every blank cell the same answer, with a probability of 0.75."""
    listing = listing_of(path, **keys)
    target = output or path.with_name(f"filled{full_ending(epath.Path(path))}")
    filler = Filler(listing.table, epath.Path(target), keys.get("separator", ""))
    for index, answer in enumerate([colour, size]):
        values = [answer] if isinstance(answer, str) else answer
        if blank := [row.number for row in listing.rows if not row.labels[index]]:
            filler.check(index, values)
        filler.fill(index, dict.fromkeys(blank, (values, 0.75)), listing.rows)
    filler.write()
    return target


def random_labels(draw, count=8):
    return [(draw.choice(["red", "blue", None]), draw.choice([4, 5, None])) for _ in range(count)]


@pytest.mark.parametrize("seed", range(24))
def test_a_text_table_keeps_every_other_byte(tmp_path, seed):
    draw = random.Random(seed)
    encoding, mark = [
        *[("utf-8", ""), ("utf-8", "\ufeff"), ("utf-16-le", "\ufeff"), ("utf-16-be", "\ufeff")],
        *[("cp1252", ""), ("cp932", "")],
    ][seed % 6]
    sign, end = draw.choice(",;\t|"), draw.choice(["\n", "\r\n", "\r"])
    notes = ["", " a ", "007", "1.10", "-5", "=A1", "'=A1", f'"a{sign}""b""{end}c"', '12" x', "§"]
    old, new = [mark + "A title", ""], [mark + "A title", ""]
    old.append(sign.join([*TITLES, "note"]))
    new.append(sign.join([*TITLES, "note", *ADDED]))
    for number, (colour, size) in enumerate(random_labels(draw)):
        blank, note = draw.choice(["", " ", '""']), draw.choice(notes)
        cells = [f"{number}.jpg", colour or blank, str(size or blank), note]
        old.append(sign.join(cells if note else cells[: draw.choice([3, 4])]))
        shares = ["" if label else "0.75" for label in (colour, size)]
        new.append(sign.join([cells[0], colour or "red", str(size or 4), note, *shares]))
    last, packer = draw.choice(["", end, end * 2]), draw.choice([None, None, gzip, bz2, lzma])
    content, expected = ((end.join(lines) + last).encode(encoding) for lines in (old, new))
    path = tmp_path / ("t.csv.gz" if packer else "t.txt")
    path.write_bytes(packer.compress(content) if packer else content)
    found = fill(path, encoding=encoding if not mark else "").read_bytes()
    assert (packer.decompress(found) if packer else found) == expected


def test_a_letter_with_two_spellings_keeps_its_own(tmp_path):
    rare = b"\xfa\x54"  # Python would write this sign back as 81 CA.
    (tmp_path / "t.csv").write_bytes(b"image,colour,size,note\n1.jpg,,4," + rare + b"\n")
    found = fill(tmp_path / "t.csv", "赤", encoding="cp932").read_bytes()
    assert found.endswith(b"1.jpg,\x90\xd4,4," + rare + b",0.75,\n")


@pytest.mark.parametrize(
    ("has", "answer", "written"),
    [
        *[("4.0", "4", "4.0"), ("5.0", "4", "4.0"), ("4", "4.0", "4"), ("5", "4.0", "4")],
        *[("-5", "-5", "-5"), ("3", "-5", "-5"), ("+XL", "+XL", "+XL"), ("'+XL", "+XL", "'+XL")],
        *[("S", "+XL", "'+XL"), ("=A1", "=A1", "'=A1"), ("XL", "xl", "XL")],
    ],
)
def test_a_label_is_written_as_its_column_has_it(tmp_path, has, answer, written):
    (tmp_path / "t.csv").write_text(f"image,colour,size\n1.jpg,red,{has}\n2.jpg,red,\n")
    assert fill(tmp_path / "t.csv", size=answer).read_text().endswith(f"red,{written},,0.75\n")


def test_several_values_are_joined_by_their_own_columns_separator(tmp_path):
    (tmp_path / "t.csv").write_text("image,colour,size\n1.jpg,,\n")
    keys = {"separator": "colour=,,size=|"}
    filled = fill(tmp_path / "t.csv", ["Cups, Mugs", "Tea"], ["1,5", "2"], **keys)
    assert listing_of(filled, **keys).rows[0].labels == (r"Cups\, Mugs,Tea", "1,5|2")


@pytest.mark.parametrize("seed", range(18))
def test_json_keeps_every_other_character(tmp_path, seed):
    draw = random.Random(seed)
    others = ["1.10", "1E3", "12345678901234567890.5", r'"\u00e9\/"', '"é"', '{"a":[1, {}]}', "NaN"]
    shape = ["lines", "list", "key"][seed % 3]
    gap, colon = draw.choice(["", " ", "\n\t"][: 2 + (shape != "lines")]), draw.choice([":", " : "])
    old, new = [], []
    for number, (colour, size) in enumerate([("red", 5), *random_labels(draw)]):
        before = {
            "image": f'"{number}.jpg"',
            "x": draw.choice(others),
            "colour": json.dumps(colour),
        }
        after = before | {"colour": json.dumps(colour or "red")}
        if size:
            before["size"] = after["size"] = str(size)
        after |= {} if colour else {ADDED[0]: "0.75"}
        after |= {} if size else {"size": "4", ADDED[1]: "0.75"}
        for records, record in ((old, before), (new, after)):
            records.append("{" + ",".join(f'{gap}"{k}"{colon}{v}' for k, v in record.items()) + "}")
    forms = {
        "lines": "{}\r\n",
        "list": "\ufeff[\n{}\n]",
        "key": '{{"v": 1.0, "data": [{}], "z": []}}',
    }
    between = "\r\n\r\n" if shape == "lines" else " ,\n"
    content, expected = (forms[shape].format(between.join(x)).encode() for x in (old, new))
    (path := tmp_path / ("t.jsonl" if shape == "lines" else "t.json")).write_bytes(content)
    assert fill(path).read_bytes() == expected


@pytest.mark.parametrize("orient", ["columns", "index", "split"])
def test_json_that_has_no_records_is_refused_and_can_be_converted(tmp_path, orient):
    frame = pandas.DataFrame([[f"{n}.jpg", None, 4] for n in range(5)], columns=TITLES)
    frame.to_json(tmp_path / "t.json", orient=orient)
    with pytest.raises(InputError, match=r"is no list of records\. Name an --output .* \.csv"):
        fill(tmp_path / "t.json")
    found = pandas.read_csv(fill(tmp_path / "t.json", output=tmp_path / "t.csv"))
    assert found[TITLES].values.tolist() == [[f"{n}.jpg", "red", 4] for n in range(5)]


def cells_of(path):
    book = openpyxl.load_workbook(path, rich_text=True)
    return {
        (sheet.title, cell.coordinate): (cell.value, cell.number_format, cell.font.b)
        for sheet in book
        for row in sheet.iter_rows()
        for cell in row
        if cell.value is not None
    }


@pytest.mark.parametrize("seed", range(8))
def test_a_workbook_keeps_every_other_cell_and_part(tmp_path, seed):
    draw, book = random.Random(seed), openpyxl.Workbook()
    sheet, other, labels = book.active, book.create_sheet("Sums"), [("red", 5)]
    labels += random_labels(draw)
    sheet.append(TITLES)
    rich = CellRichText("plain ", TextBlock(InlineFont(b=True), "bold"))
    extras = [None, "a note", "=C2*2", 19.99, datetime.datetime(2020, 1, 2), rich, "#N/A", True]
    for number, row in enumerate(labels):
        sheet.append([f"{number}.jpg", *row, draw.choice(extras), "x" if number == 3 else None])
        sheet.cell(number + 2, 2).font = Font(b=number % 2 == 1)
    sheet["H1"].font = Font(b=True)  # A format alone does not use a column.
    sheet["A2"].comment = Comment("A comment", "Someone")
    sheet.add_data_validation(DataValidation(type="list", formula1="Sums!$A$1:$A$2", sqref="B2:B9"))
    other["A1"], chart = "=SUM(Sheet!C:C)", BarChart()
    chart.add_data(Reference(sheet, 3, 2, 3, 9))
    other.add_chart(chart)
    book.save(path := tmp_path / f"t.{['xlsx', 'xlsm', 'XLSX', 'xltx'][seed % 4]}")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("xl/vbaProject.bin", b"\0\1 macros")

    filled = fill(path, "=a&<b>\r_x0041_")
    expected = cells_of(path) | {
        ("Sheet", f"{letter}1"): (title, "General", False)
        for letter, title in zip("FG", ADDED, strict=True)
    }
    for number, (colour, size) in enumerate(labels, start=2):
        if not colour:
            escaped = "=a&<b>_x000D__x0041_"  # openpyxl undoes only the second escape.
            expected["Sheet", f"B{number}"] = escaped, "General", number % 2 == 1
            expected["Sheet", f"F{number}"] = 0.75, "General", False
        if not size:
            expected["Sheet", f"C{number}"] = 4, "General", False
            expected["Sheet", f"G{number}"] = 0.75, "General", False
    assert cells_of(filled) == expected
    assert openpyxl.load_workbook(filled).active.dimensions.startswith("A1:H")
    assert [row.labels[0] for row in listing_of(filled).rows] == [
        colour or "=a&<b>\r_x0041_" for colour, _ in labels
    ]
    before, after = (parts_of(one) for one in (path, filled))
    sheets = (parts.pop("xl/worksheets/sheet1.xml") for parts in (before, after))
    assert len({re.sub(rb"<sheetData>.*</sheetData>", b"", xml, flags=re.S) for xml in sheets}) == 1
    assert list(after.items()) == list(before.items())


def text_row(*texts):
    return "".join(f'<c t="inlineStr"><is><t>{text}</t></is></c>' for text in texts)


@pytest.mark.parametrize("prefix", ["", "x:"])
def test_a_sheet_that_leaves_out_its_cells_places(tmp_path, prefix):
    rows = [text_row(*TITLES), text_row("1.jpg") + "<c/><c><v>5</v></c>", text_row("2.jpg")]
    body = "<sheetData>" + "".join(f'<row spans="1:3">{row}</row>' for row in rows) + "</sheetData>"
    filled = fill(write_raw_book(tmp_path / "t.xlsx", body, prefix=prefix))
    assert list(openpyxl.load_workbook(filled).active.values) == [
        (*TITLES, *ADDED),
        ("1.jpg", "red", 5, 0.75, None),
        ("2.jpg", "red", 4, 0.75, 0.75),
    ]


def test_a_formula_that_shows_nothing_stays_and_the_others_are_worked_out_again(tmp_path, caplog):
    formula = '<c t="str"><f>IF(D2,"red","")</f><v></v></c>'
    rows = [text_row(*TITLES), text_row("1.jpg") + formula, text_row("2.jpg")]
    body = "<sheetData>" + "".join(f"<row>{row}</row>" for row in rows) + "</sheetData>"
    book = openpyxl.load_workbook(filled := fill(write_raw_book(tmp_path / "t.xlsx", body)))
    assert [row[1] for row in book.active.values] == ["colour", '=IF(D2,"red","")', "red"]
    assert b'</sheets><calcPr fullCalcOnLoad="1"/>' in parts_of(filled)["xl/workbook.xml"]
    assert "colour: 1 cells stay blank, since they hold a formula" in caplog.text


def test_merged_cells_stay_merged_and_cost_no_memory(tmp_path):
    book = openpyxl.Workbook()
    for row in [TITLES, *([f"{n}.jpg"] for n in range(4))]:
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    book.active.merge_cells("B4:D4")
    book.active["E2"] = ArrayFormula("E2:F3", "=A2:B3")
    book.create_sheet("Wide").merged_cells.add("A1:T1048576")
    book.save(tmp_path / "t.xlsx")
    tracemalloc.start()
    filled = fill(tmp_path / "t.xlsx")
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert peak < 20e6
    labels = [("red", "4"), ("red", "4"), ("red", ""), ("red", "4")]
    assert [row.labels for row in listing_of(filled).rows] == labels
    assert listing_of(filled).table.header.titles[6:] == ADDED
    xml = parts_of(filled)["xl/worksheets/sheet1.xml"]
    assert b'<mergeCell ref="B2:B3"' in xml
    assert xml.count(b">red<") == 3


def test_a_workbook_as_csv_has_its_values(tmp_path):
    book = openpyxl.Workbook()
    book.active.append([*TITLES, "price", "change", "code", "sum", "error"])
    book.active.append(["1.jpg", None, -5, 19.99, 0.1 + 0.7, 7, "=D2*2", "#N/A", "a note"])
    book.active["D2"].number_format, book.active["F2"].number_format = "0", "000"
    book.save(tmp_path / "t.xlsx")
    filled = fill(tmp_path / "t.xlsx", output=tmp_path / "t.csv")
    header, row = csv.reader(io.StringIO(filled.read_text("utf-8-sig")))
    assert header[8:] == ["", *ADDED]
    assert row == [
        *["1.jpg", "red", "-5", "19.99", "0.7999999999999999", "007", "'=D2*2", "#N/A", "a note"],
        *["0.75", ""],
    ]


def test_what_a_copy_could_not_keep_is_refused(tmp_path):
    body = f"<sheetData><row>{text_row(*TITLES)}</row><row>{text_row('1.jpg')}</row></sheetData>"
    path = write_raw_book(tmp_path / "t.xlsm", body)
    with pytest.raises(InputError, match=r"could not have all .* ends in \.xlsm; or in \.csv"):
        fill(path, output=tmp_path / "t.xlsx")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("_xmlsignatures/sig1.xml", "<Signature/>")
    with pytest.raises(InputError, match=r"digital signature.* ends in \.csv"):
        fill(path)
    (tmp_path / "t.csv").write_bytes(b"image,colour,size\n1.jpg,,4\n")
    with pytest.raises(InputError, match="is in cp1252, which cannot hold the label '赤'"):
        fill(tmp_path / "t.csv", "赤", encoding="cp1252")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["t.csv", "t.xlsm"]


def test_a_private_table_gets_a_private_copy(tmp_path):
    (tmp_path / "t.csv").write_text("image,colour,size\n1.jpg,,4\n")
    (tmp_path / "t.csv").chmod(0o600)
    assert stat.S_IMODE(fill(tmp_path / "t.csv").stat().st_mode) == 0o600


_COLOURS = [pyarrow.string(), pyarrow.large_string(), pyarrow.dictionary("int8", "string")]
_SIZES = [pyarrow.int16(), pyarrow.float32(), pyarrow.decimal128(4, 1), pyarrow.uint64()]


@pytest.mark.parametrize("seed", range(12))
def test_parquet_keeps_its_types_metadata_and_layout(tmp_path, seed):
    draw = random.Random(seed)
    colours, sizes = zip(*random_labels(draw), strict=True)
    moments = [draw.randrange(2**60) for _ in colours]
    columns = {
        "image": [f"{n}.jpg" for n in range(8)],
        "colour": pyarrow.array(colours, _COLOURS[seed % 3]),
        "size": pyarrow.array(sizes, _SIZES[seed % 4]),
        "when": pyarrow.array(moments, pyarrow.timestamp("ns")),
        "price": [decimal.Decimal("19.90")] * 8,
        "box": [{"w": 1, "tags": ["a"]}, None] * 4,
        "blob": [b"\xff\0"] * 8,
    }
    old = pyarrow.table(columns, metadata={"owner": "shop"})
    noted = old.field("size").with_metadata({"unit": "UK"})
    old = old.set_column(2, noted, old["size"])
    codec, group = draw.choice(["zstd", "gzip", "none", "lz4"]), draw.choice([3, 8])
    options = {"compression": codec, "use_deprecated_int96_timestamps": seed % 2 == 1}
    pyarrow.parquet.write_table(old, tmp_path / "t.parquet", row_group_size=group, **options)

    paths = tmp_path / "t.parquet", fill(tmp_path / "t.parquet")
    before, after = map(pyarrow.parquet.read_table, paths)
    assert after.drop_columns(ADDED).schema.equals(before.schema, check_metadata=True)
    assert after.drop_columns([*ADDED, *TITLES[1:]]).equals(before.drop_columns(TITLES[1:]))
    assert after["colour"].to_pylist() == [colour or "red" for colour in colours]
    assert after["size"].to_pylist() == [size or 4 for size in sizes]
    assert after[ADDED[1]].to_pylist() == [None if size else 0.75 for size in sizes]

    def layout(path):
        groups = pyarrow.parquet.read_metadata(path).to_dict()["row_groups"]
        return [
            (group["num_rows"], column["compression"], column["physical_type"])
            for group in groups
            for column in group["columns"][:8]
        ]

    assert layout(paths[1]) == layout(paths[0])


def test_parquet_keeps_its_categories_and_its_index(tmp_path):
    frame = pandas.DataFrame({"image": ["1.jpg", "2.jpg"], "size": [None, None]}, index=[7, 3])
    frame["colour"] = pandas.Categorical([None, "blue"], ["white", "red", "blue"], ordered=True)
    frame["size"] = frame["size"].astype("Float64")  # It has no value, so the type means nothing.
    frame.to_parquet(tmp_path / "t.parquet")
    with pytest.raises(InputError, match="in colour, which cannot hold 'mauve'"):
        fill(tmp_path / "t.parquet", "mauve")
    found = pandas.read_parquet(fill(tmp_path / "t.parquet", size="XL"))
    assert found["colour"].dtype == frame["colour"].dtype
    assert found[TITLES[1:]].to_dict("split") == {
        "index": [7, 3],
        "columns": TITLES[1:],
        "data": [["red", "XL"], ["blue", "XL"]],
    }


def test_parquet_from_polars_keeps_its_enums_and_lists(tmp_path):
    schema = {
        "image": str,
        "colour": polars.Enum(["red", "blue"]),
        "size": polars.List(polars.Int8),
    }
    old = polars.DataFrame([["1.jpg", None, []], ["2.jpg", "blue", [4, 5]]], schema, orient="row")
    old.write_parquet(tmp_path / "t.parquet")
    with pytest.raises(InputError, match="in size, which cannot hold '007'"):
        fill(tmp_path / "t.parquet", size="007")
    new = polars.read_parquet(fill(tmp_path / "t.parquet", size=["3", "4.0"])).drop(ADDED)
    assert new.schema == old.schema
    assert new.rows() == [("1.jpg", "red", [3, 4]), ("2.jpg", "blue", [4, 5])]


def test_class_labels_are_read_by_name_and_filled_by_number(tmp_path):
    colour, size = ({"names": n, "_type": "ClassLabel"} for n in (["blue", "red"], ["S", "M", "L"]))
    features = {"image": {"_type": "Value"}, "colour": colour, "size": {"feature": size}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    columns = {"image": ["1.jpg", "2.jpg"], "colour": [0, -1], "size": [[], [0, 2]]}
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), tmp_path / "t.parquet")
    rows = listing_of(tmp_path / "t.parquet").rows
    assert [row.labels for row in rows] == [("blue", ""), ("", "S\x1fL")]
    with pytest.raises(InputError, match="has class names in colour, which cannot hold 'mauve'"):
        fill(tmp_path / "t.parquet", "mauve")
    new = pyarrow.parquet.read_table(fill(tmp_path / "t.parquet", size="M"))
    assert new.select(TITLES[1:]).to_pydict() == {"colour": [0, 1], "size": [[1], [0, 2]]}
    assert new.schema.metadata[b"huggingface"].decode() == metadata["huggingface"]


def test_an_empty_parquet_column_without_a_title_gets_no_probabilities(tmp_path):
    columns = {"image": ["1.jpg", "2.jpg"], "colour": ["blue", None], "size": [4, 4], "": ["", ""]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "t.parquet")
    assert pyarrow.parquet.read_table(fill(tmp_path / "t.parquet")).to_pydict() == columns | {
        "colour": ["blue", "red"],
        ADDED[0]: [None, 0.75],
        ADDED[1]: [None, None],
    }
