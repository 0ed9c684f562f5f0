"""Tables as CSV, xlsx, Markdown and LaTeX, in which users' text stays text."""

import contextlib
import csv
import io
import re
from collections.abc import Iterable, Sequence

from etils import epath

from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import write_whole

Cell = str | int | float | None
Rows = Iterable[Sequence[Cell]]  # The first is the header.

_MOST_XLSX_ROWS = 2**20  # Excel's limit.
_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After a row's end, these would be read as its arguments.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
}


def as_csv(rows: Rows, delimiter: str = ",") -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows(
        [re.sub(r"^(?='*\s*[=+@\t\r-])", "'", c) if isinstance(c, str) else c for c in row]
        for row in rows
    )
    return buffer.getvalue()


def as_markdown(rows: Rows) -> str:
    header, *body = (
        [re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", _one_line(cell)) for cell in row] for row in rows
    )
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *body])


def as_latex(rows: Rows) -> str:
    """A `tabular` that needs no package."""
    header, *body = ([escape_latex(_one_line(cell)) for cell in row] for row in rows)
    head, *lines = (" & ".join(row) + r" \\" for row in [header, *body])
    begin = rf"\begin{{tabular}}{{{'l' * len(header)}}}"
    return "\n".join([begin, r"\hline", head, r"\hline", *lines, r"\hline", r"\end{tabular}", ""])


def escape_latex(text: str) -> str:
    return "".join(_LATEX.get(sign, sign) for sign in text)


def _one_line(cell: Cell) -> str:
    return " ".join(("" if cell is None else str(cell)).split())


def _as_xlsx(rows: Rows) -> bytes:
    import openpyxl  # Slow to import, and seldom needed.
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def text_cell(text: str) -> object:
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", _printable(text)))
        cell.data_type = "s"
        return cell

    for row in rows:
        sheet.append([text_cell(cell) if isinstance(cell, str) else cell for cell in row])
    buffer = io.BytesIO()
    book.save(buffer)
    return buffer.getvalue()


def _printable(text: str) -> str:
    """A file name that is not valid UTF-8 reaches Python with surrogates, which cannot be saved."""
    return text.encode(errors="backslashreplace").decode()


_WRITERS = {
    # Excel takes a CSV file for UTF-8 only if it has the byte order mark.
    ".csv": lambda rows: _printable(as_csv(rows)).encode("utf-8-sig"),
    ".xlsx": _as_xlsx,
    ".md": lambda rows: _printable(as_markdown(rows)).encode(),
    ".tex": lambda rows: _printable(as_latex(rows)).encode(),
}


def check_table_name(path: epath.Path) -> None:
    """To be called before the work that makes the table."""
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"{path} must end in one of {', '.join(_WRITERS)}.")


def check_new_table(path: epath.Path, also: str = ".csv") -> None:
    """For a table of labels, which replaces nothing. It may have the ending `also` too."""
    if path.suffix.lower() not in (endings := dict.fromkeys([also, ".csv", ".xlsx"])):
        raise InputError(f"{path} must end in {' or '.join(endings)}.")
    if path.exists():
        raise InputError(f"{path} exists, and may be your labels. Remove it, or name a new file.")


def check_replaceable(path: epath.Path, columns: Sequence[str]) -> None:
    """Also refuses a file that is not an earlier table whose header begins with these columns."""
    check_table_name(path)
    words = re.findall(r"\w+", " ".join(columns))
    if path.exists() and not (path.is_file() and _header_words(path)[: len(words)] == words):
        raise InputError(
            f"{path} exists and holds something else. Name another file, or remove it."
        )


def _header_words(path: epath.Path) -> list[str]:
    with path.open("rb") as file:
        if path.suffix.lower() != ".xlsx":
            start = file.read(4096).decode(errors="replace")
            return re.findall(r"\w+", re.sub(r"^\\begin\{tabular}\{l+}\n\\hline", "", start))
        import openpyxl

        try:
            with contextlib.closing(openpyxl.load_workbook(file, read_only=True)) as book:
                return re.findall(r"\w+", str(next(book.worksheets[0].iter_rows(values_only=True))))
        except Exception:  # openpyxl raises many kinds for a file that it cannot read.
            return []


def write_table(path: epath.Path, rows: Rows) -> None:
    """In the format that the name's ending gives."""
    check_table_name(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".xlsx" and len(rows := list(rows)) > _MOST_XLSX_ROWS:
        raise InputError(f"{path} would have more rows than Excel opens. Name a .csv file.")
    write_whole(path, _WRITERS[path.suffix.lower()](rows))
