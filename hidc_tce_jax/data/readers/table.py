"""Lists a table of any format: the rows below its header, and what is odd about them."""

import collections
import functools
import logging

from etils import epath

from feature_extraction.common.errors import InputError, shown
from feature_extraction.common.folders import as_path
from feature_extraction.image_folders import has_image_suffix
from hidc_tce_jax.data.audit.findings import name_row
from hidc_tce_jax.data.conditions import CellFilter, read_conditions
from hidc_tce_jax.data.labels import SEVERAL
from hidc_tce_jax.data.listing import ABSENT, Listing, Nested, Row, Table, Unsaved, cells_at
from hidc_tce_jax.data.names import column_separators, separator_of, title_key
from hidc_tce_jax.data.readers.header import TESTED, USUAL_TITLES, column_roles, match_titles
from hidc_tce_jax.data.readers.products import rows_of_photos
from hidc_tce_jax.data.readers.table_files import open_table
from hidc_tce_jax.data.readers.text_files import describe_guess
from hidc_tce_jax.settings import DataSettings

_LOG = logging.getLogger(__name__)
_ABOVE = "is above the header"
_SHIFTED = "has more cells than the header; put quotes around a cell that holds the delimiter"
_UNSAVED = "has a formula without a saved result; open the workbook in a spreadsheet, and save it"
_UNTITLED = "has a cell in a column without a title; name that column, or put quotes around a cell"


def read_table(path: epath.Path, settings: DataSettings) -> Listing:
    return list_table(open_table(path, settings), settings)


def list_table(table: Table, settings: DataSettings) -> Listing:
    header = table.header
    _log_columns(table)
    reader = _RowReader(table, settings)
    rows, short_rows = reader.read()
    rows, without_photo = rows_of_photos(table, settings, rows, reader.titles)
    count, rows = len(rows), reader.wanted(rows)
    unmet = [line for cell_filter in reader.filters for line in cell_filter.unmet()]
    if len(rows) < count:
        _LOG.info("data.where keeps %d of %d rows.", len(rows), count)
    if not rows:
        problem = "no product with a photo." if without_photo else "a header and no rows."
        none_meets = " ".join([f"no row that meets {settings.where}.", *unmet])
        raise InputError(f"{table.path} has {none_meets if count else problem}")

    notices = {"short_rows": list(map(name_row, short_rows)), "unmet_conditions": unmet}
    if without_photo:
        notices["products_without_photo"] = without_photo
    known_titles = set(map(title_key, [*header.titles, *header.names, *header.columns]))
    notices["unused_settings"] = [
        f"data.separator, for {title}, which is no column"
        for title in column_separators(settings.separator)
        if title_key(title) not in known_titles
    ]
    labels = (label for row in rows for label in row.labels)
    if not settings.encoding and (guess := describe_guess(table.encoding, labels)):
        advice = "If wrong, set data.encoding."
        notices["guessed_encoding"] = [f"{table.path.name} is {guess}. {advice}"]
    images = table.image_folder or as_path(settings.images or table.path.parent)
    return Listing(table.path, images, rows, notices=notices, columns=header.names, table=table)


def _log_columns(table: Table) -> None:
    header = table.header
    titles = {role: header.titles[column].strip() for role, column in header.columns.items()}
    used = [f"{role} = {text}" if role in USUAL_TITLES else text for role, text in titles.items()]
    labels = zip(header.names, header.labels, strict=True)
    used += [f"{name} among the options" for name, column in labels if column == ABSENT]
    of_table = f" of {table.name}" if table.name else ""
    in_row = f", in row {header.number}" if header.number > 1 else ""
    _LOG.info("%s", shown(f"Columns{of_table}{in_row}: {', '.join(used)}", 400))


class _RowReader:
    """Turns a table's cells into `Row`s. Until they are found `wanted`, their labels are followed
    by the cells that `data.where` tests, so that a product's photos share those too."""

    def __init__(self, table: Table, settings: DataSettings) -> None:
        self._table = table
        self._header = header = table.header
        self._roles, self._delimiter = column_roles(settings), table.delimiter
        self.filters = [
            CellFilter(condition, separator_of(settings.separator, condition.column))
            for condition in read_conditions(settings.where)
        ]
        self._columns = [header.columns.get(role, ABSENT) for role in self._roles]
        roles = list(self._roles.items())
        self.titles = dict(roles[1 : len(header.labels) + 1] + roles[len(header.labels) + 3 :])
        self._last_column = max(header.columns.values())
        self._takes_lists = bool(settings.columns or settings.separator)
        usual_titles = [*USUAL_TITLES, *" ".join(USUAL_TITLES.values()).split()]
        keys = set(map(title_key, usual_titles + header.titles)) - {""}
        self._is_title = functools.lru_cache(2**16)(lambda text: title_key(text) in keys)
        self._shared = functools.cache(str)  # All rows with one label then hold one object.
        self._follow_header(header.titles)

    def _follow_header(self, titles: list[str]) -> None:
        self._width = len(titles)
        self._titled_width = max(n for n, title in enumerate(titles, start=1) if title.strip())

    def read(self) -> tuple[list[Row], list[Row]]:
        """Returns all rows, and those among them that have unusually few cells."""
        rows: list[Row] = []
        # A row's surplus is its number of cells less the header's.
        surplus_counts: collections.Counter[int] = collections.Counter()
        doubtful_surpluses: dict[int, int] = {}  # They go by the index in `rows`.
        for number, cells in self._table.rows():
            text = "".join(cells)
            # A shop quotes its cells well, and a description's lines may look like rows.
            if self._delimiter and "\n" in text and not self._header.shop:
                self._check_quotes(number, cells)
            row = self._parse(number, cells)
            if number == self._header.number or not (text.strip() or row.fault):
                continue
            if number < self._header.number:  # It is a title, unless the header was sorted too.
                if has_image_suffix(row.image):
                    rows.append(row._replace(fault=_ABOVE))
            elif self._is_repeated_header(row, cells):
                self._follow_header(cells)
            else:
                surplus = len(cells) - self._width
                surplus_counts[surplus] += 1
                if not row.fault and self._may_have_moved(cells) and self._is_wanted(row):
                    doubtful_surpluses[len(rows)] = surplus
                rows.append(row)

        # Some programs end every row with a delimiter, or only the header.
        usual = max(surplus_counts, key=lambda n: (surplus_counts[n], -abs(n)), default=0)
        short_rows = []
        for index, surplus in doubtful_surpluses.items():
            if surplus > max(usual, 0):
                rows[index] = rows[index]._replace(fault=_SHIFTED)
            elif surplus < min(usual, 0):
                short_rows.append(rows[index])
        return rows, short_rows

    def _parse(self, number: int, cells: list[str]) -> Row:
        texts = cells_at(cells, self._columns)
        label_count, fault = len(self._header.labels), ""
        if Unsaved in map(type, texts):
            fault = _UNSAVED
        elif Nested in map(type, texts):
            for index, (role, text) in enumerate(zip(self._roles, texts, strict=True)):
                is_tested, is_label = role.startswith(TESTED), 1 <= index <= label_count
                if not isinstance(text, Nested):
                    continue
                if text.values and (
                    is_tested or role == "image" or (is_label and self._takes_lists)
                ):
                    texts[index] = SEVERAL.join(text.values)
                elif not is_tested:
                    fault = fault or f"has several values for its {role}"
        elif self._delimiter and "".join(cells[self._titled_width :]).strip():
            fault = _SHIFTED if len(cells) > self._width else _UNTITLED
        image, *others = map(str.strip, texts)
        others = list(map(self._shared, others))
        split, group, *tested = others[label_count:]
        return Row(image, (*others[:label_count], *tested), split, group, number, fault)

    def wanted(self, rows: list[Row]) -> list[Row]:
        """Returns the rows that meet `data.where`, with their labels alone."""
        if not self.filters:
            return rows
        count = len(self._header.labels)
        return [row._replace(labels=row.labels[:count]) for row in filter(self._is_wanted, rows)]

    def _is_wanted(self, row: Row) -> bool:
        tested = row.labels[len(self._header.labels) :]
        verdicts = list(map(CellFilter.admits, self.filters, tested))
        # A row whose cells have moved or are unknown cannot be tested, so it stays to be named.
        return all(verdicts) or row.fault in (_ABOVE, _SHIFTED, _UNSAVED)

    def _may_have_moved(self, cells: list[str]) -> bool:
        """Says whether a delimiter too few or too many could have moved the row's labels."""
        if not self._delimiter or len(cells) == self._width:
            return False
        return len(cells) < self._width or bool("".join(cells[self._last_column + 1 :]).strip())

    def _check_quotes(self, number: int, cells: list[str]) -> None:
        """Refuses a cell of several lines that are rows: two stray quotes have joined them."""
        image_column = self._header.columns["image"]
        for column, cell in enumerate(cells):
            if "\n" not in cell or self._delimiter not in cell:
                continue
            rows = [line.split(self._delimiter) for line in cell.split("\n")]
            rows[0], rows[-1] = cells[:column] + rows[0], rows[-1] + cells[column + 1 :]
            rows = [row for row in rows if row != [""]]
            is_regular = len(rows) > 1 and all(len(row) == self._width for row in rows)
            images = (row[image_column].strip() for row in rows[1:] if len(row) > self._last_column)
            if is_regular or any(map(has_image_suffix, images)):
                last_number = number + "".join(cells[: column + 1]).count("\n")
                raise InputError(
                    f"{self._table.path}, row {number}: a cell starts with a quote that is closed "
                    f"only in row {last_number}, so the rows between would be part of it. "
                    'Remove that quote, or write "a" as """a""".'
                )

    def _is_repeated_header(self, row: Row, cells: list[str]) -> bool:
        """Says whether the row is the header of a joined file. One that differs is refused."""
        labels = row.labels[: len(self._header.labels)]
        if has_image_suffix(row.image) or not any(map(self._is_title, (row.image, *labels))):
            return False
        candidate = match_titles(row.number, cells, self._roles)
        columns = {role: matches for role, matches in candidate.matches.items() if matches}
        if columns == {role: [column] for role, column in self._header.columns.items()}:
            return True
        if not candidate.missing_count or (self._is_title(row.image) and any(labels)):
            raise InputError(
                f"{self._table.path}, row {row.number} is a second header, with other columns "
                f"than the first: {shown(', '.join(cells))}. Give the joined files the same "
                "columns, in the same order."
            )
        return False
