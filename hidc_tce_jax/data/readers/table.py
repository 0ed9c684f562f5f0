"""Reads a table of labels: the rows below its header, and what is odd about them."""

import collections
import dataclasses
import functools
import logging

from etils import epath

from feature_extraction.common.errors import InputError, shown
from feature_extraction.common.folders import as_path
from feature_extraction.walking import has_image_suffix
from hidc_tce_jax.data import limits
from hidc_tce_jax.data.audit.findings import name_row
from hidc_tce_jax.data.conditions import CellFilter, read_conditions
from hidc_tce_jax.data.labels import SEVERAL
from hidc_tce_jax.data.listing import Cells, Listing, Nested, Row, Table, Unsaved
from hidc_tce_jax.data.names import column_separators, separator_of, tidy, title_key
from hidc_tce_jax.data.readers.decoding import describe_guess
from hidc_tce_jax.data.readers.header import (
    PARTS,
    USUAL_TITLES,
    Header,
    column_names,
    find_header,
    match_columns,
)
from hidc_tce_jax.data.readers.table_files import Readings, open_readings
from hidc_tce_jax.settings import DataSettings

_LOG = logging.getLogger(__name__)
_SHIFTED = "has more cells than the header; put quotes around a cell that holds the delimiter"
_UNSAVED = "has a formula without a saved result; open the workbook in a spreadsheet, and save it"
_UNTITLED = "has a cell in a column without a title; name that column, or put quotes around a cell"


def read_table(path: epath.Path, settings: DataSettings) -> Listing:
    with open_readings(path, settings.sheet, settings.encoding) as readings:
        images = as_path(settings.images) if settings.images else path.parent
        listing = read_rows(path, readings, images, settings)
    table = listing.table
    assert table

    def read_again() -> Cells:
        with open_readings(path, settings.sheet, table.encoding) as readings:
            yield from readings.ways[table.way]()

    return dataclasses.replace(listing, table=table._replace(read=read_again))


def read_rows(
    path: epath.Path, readings: Readings, images: epath.Path, settings: DataSettings
) -> Listing:
    way, header = find_header(path, readings, column_names(settings))
    titles = {part: header.cells[at[0]].strip() for part, at in header.matches.items() if at}
    used = ", ".join(
        f"{part} = {title}" if part in PARTS else title for part, title in titles.items()
    )
    place = f" of {way}" if way and not readings.is_delimited else ""
    below = f", in row {header.number}" if header.number > 1 else ""
    _LOG.info("%s", shown(f"Columns{place}{below}: {used}", 400))
    reader = _RowReader(path, header, settings, way if readings.is_delimited else "")
    rows, short = reader.read(readings.ways[way]())
    notices = {"short_rows": list(map(name_row, short)), "unmet_conditions": reader.unmet()}
    keys = set(map(title_key, [*header.cells, *titles]))
    notices["unused_settings"] = [
        f"data.separator, for {title}, which is no column"
        for title in column_separators(settings.separator)
        if title_key(title) not in keys
    ]
    if reader.left_out:
        _LOG.info("data.where keeps %d of %d rows.", len(rows), len(rows) + reader.left_out)
    if not rows:
        why = " ".join([f"no row that meets {settings.where}.", *notices["unmet_conditions"]])
        raise InputError(f"{path} has {why if reader.left_out else 'a header and no rows.'}")
    labels = (label for row in rows for label in row.labels)
    if not settings.encoding and (guess := describe_guess(readings.encoding, labels)):
        notices["guessed_encoding"] = [f"{path.name} is {guess}. If wrong, set data.encoding."]
    (image,), split = header.matches["image"], next(iter(header.matches["split"]), None)
    places = header.cells, header.number, image, header.labels, split
    table = Table(*places, readings.ways[way], way, readings.encoding)
    columns = tuple(tidy(header.cells[column]) for column in header.labels)
    return Listing(path, images, rows, notices=notices, columns=columns, table=table)


class _RowReader:
    def __init__(
        self, path: epath.Path, header: Header, settings: DataSettings, delimiter: str
    ) -> None:
        self._path, self._names, self._delimiter = path, column_names(settings), delimiter
        self._takes_lists = bool(settings.columns or settings.separator)
        self._parts, self._labels_end = list(self._names), 1 + len(header.labels)
        self._filters = [
            CellFilter(condition, separator_of(settings.separator, condition.column))
            for condition in read_conditions(settings.where)
        ]
        self.left_out = 0
        self._header, self._columns = header, header.columns
        titles = USUAL_TITLES | set(map(title_key, header.cells)) - {""}
        self._is_title = functools.lru_cache(2**16)(lambda text: title_key(text) in titles)
        self._last_used = max(column for column in self._columns if column is not None)
        self._take_widths(header.cells)
        # One object for each distinct label, where the file has one for each row.
        self._known: dict[str, str] = {}

    def unmet(self) -> list[str]:
        return [line for one in self._filters for line in one.unmet()]

    def _take_widths(self, titles: list[str]) -> None:
        self._width = len(titles)
        self._titled = max(n for n, title in enumerate(titles, start=1) if title.strip())

    def read(self, table: Cells) -> tuple[list[Row], list[Row]]:
        """All rows, and among them those with unusually few cells."""
        rows: list[Row] = []
        # In a text file, a delimiter too many or too few moves every later cell. By their number
        # of cells beyond the header's: the rows that fill a cell where moved labels would land.
        movable: dict[int, list[int]] = collections.defaultdict(list)
        extras: collections.Counter[int] = collections.Counter()
        for number, cells in table:
            limits.check_row_count(self._path, number - self._header.number)
            text = "".join(cells)
            if self._delimiter and "\n" in text:
                self._check_quotes(number, cells)
            if number == self._header.number or not (text.strip() or self._is_unsaved(cells)):
                continue
            row, tested = self._row(number, cells)
            if number < self._header.number:  # A title, unless the rows were sorted with it.
                if has_image_suffix(row.image):
                    rows.append(row._replace(fault="is above the header"))
            elif not self._is_another_header(row, cells):
                extras[extra := len(cells) - self._width] += 1
                may_move = extra < 0 or (extra and "".join(cells[self._last_used + 1 :]).strip())
                # A row whose cells have moved cannot be tested, so it stays, to be named.
                met = [one.admits(cell) for one, cell in zip(self._filters, tested, strict=True)]
                if not all(met) and row.fault not in (_SHIFTED, _UNSAVED):
                    self.left_out += 1
                    continue
                if may_move and self._delimiter and not row.fault:
                    movable[extra].append(len(rows))
                rows.append(row)
        # Some programs end every row with a delimiter, or the header alone.
        usual = max(extras, key=lambda extra: (extras[extra], -abs(extra)), default=0)
        for position in (
            p for extra, places in movable.items() if extra > max(usual, 0) for p in places
        ):
            rows[position] = rows[position]._replace(fault=_SHIFTED)
        short = sorted(
            p for extra, places in movable.items() if extra < min(usual, 0) for p in places
        )
        return rows, [rows[position] for position in short]

    def _is_unsaved(self, cells: list[str]) -> bool:
        used = (cells[n] for n in self._columns if n is not None and n < len(cells))
        return Unsaved in map(type, used)

    def _check_quotes(self, number: int, cells: list[str]) -> None:
        """Refuses a cell of several lines that are rows: two stray quotes have joined them."""
        image = self._columns[0] or 0
        for column, cell in enumerate(cells):
            if "\n" not in cell or self._delimiter not in cell:
                continue
            rows = [line.split(self._delimiter) for line in cell.split("\n")]
            rows[0], rows[-1] = cells[:column] + rows[0], rows[-1] + cells[column + 1 :]
            rows = [row for row in rows if row != [""]]
            is_regular = len(rows) > 1 and all(len(row) == self._width for row in rows)
            whole = (row for row in rows[1:] if len(row) > self._last_used)
            if is_regular or any(has_image_suffix(row[image].strip()) for row in whole):
                raise InputError(
                    f"{self._path}, row {number}: a cell starts with a quote that is closed only "
                    f"in row {number + ''.join(cells[: column + 1]).count(chr(10))}, so the rows "
                    'between would be part of it. Remove that quote, or write "a" as """a""".'
                )

    def _row(self, number: int, cells: list[str]) -> tuple[Row, list[str]]:
        """With the cells that conditions test."""
        texts = [
            "" if column is None or column >= len(cells) else cells[column]
            for column in self._columns
        ]
        fault, end = "", self._labels_end
        if Unsaved in map(type, texts):
            fault = _UNSAVED
        elif Nested in map(type, texts):
            for place, text in enumerate(texts):
                if not isinstance(text, Nested):
                    continue
                if text.values and (place > end + 1 or (0 < place < end and self._takes_lists)):
                    texts[place] = SEVERAL.join(text.values)
                elif place <= end + 1:
                    fault = fault or f"has several values for its {self._parts[place]}"
        elif self._delimiter and "".join(cells[self._titled :]).strip():
            fault = _SHIFTED if len(cells) > self._width else _UNTITLED
        image, *others = map(str.strip, texts)
        *labels, split, group = map(self._known.setdefault, others[: end + 1], others)
        return Row(image, tuple(labels), split, group, number, fault), others[end + 1 :]

    def _is_another_header(self, row: Row, cells: list[str]) -> bool:
        """Files that were joined have one each. The rows below one that differs cannot be read."""
        if has_image_suffix(row.image) or not any(map(self._is_title, (row.image, *row.labels))):
            return False
        other = Header(row.number, cells, match_columns(cells, self._names))
        if other.matches == self._header.matches:
            self._take_widths(cells)
            return True
        if other.is_whole or (self._is_title(row.image) and any(row.labels)):
            raise InputError(
                f"{self._path}, row {row.number} is a second header, with other columns than the "
                f"first: {shown(', '.join(cells))}. Give the joined files the same columns, in "
                "the same order."
            )
        return False
