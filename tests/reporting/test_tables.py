import csv
import io
import shutil
import subprocess

import openpyxl
import pytest

from feature_extraction import InputError
from feature_extraction.common.folders import as_path
from hidc_tce_jax.reporting import tables
from hidc_tce_jax.reporting.page.main_table import Column, MainTable, as_latex_document

FORMULAS = ["=1+1", "+1", "-1+A1", "@SUM(A1)", " =1", "\t1", "'=1"]
PLAIN = ["007", "a,b", 'a"b', "a\nb", "猫", "it's", "a-b", "-5", "-1.5e-3"]


def test_csv_disarms_formulas_and_nothing_else(tmp_path):
    tables.write_table(as_path(tmp_path / "a.CSV"), [FORMULAS, PLAIN, [-1.5, 2, None, "\udcff"]])
    content = (tmp_path / "a.CSV").read_bytes()
    assert content.startswith(b"\xef\xbb\xbf")
    assert list(csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""))) == [
        [f"'{text}" for text in FORMULAS],
        PLAIN,
        ["-1.5", "2", "", "\\udcff"],
    ]


def test_xlsx_keeps_text_as_text_and_numbers_as_numbers(tmp_path):
    texts = [*FORMULAS, *PLAIN, "#N/A"]
    tables.write_table(as_path(tmp_path / "a.xlsx"), iter([texts, [-1.5, None, "a\x01\udcff"]]))
    first, second = openpyxl.load_workbook(tmp_path / "a.xlsx").active.iter_rows()
    assert [(cell.value, cell.data_type) for cell in first] == [(text, "s") for text in texts]
    assert [cell.value for cell in second[:3]] == [-1.5, None, "a_x0001_\\udcff"]


def test_xlsx_refuses_more_rows_than_excel_opens(tmp_path):
    with pytest.raises(InputError, match=r"Name a \.csv file"):
        tables.write_table(as_path(tmp_path / "a.xlsx"), [["a"]] * (1_048_576 + 1))
    assert not list(tmp_path.iterdir())


def test_markdown():
    assert tables.as_markdown([["a_b", "c"], ["<b>|$x$\n*y*", None]]).splitlines() == [
        r"| a\_b | c |",
        "| --- | --- |",
        r"| \<b\>\|\$x\$ \*y\* |  |",
    ]


def test_latex():
    rows = [["a_b", "%"], ["[1] & $x^2$", "1 ± 2"], ["\\input{x}\n\n#~", 3]]
    assert tables.as_latex(rows).splitlines() == [
        r"\begin{tabular}{ll}",
        r"\hline",
        r"a\_b & \% \\",
        r"\hline",
        r"{[}1] \& \$x\textasciicircum{}2\$ & 1 $\pm$ 2 \\",
        r"\textbackslash{}input\{x\} \#\textasciitilde{} & 3 \\",
        r"\hline",
        r"\end{tabular}",
    ]


def test_bold_cells_and_wide_letters():
    rows = [["猫猫", "b"], ["ab", tables.Bold("1_0")]]
    assert r"| ab | **1\_0** |" in tables.as_markdown(rows)
    assert r"ab & \textbf{1\_0}" in tables.as_latex(rows)
    assert tables.as_aligned_lines(rows) == ["猫猫  b", "ab    1_0"]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles_with_any_name(tmp_path):
    signs = "".join(map(chr, [*range(0x250), *range(0x370, 0x400), *range(0x2010, 0x2030)]))
    names = [r"\end{tabular}", "[1]", "*", "^^5c", "}", "a\n\nb", "猫 😀 \udcff", "e\u0301", "é"]
    names += [signs[start : start + 16] for start in range(0, len(signs), 16)]
    columns = [Column("", "Run", names), Column("50% & ]", "#", list(map(tables.Bold, names)))]
    document = as_latex_document([MainTable(columns, names[:20])])
    assert "\né & " in document
    (tmp_path / "a.tex").write_text(document, encoding="utf-8")
    call = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-draftmode", "a.tex"]
    done = subprocess.run(call, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert not done.returncode, done.stdout


@pytest.mark.parametrize("ending", ["csv", "xlsx", "md", "tex"])
def test_only_an_earlier_table_may_be_replaced(tmp_path, ending):
    path = as_path(tmp_path / f"new/a.{ending}")
    tables.check_replaceable(path, ["run", "seed"])
    tables.write_table(path, [["run", "seed", "more"], ["a", 1, 2]])
    tables.check_replaceable(path, ["run", "seed"])
    with pytest.raises(InputError, match="holds something else"):
        tables.check_replaceable(path, ["run", "split"])
    path.write_bytes(b"\xff\x00 my own")
    with pytest.raises(InputError, match="holds something else"):
        tables.check_replaceable(path, ["run", "seed"])


def test_an_unknown_ending_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"must end in one of \.csv"):
        tables.write_table(as_path(tmp_path / "a.txt"), [["a"]])


@pytest.mark.parametrize("ending", ["csv", "xlsx"])
def test_an_earlier_table_that_the_user_added_to_is_not_replaced(tmp_path, ending):
    path, mark = as_path(tmp_path / f"a.{ending}"), ["image", "rank"]
    tables.write_table(path, [[*mark, "rank_probability"], ["a note in a cell", 1, 2]])
    tables.check_replaceable(path, mark, ["probability"])
    if ending == "xlsx":
        (book := openpyxl.load_workbook(path)).create_sheet("Mine")
        book.save(path)
        with pytest.raises(InputError, match="holds something else"):
            tables.check_replaceable(path, mark, ["probability"])
    tables.write_table(path, [[*mark, "checked by"], ["a.jpg", 1, "me"]])
    with pytest.raises(InputError, match="holds something else"):
        tables.check_replaceable(path, mark, ["probability"])
