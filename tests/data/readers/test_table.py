import csv
import io
import json
import time
import tracemalloc

import openpyxl
import pytest
from etils import epath
from hypothesis import given, settings
from hypothesis import strategies as st

from feature_extraction import InputError
from hidc_tce_jax.data import limits
from hidc_tce_jax.data.readers.table import read_table
from hidc_tce_jax.data.sources import read_labels
from hidc_tce_jax.reporting.tables import write_table
from hidc_tce_jax.settings import DataSettings

HEADER = ["image", "attribute", "object"]
ROWS = [["a/1.jpg", "usé", "NA"], ["a/2.jpg", "None", "007"], ["b 3.jpg", 'red, "dark"', "x;y"]]
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def as_text(rows, delimiter=",", newline="\n"):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator=newline).writerows(rows)
    return buffer.getvalue()


def read(path, content=None, **keys):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(epath.Path(path), DataSettings(**keys)).rows


def cells(rows):
    return [[row.image, *row.labels] for row in rows]


def write_book(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_table_however_it_was_saved(tmp_path, encoding):
    for delimiter, newline in zip(",;\t|", ["\n", "\r\n", "\r", "\r\n"], strict=True):
        above = [[f"sep={delimiter}"], ["Spring catalogue, by image; draft"], [], ["", "", ""]]
        header = ["Id", " File Name ", "ATTR", "Object", ""]
        first, *rest = ([n, f" {image} ", a, o, ""] for n, (image, a, o) in enumerate(ROWS))
        text = as_text([*above, header, first, [], [""] * 5, header, *rest], delimiter, newline)
        rows = read(tmp_path / "labels.csv", text.encode(encoding))
        assert cells(rows) == ROWS
        assert [row.number for row in rows] == [6, 10, 11]


def test_a_workbook_gives_what_its_cells_show(tmp_path):
    rows = [["Title"], [], HEADER, *ROWS, ["4.jpg", 7, 12.0], ["5.jpg", True, "#N/A"]]
    book = write_book(tmp_path / "l.xlsx", Notes=[["Read me"]], Labels=rows)
    book["Labels"]["B7"].number_format = "000"
    book.save(tmp_path / "l.xlsx")
    assert cells(read(tmp_path / "l.xlsx")) == [
        *ROWS,
        ["4.jpg", "007", "12"],
        ["5.jpg", "TRUE", ""],
    ]


def test_one_of_several_sheets_must_be_chosen(tmp_path):
    write_book(tmp_path / "l.xlsx", Old=[HEADER, ROWS[0]], New=[HEADER, ROWS[1]])
    with pytest.raises(InputError, match=r"sheet Old, sheet New\. Choose one with data\.sheet"):
        read(tmp_path / "l.xlsx")
    assert cells(read(tmp_path / "l.xlsx", sheet="new")) == [ROWS[1]]


def test_json_values_stay_as_they_were_written(tmp_path):
    lines = [
        '{"image": "1.jpg", "attr": 1.50, "obj": ["dog"], "size": {"w": 1}}',
        '{"Image": "2.jpg", "attr": null, "obj": "NA", "split": "test"}',
    ]
    expected = [("1.jpg", "1.50", "dog", ""), ("2.jpg", "", "NA", "test")]
    for name, text in {"l.jsonl": "\r\n\n".join(lines), "l.json": f"[{','.join(lines)}]"}.items():
        assert [
            (row.image, *row.labels, row.split) for row in read(tmp_path / name, text)
        ] == expected


def test_columns_are_mapped_by_name(tmp_path):
    text = "Bild;Material;Art;Object;Set;SKU-Nr.\n1.jpg;Wolle;Schal;x;Herbst;77\n"
    keys = {"image_column": "bild", "attribute_column": "Material", "object_column": "Art"}
    (row,) = read(tmp_path / "l.csv", text, **keys, split_column="none", group_column="sku nr")
    assert row[:4] == ("1.jpg", ("Wolle", "Schal"), "", "77")


def test_a_cell_may_span_lines_and_a_shifted_row_is_marked(tmp_path):
    text = 'image,text,attr,obj\n1.jpg,"two\nlines",a,b\n2.jpg,"5" heel,a,b\n3.jpg,x, y,a,b\n'
    found = [(row.number, row.labels[0], bool(row.fault)) for row in read(tmp_path / "l.csv", text)]
    assert found == [(2, "a", False), (4, "a", False), (5, "y", True)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("l.csv", "", "is empty"),
        ("l.csv", "image,attr,obj\n", "a header and no rows"),
        (
            "l.csv",
            "image;colour;kind\n1.jpg;a;b",
            "attribute or object; it has: image, colour, kind",
        ),
        ("l.csv", "photo,file,attr,obj\n1,2,a,b", "could be the image: photo, file"),
        ("l.csv", 'image,attr,obj,n\n1.jpg,a,b,"5\n2.jpg,a,b,\n', "row 2: a quote is not closed"),
        ("l.csv", 'image,attr,obj,n\n1,a,b,"5\n2,a,b,\n3,a,b,"6 cm\n', "row 2: a quote is not"),
        ("l.jsonl", '{"image": "1"}\n{"image": ', "line 2 is not JSON"),
        ("l.jsonl", '"image"', "row 1: expected a record"),
        ("l.json", '{\n"image": "1"\n}\n{\n}', "line 4 is not JSON: a second value begins"),
        ("l.json", '[["image", "attr", "obj"], ["1", "a"]]', "row 1: .* a value for each column"),
        ("l.json", "[" * 10**5, "not JSON"),
        ("l.xls", b"\xd0\xcf\x11\xe0\xa1\xb1", "Save it as CSV or xlsx"),
        ("l.xlsx", b"PK\x03\x04 cut short", "damaged or not an xlsx"),
    ],
    ids=range(13),
)
def test_a_table_that_cannot_be_read_says_why(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, content)


@pytest.mark.parametrize(("limit", "most"), [("TABLE_ROWS", 2), ("TABLE_BYTES", 50)])
def test_a_table_past_a_limit_is_refused(tmp_path, monkeypatch, limit, most):
    monkeypatch.setattr(limits, limit, most)
    with pytest.raises(InputError, match=f"limit (of|is) {most}"):
        read(tmp_path / "l.csv", as_text([HEADER, *ROWS]))


def test_a_workbook_is_measured_unpacked(tmp_path, monkeypatch):
    write_book(tmp_path / "l.xlsx", Labels=[HEADER, *[ROWS[0]] * 500])
    monkeypatch.setattr(limits, "TABLE_BYTES", 2 * (tmp_path / "l.xlsx").stat().st_size)
    with pytest.raises(InputError, match="the limit is"):
        read(tmp_path / "l.xlsx")


_SIGNS = st.sampled_from(list("aZ7 é靴'\",;|\t=+-@\\#"))
_CELLS = st.text(_SIGNS, min_size=1, max_size=6).map(str.strip).filter(bool)
_TABLES = st.lists(st.lists(_CELLS, min_size=3, max_size=3), min_size=1, max_size=4)


@SEEDED
@given(_TABLES, st.sampled_from(",;\t"), st.sampled_from(["utf-8-sig", "utf-16"]))
def test_any_text_is_read_back(scratch, rows, delimiter, encoding):
    rows = [[f"x{cell}" for cell in row] for row in rows]  # A leading apostrophe is a guard.
    assert (
        cells(read(scratch / "l.txt", as_text([HEADER, *rows], delimiter).encode(encoding))) == rows
    )
    lines = (json.dumps(dict(zip(HEADER, row, strict=True))) for row in rows)
    assert cells(read(scratch / "l.jsonl", "\n".join(lines))) == rows


@settings(SEEDED, max_examples=25)
@given(_TABLES, st.sampled_from(["l.csv", "l.xlsx"]))
def test_our_own_exports_are_read_back(scratch, rows, name):
    write_table(epath.Path(scratch / name), [HEADER, *rows])
    assert cells(read(scratch / name)) == rows


@settings(SEEDED, max_examples=150)
@given(
    st.sampled_from(["csv", "jsonl", "xlsx"]), st.floats(0, 1), st.binary(max_size=3), st.booleans()
)
def test_a_damaged_table_gives_rows_or_a_clean_error(scratch, ending, place, noise, is_cut):
    whole = scratch / f"whole.{ending}"
    if not whole.exists() and ending == "jsonl":
        whole.write_text("\n".join(json.dumps(dict(zip(HEADER, r, strict=True))) for r in ROWS))
    elif not whole.exists():
        write_table(epath.Path(whole), [HEADER, *ROWS])
    content = whole.read_bytes()
    at = int(place * len(content))
    try:
        rows = read(
            scratch / f"bad.{ending}", content[:at] + noise + content[at + 1 :] * (not is_cut)
        )
    except InputError as error:
        rows = str(error)
    assert f"bad.{ending}" in rows or 1 <= len(rows) <= len(ROWS) + 1


def test_time_and_memory_are_linear_in_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("hidc_tce_jax.data.sources._bad_images", lambda *_: {})

    def cost(count):
        rows = ([f"{n}.jpg", f"a{n % 7}", f"o{n % 5}", n // 3] for n in range(count))
        (tmp_path / "l.csv").write_text(as_text([[*HEADER, "group"], *rows]))
        tracemalloc.start()
        start = time.process_time()
        labels = read_labels(DataSettings(root=str(tmp_path / "l.csv")), []).labels
        spent = time.process_time() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(labels.files()) == count
        return spent

    (small_time, small_memory), (time_, memory) = cost(300), cost(3000)
    assert time_ < 25 * small_time
    assert memory < 15 * small_memory


WORDS = {
    "cp1251": ("красный синий жёлтый", "шляпа платье туфли"),
    "shift_jis": ("赤 青 黄色", "帽子 靴 シャツ"),
    "gbk": ("红色 蓝色 黄色", "帽子 鞋子 衬衫"),
    "cp1252": ("doré usé crème", "écharpe béret veste"),
}
# Each of these alone is also a word in Windows-1250.
FEW_ACCENTS = [("cp1252", (word, "hat")) for word in ("suède", "naïve", "piña", "blå", "5½")]


@pytest.mark.parametrize(("encoding", "words"), [*WORDS.items(), *FEW_ACCENTS])
def test_an_encoding_is_guessed_and_the_guess_is_shown(tmp_path, encoding, words):
    pairs = [(a, o) for a in words[0].split() for o in words[1].split()]
    rows = [[f"photos/IMG_{n}.jpg", *pair] for n, pair in enumerate(pairs)]
    (tmp_path / "l.csv").write_bytes(as_text([HEADER, *rows]).encode(encoding))
    listing = read_table(epath.Path(tmp_path / "l.csv"), DataSettings())
    assert cells(listing.rows) == rows
    assert repr(pairs[0][0]) in listing.notices["guessed_encoding"][0]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_an_accent_far_down_a_table_is_read(tmp_path, encoding):
    rows = [*([f"photos/IMG_{n}.jpg", "a", "b"] for n in range(9000)), ["z.jpg", "crème", "hat"]]
    assert cells(read(tmp_path / "l.csv", as_text([HEADER, *rows]).encode(encoding))) == rows


def test_a_named_encoding_wins_and_needs_no_notice(tmp_path):
    path = epath.Path(tmp_path / "l.csv")
    path.write_bytes(as_text([HEADER, ["1.jpg", "šedá", "čepice"]]).encode("iso8859-2"))
    listing = read_table(path, DataSettings(encoding="iso8859-2"))
    assert cells(listing.rows) == [["1.jpg", "šedá", "čepice"]]
    assert "guessed_encoding" not in listing.notices
    with pytest.raises(InputError, match=r"data\.encoding is ansi-x, which cannot be used"):
        read(path, encoding="ansi-x")


@pytest.mark.parametrize(
    ("header", "sound", "odd", "is_fault"),
    [
        ("image,attribute,object,", "red,hat,", "red, dark,hat,", True),
        ("image,attribute,object,", "red,hat,", "red, dark,hat", True),
        ("image,attribute,object,note", "red,hat,", "red, dark,hat,", True),
        ("image,attribute,object,note", "red,hat,x,", "red, dark,hat,,", True),
        ("image,attribute,object,note", "red,hat,x,", "red,hat,y,", False),
        ("image,attribute,object", "red,hat", "red,hat,,", False),
    ],
)
def test_a_comma_too_many_is_a_fault_wherever_it_could_move_a_label(
    tmp_path, header, sound, odd, is_fault
):
    rows = read(tmp_path / "l.csv", f"{header}\n1.jpg,{sound}\n2.jpg,{odd}\n3.jpg,{sound}\n")
    assert [row.number for row in rows if row.fault] == [3] * is_fault


def test_a_comma_too_few_is_noticed(tmp_path):
    path = epath.Path(tmp_path / "l.csv")
    path.write_text("image,sku,attr,obj,note\n1.jpg,7,a,b,x\n2.jpg,a,b,x\n3.jpg,9,a,b,\n")
    assert read_table(path, DataSettings()).notices["short_rows"] == ["row 3: 2.jpg"]


@pytest.mark.parametrize("second", ["image,object,attribute", "obj,attr,image", "photo,kind,hue"])
def test_a_second_header_with_other_columns_cannot_be_skipped(tmp_path, second):
    text = f"image,attribute,object\n1.jpg,red,hat\n{second}\n2.jpg,hat,red\n"
    with pytest.raises(InputError, match="row 3 is a second header"):
        read(tmp_path / "l.csv", text, skip_bad_rows=True)


def test_a_second_header_with_the_same_columns_and_labels_like_titles(tmp_path):
    text = "image,attribute,object\n1,old,picture\n\ufeffImage,Attr,Obj,Note\n2,state,file,x\n"
    rows = read(tmp_path / "l.csv", text)
    assert [(row.image, *row.labels, row.fault) for row in rows] == [
        ("1", "old", "picture", ""),
        ("2", "state", "file", ""),
    ]


def test_rows_that_were_sorted_above_the_header_are_faults(tmp_path):
    rows = read(tmp_path / "l.csv", "Title\na.jpg,red,hat\nimage,attribute,object\nz.jpg,red,hat\n")
    assert [(row.image, row.fault) for row in rows] == [
        ("a.jpg", "is above the header"),
        ("z.jpg", ""),
    ]


def test_a_merged_cell_holds_for_all_its_rows(tmp_path):
    first = ["1.jpg", "red", "hat", 1234567890123456]
    rows = [
        ["Spring"],
        [*HEADER, "sku"],
        first,
        ["2.jpg"],
        ["3.jpg", "blue"],
        [],
        ["4.jpg", "a", "b"],
    ]
    book = write_book(tmp_path / "l.xlsx", Labels=rows)
    for cells_ in ("A1:D1", "B3:B4", "C3:C5", "D3:D6"):
        book["Labels"].merge_cells(cells_)
    book.save(tmp_path / "l.xlsx")
    assert [
        (row.image, *row.labels, row.group) for row in read(tmp_path / "l.xlsx", group_column="sku")
    ] == [
        ("1.jpg", "red", "hat", "1234567890123456"),
        ("2.jpg", "red", "hat", "1234567890123456"),
        ("3.jpg", "blue", "hat", "1234567890123456"),
        ("4.jpg", "a", "b", ""),
    ]


def json_shapes(rows):
    records = [dict(zip(HEADER, row, strict=True)) for row in rows]
    columns = {name: [record[name] for record in records] for name in HEADER}
    return {
        "wrapped": {"count": len(rows), "tags": ["x"], "data": records},
        "pandas": {name: dict(enumerate(values)) for name, values in columns.items()},
        "pandas by index": dict(enumerate(records)),
        "pandas split": {"columns": HEADER, "index": list(range(len(rows))), "data": rows},
        "pandas table": {"schema": {"fields": [{"name": "image"}]}, "data": records},
        "lists by column": columns,
        "lists by row": [HEADER, *rows],
    }


@pytest.mark.parametrize("shape", json_shapes(ROWS))
def test_json_in_every_usual_shape(tmp_path, shape):
    for rows, indent in [(ROWS, None), (ROWS, 2), (ROWS[:1], None), (ROWS * 400, 0)]:
        text = json.dumps(json_shapes(rows)[shape], indent=indent)
        assert cells(read(tmp_path / "l.json", text)) == rows


def test_json_with_several_tables_or_values(tmp_path):
    first, second = (dict(zip(HEADER, row, strict=True)) for row in ROWS[:2])
    with pytest.raises(InputError, match="labels in key old, key new"):
        read(tmp_path / "l.json", json.dumps({"old": [first], "new": [second]}))
    assert cells(read(tmp_path / "l.json", sheet="new")) == [ROWS[1]]
    values = ['["a", "b"]', '{"choices": ["a"]}', '"a", "attr": "b"', '"a", "ATTR": "b"']
    text = "\n".join(f'{{"image": "1.jpg", "obj": "o", "attr": {own}}}' for own in values)
    faults = [row.fault for row in read(tmp_path / "l.jsonl", text)]
    assert faults == ["has several values for its attribute"] * 4


@pytest.mark.parametrize("name", ["colour", "hue"], ids=["stands twice", "is absent"])
def test_no_message_advises_a_column_that_was_named(tmp_path, name):
    with pytest.raises(InputError, match="colour") as caught:
        read(tmp_path / "l.csv", "image,colour,colour,object\n1,a,b,c", attribute_column=name)
    assert "attribute_column" not in str(caught.value)


def test_a_formulas_guard_is_removed_on_a_rows_later_lines_too(tmp_path):
    rows = [["note", *HEADER], ["two\nlines", "a.jpg", "=red", "+hat"]]
    write_table(epath.Path(tmp_path / "t.csv"), rows)
    assert "'=red" in (tmp_path / "t.csv").read_text()
    assert cells(read(tmp_path / "t.csv")) == [rows[1][1:]]
