"""Writes a copy of a user's table, with the model's answers in its blank cells."""

import collections
import functools
import logging
import re
from collections.abc import Mapping, Sequence

import numpy as np
from etils import epath

from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import as_path, whole_file
from hidc_tce_jax.data.listing import Nested, Row, Table, Typed
from hidc_tce_jax.data.names import fold, join_cell, separator_of, split_cell, tidy
from hidc_tce_jax.data.readers.choosing import read_listing
from hidc_tce_jax.data.readers.decoding import full_ending
from hidc_tce_jax.data.readers.parquet import is_parquet
from hidc_tce_jax.model.answering import checked_thresholds
from hidc_tce_jax.model.completing import complete, known_cells
from hidc_tce_jax.model.opening import Learnt
from hidc_tce_jax.model.tables import read_cells, row_images, table_settings
from hidc_tce_jax.reporting.copying.json_text import JsonCopy
from hidc_tce_jax.reporting.copying.table_copy import Changes, Conversion, TableCopy
from hidc_tce_jax.reporting.copying.text import DelimitedCopy
from hidc_tce_jax.reporting.copying.workbook import WorkbookCopy
from hidc_tce_jax.reporting.tables import check_new_table, is_plain_number

Answer = tuple[list[str], float]  # A cell's values, and their probability.

_LOG = logging.getLogger(__name__)


def fill_table(
    learnt: Learnt,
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
    """The table is read as the model's was, but for the data settings in `reading`."""
    path, columns = as_path(source), learnt.fitted.spec.vocabulary.columns
    if path.is_dir():
        raise InputError(f"--fill takes a table, and {path} is a folder.")
    ending = full_ending(path)
    target = path.with_name(f"{path.name.removesuffix(ending)}.filled{ending}")
    target = as_path(output) if output else target
    check_new_table(target, also=ending.lower())
    predictor = learnt.predictor(candidates, bias, unseen_share)
    thresholds = checked_thresholds(predictor, precision, for_filling=True)
    settings = table_settings(learnt.fitted.spec, source, reading)
    listing = read_listing(settings)
    cells = read_cells(listing, settings, skip_bad)
    assert listing.table
    filler = Filler(path, listing.table, target, settings.separator)
    for place, column in enumerate(columns):
        if not all(row_cells[place] for row_cells in cells.values()):
            filler.check(place, column.values)
    if rows := [row for row, row_cells in cells.items() if not all(row_cells)]:
        rows, features = row_images(learnt, listing, rows, settings, skip_bad)
        given = [known_cells(one, [cells[row][n] for row in rows]) for n, one in enumerate(columns)]
        best, probabilities, is_accepted = complete(
            predictor, features, np.array(given, np.int32).T, thresholds
        )
        for place, column in enumerate(columns):
            blank = [n for n, row in enumerate(rows) if not cells[row][place]]
            answers = {
                rows[n].number: (column.words(int(best[n, place])), float(probabilities[n, place]))
                for n in blank
                if is_accepted[n, place]
            }
            count = filler.fill(place, answers, listing.rows)
            if blank:
                _LOG.info("%s: filled %d of %d blank cells.", column.name, count, len(blank))
    else:
        _LOG.warning("%s has no blank cell in these columns.", path)
    filler.write()
    return target


class Filler:
    """Puts answers into a table's label columns, which count from 0 in the model's order."""

    def __init__(
        self, source: epath.Path, table: Table, target: epath.Path, separator: str
    ) -> None:
        self._source, self._table, self._target = source, table, target
        self._copy = _open_copy(source, table, target)
        titles = [tidy(table.titles[column]) for column in table.labels]
        self._spellers = [_Speller(separator_of(separator, title)) for title in titles]
        for number, cells in table.read():
            for speller, column in zip(self._spellers, table.labels, strict=True):
                if number > table.header_number and column < len(cells):
                    speller.learn(cells[column])
        # A table that was filled before has the probabilities' columns already.
        added: dict[int, str] = {}
        known = list(map(fold, table.titles))
        self._beside = []
        for title in (f"{title}_probability" for title in titles):
            if fold(title) in known:
                self._beside.append(known.index(fold(title)))
            else:
                self._beside.append(self._copy.width + len(added))
                added[self._beside[-1]] = title
        self._changes: Changes = {table.header_number: added}

    def check(self, place: int, values: Sequence[str]) -> None:
        """Refuses values that the column could not hold."""
        spelt = list(map(self._spellers[place].value, values))
        self._copy.check(self._table.labels[place], spelt)

    def fill(self, place: int, answers: Mapping[int, Answer], rows: Sequence[Row]) -> int:
        """Takes answers by row number, and returns how many have a cell to stand in."""
        column, beside, count = self._table.labels[place], self._beside[place], 0
        sharing = collections.defaultdict(list)  # The rows of each cell; a merged one has several.
        for row in rows:
            sharing[self._copy.rows_of(row.number, column)].append(row.number)
        for span, numbers in sharing.items():
            values = [answers.get(number, ([], 0))[0] for number in numbers]
            if span and values[0] and values.count(values[0]) == len(values):
                count += len(numbers)
                for number in numbers:
                    new = self._changes.setdefault(number, {})
                    new[column] = self._spellers[place].cell(values[0])
                    if len(self._copy.rows_of(number, beside)) == 1:
                        probability = round(answers[number][1], 4)
                        new[beside] = Typed(str(probability), probability)
        if count < len(answers):
            _LOG.warning(
                "%s: %d cells stay blank, since they hold a formula or are merged with others.",
                *(self._table.titles[column], len(answers) - count),
            )
        return count

    def write(self) -> None:
        content = self._copy.content(self._changes)
        self._target.parent.mkdir(parents=True, exist_ok=True)
        with whole_file(self._target, replaces=False, like=self._source) as file:
            file.write(content)


def _open_copy(source: epath.Path, table: Table, target: epath.Path) -> TableCopy:
    is_workbook = table.way.startswith("sheet ")
    if not target.name.lower().endswith(ending := full_ending(source).lower()) or (
        not ending and target.suffix.lower() in (".csv", ".xlsx")
    ):
        if is_workbook and target.suffix.lower() == ".xlsx":
            raise InputError(
                f"{target} could not have all that {source} has. Name an --output that ends in "
                f"{ending}; or in .csv, for the table's cells alone."
            )
        if is_workbook or table.header_number > 1:
            _LOG.warning(
                "%s gets the table's header and rows, and nothing else of the file.", target
            )
        return Conversion(source, table, target)
    if is_parquet(source):
        from hidc_tce_jax.reporting.copying.parquet import ParquetCopy  # PyArrow is slow to import.

        return ParquetCopy(source, table)
    kind = WorkbookCopy if is_workbook else DelimitedCopy if len(table.way) == 1 else JsonCopy
    return kind(source, table)


class _Speller:
    """Writes a label as its column does, in case and in type: 4.0 beside 4.0, and 4 beside 4."""

    def __init__(self, separator: str) -> None:
        self._separator = separator
        self._counts: collections.Counter[tuple[str, type]] = collections.Counter()

    def learn(self, cell: str) -> None:
        self._counts[cell, type(cell)] += 1

    @functools.cached_property
    def _spellings(self) -> dict[str, str]:
        spellings: dict[str, str] = {}
        for (cell, _), _ in self._counts.most_common():
            if isinstance(cell, Nested):
                values = list(cell.values)
            else:
                values = [cell] if isinstance(cell, Typed) else split_cell(cell, self._separator)
            for value in filter(None, values):
                spellings.setdefault(
                    fold(value), value if isinstance(value, Typed) else tidy(value)
                )
        return spellings

    def value(self, label: str) -> str:
        if fold(label) not in self._spellings and is_plain_number(label):
            numbers = [x for x in self._spellings.values() if is_plain_number(x)]
            whole = [x for x in numbers if re.fullmatch(r"-?\d+", fold(x))]
            if whole and re.fullmatch(r"-?\d+", fold(label)):
                label = fold(label) + whole[0].removeprefix(fold(whole[0]))
            if numbers and isinstance(numbers[0], Typed):
                label = Typed(label, float(label))
        return self._spellings.setdefault(fold(label), label)

    def cell(self, labels: Sequence[str]) -> str:
        values = list(map(self.value, labels))
        if (text := join_cell(values, self._separator)) == values[0]:
            return values[0]
        cell = Nested(text)
        cell.values = tuple(values)
        return cell
