"""Writes a copy of a user's table, with the model's answers in its blank cells."""

import collections
import logging
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from etils import epath

from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import as_path, whole_file
from hidc_tce_jax.data.listing import Nested, Row, Table, Typed
from hidc_tce_jax.data.names import fold, join_cell, separator_of, split_cell, tidy
from hidc_tce_jax.data.readers.delimited import DelimitedTable
from hidc_tce_jax.data.readers.json_tables import JsonTable
from hidc_tce_jax.data.readers.parquet import ParquetTable
from hidc_tce_jax.data.readers.table import list_table
from hidc_tce_jax.data.readers.table_files import open_table
from hidc_tce_jax.data.readers.text_files import full_ending
from hidc_tce_jax.data.readers.workbooks import Sheet
from hidc_tce_jax.model.loaded_model import LoadedModel
from hidc_tce_jax.model.predictions import checked_thresholds, complete, known_cells
from hidc_tce_jax.model.tables import read_cells, row_images, table_settings
from hidc_tce_jax.reporting.copies.json_text import JsonCopy
from hidc_tce_jax.reporting.copies.table_copy import Changes, Conversion, TableCopy
from hidc_tce_jax.reporting.copies.text import DelimitedCopy
from hidc_tce_jax.reporting.copies.workbook import WorkbookCopy
from hidc_tce_jax.reporting.tables import check_new_table, is_plain_number

Answer = tuple[list[str], float]  # A cell's values, and their probability.

_LOG = logging.getLogger(__name__)
_COPIES: dict[type, type] = {
    DelimitedTable: DelimitedCopy,
    JsonTable: JsonCopy,
    Sheet: WorkbookCopy,
}
_INTEGER = re.compile(r"-?\d+")


def fill_table(
    loaded: LoadedModel,
    source: str,
    output: str,
    reading: dict[str, str],
    *,
    candidates: str | None = None,
    bias: float | None = None,
    unseen_share: float | None = None,
    precision: float | None = None,
    skip_bad: bool = False,
) -> epath.Path:
    """Returns the copy's path. The table is read as the model's was, but for `reading`'s keys."""
    path, columns = as_path(source), loaded.trained.spec.vocabulary.columns
    if not path.exists() or path.is_dir():
        state = "is a folder" if path.exists() else "does not exist"
        raise InputError(f"--fill takes a table, and {path} {state}.")
    ending = full_ending(path)
    target = as_path(output or path.with_name(f"{path.name.removesuffix(ending)}.filled{ending}"))
    check_new_table(target, also=ending.lower())
    predictor = loaded.predictor(candidates, bias, unseen_share)
    thresholds = checked_thresholds(predictor, precision, for_filling=True)

    settings = table_settings(loaded.trained.spec, source, reading)
    table = open_table(path, settings)
    table.keep_rows()
    listing = list_table(table, settings)
    cells = read_cells(listing, settings, skip_bad)
    filler = Filler(table, target, settings.separator)
    for index, column in enumerate(columns):
        if not all(row_cells[index] for row_cells in cells.values()):
            filler.check(index, column.values)

    if rows := [row for row, row_cells in cells.items() if not all(row_cells)]:
        rows, features = row_images(loaded, listing, rows, settings, skip_bad)
        given = [known_cells(c, [cells[row][n] for row in rows]) for n, c in enumerate(columns)]
        best, probabilities, is_accepted = complete(
            predictor, features, np.array(given, np.int32).T, thresholds
        )
        for index, column in enumerate(columns):
            blank = [n for n, row in enumerate(rows) if not cells[row][index]]
            answers = {
                rows[n].number: (column.words(int(best[n, index])), float(probabilities[n, index]))
                for n in blank
                if is_accepted[n, index]
            }
            count = filler.fill(index, answers, listing.rows)
            if blank:
                _LOG.info("%s: filled %d of %d blank cells.", column.name, count, len(blank))
    else:
        _LOG.warning("%s has no blank cell in these columns.", path)
    filler.write()
    return target


class Filler:
    """Puts answers into a table's label columns, which count from 0 in the model's order."""

    def __init__(self, table: Table, target: epath.Path, separator: str) -> None:
        self._path, self._header, self._target = table.path, table.header, target
        self._copy = _open_copy(table, target)
        self._spellers, self._probability_columns = [], []
        old_titles = list(map(fold, table.header.titles))
        new_titles: dict[int, str] = {}
        for column in table.header.labels:
            title = tidy(table.header.titles[column])
            rows = (cells for number, cells in table.rows() if number > table.header.number)
            cells = (row[column] for row in rows if column < len(row))
            self._spellers.append(_Speller(cells, separator_of(separator, title)))
            title += "_probability"
            if fold(title) in old_titles:  # The table was filled before.
                self._probability_columns.append(old_titles.index(fold(title)))
            else:
                self._probability_columns.append(self._copy.width + len(new_titles))
                new_titles[self._probability_columns[-1]] = title
        self._changes: Changes = {table.header.number: new_titles}

    def check(self, index: int, values: Sequence[str]) -> None:
        """Refuses values that the column could not hold."""
        self._copy.check(self._header.labels[index], list(map(self._spellers[index].value, values)))

    def fill(self, index: int, answers: Mapping[int, Answer], rows: Sequence[Row]) -> int:
        """Takes answers by row number, and returns how many have a cell to stand in."""
        column, probability_column = self._header.labels[index], self._probability_columns[index]
        rows_by_cell = collections.defaultdict(list)  # A merged cell has several rows.
        for row in rows:
            rows_by_cell[self._copy.rows_of(row.number, column)].append(row.number)
        count = 0
        for span, numbers in rows_by_cell.items():
            values = [answers[number][0] if number in answers else [] for number in numbers]
            if not span or not values[0] or values.count(values[0]) < len(values):
                continue
            count += len(numbers)
            for number in numbers:
                row_changes = self._changes.setdefault(number, {})
                row_changes[column] = self._spellers[index].cell(values[0])
                if len(self._copy.rows_of(number, probability_column)) == 1:
                    probability = round(answers[number][1], 4)
                    row_changes[probability_column] = Typed(str(probability), probability)
        if left := len(answers) - count:
            title, reason = self._header.titles[column], "hold a formula or are merged with others"
            _LOG.warning("%s: %d cells stay blank, since they %s.", title, left, reason)
        return count

    def write(self) -> None:
        content = self._copy.content(self._changes)
        self._target.parent.mkdir(parents=True, exist_ok=True)
        with whole_file(self._target, replaces=False, like=self._path) as file:
            file.write(content)


def _open_copy(table: Table, target: epath.Path) -> TableCopy:
    """Returns a copy in the table's own format, or a conversion if the target's ending differs."""
    ending, target_suffix = full_ending(table.path).lower(), target.suffix.lower()
    if target.name.lower().endswith(ending) if ending else target_suffix not in (".csv", ".xlsx"):
        if isinstance(table, ParquetTable):
            from hidc_tce_jax.reporting.copies.parquet import ParquetCopy  # It imports PyArrow.

            return ParquetCopy(table)
        return _COPIES[type(table)](table)
    if isinstance(table, Sheet) and target_suffix == ".xlsx":
        raise InputError(
            f"{target} could not have all that {table.path} has. Name an --output that ends in "
            f"{ending}; or in .csv, for the table's cells alone."
        )
    if isinstance(table, Sheet) or table.header.number > 1:
        _LOG.warning("%s gets the table's header and rows, and nothing else of the file.", target)
    return Conversion(table, target)


class _Speller:
    """Writes a label as its column does, in case and in type: 4.0 beside 4.0, and 4 beside 4."""

    def __init__(self, cells: Iterable[str], separator: str) -> None:
        self._separator = separator
        self._spellings: dict[str, str] = {}
        # The type is counted too, since a number equals its text.
        for (cell, _), _ in collections.Counter((c, type(c)) for c in cells).most_common():
            if isinstance(cell, Nested):
                values = list(cell.values)
            else:
                values = [cell] if isinstance(cell, Typed) else split_cell(cell, separator)
            for value in filter(None, values):
                spelling = value if isinstance(value, Typed) else tidy(value)
                self._spellings.setdefault(fold(value), spelling)

    def value(self, label: str) -> str:
        """Returns the column's spelling of a label. A new number follows the other numbers."""
        if fold(label) not in self._spellings and is_plain_number(label):
            numbers = list(filter(is_plain_number, self._spellings.values()))
            integers = [number for number in numbers if _INTEGER.fullmatch(fold(number))]
            if integers and _INTEGER.fullmatch(fold(label)):
                label = fold(label) + integers[0].removeprefix(fold(integers[0]))
            if numbers and isinstance(numbers[0], Typed):
                label = Typed(label, float(label))
        return self._spellings.setdefault(fold(label), label)

    def cell(self, labels: Sequence[str]) -> str:
        values = list(map(self.value, labels))
        text = join_cell(values, self._separator)
        return values[0] if text == values[0] else Nested(text, values)
