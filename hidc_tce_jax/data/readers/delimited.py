"""Reads CSV and its kin as a table."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

from etils import epath

from feature_extraction.common.errors import InputError, first_line
from hidc_tce_jax.data import limits
from hidc_tce_jax.data.listing import NumberedRows, Table
from hidc_tce_jax.data.readers.text_files import decode_lines

DELIMITERS = ",;\t|"
# `reporting.tables` writes this apostrophe, so that a spreadsheet does not run a cell as a formula.
_FORMULA_GUARD = re.compile(r"^'(?='*\s*[=+@\t\r-])")


class DelimitedTable(Table):
    def __init__(self, path: epath.Path, content: bytes, encoding: str, delimiter: str) -> None:
        self.path, self.content, self.encoding, self.delimiter = path, content, encoding, delimiter

    def read(self) -> NumberedRows:
        dialect: dict[str, Any] = {"delimiter": self.delimiter, "skipinitialspace": True}
        csv.field_size_limit(max(csv.field_size_limit(), limits.CELL_LENGTH))
        number, row_lines = 1, []

        def lines() -> Iterator[str]:
            # With a blank line at the end, a quote that the last line leaves open spans two lines.
            decoded = decode_lines(io.BytesIO(self.content), self.encoding)
            for line in itertools.chain(decoded, ["\n"]):
                row_lines.append(line)
                yield line

        try:
            for cells in csv.reader(lines(), **dialect):
                # A stray quote within one line is harmless. Across lines it would swallow rows.
                if len(row_lines) > 1:
                    list(csv.reader(row_lines, strict=True, **dialect))
                if "'" in "".join(row_lines):
                    cells = [_FORMULA_GUARD.sub("", cell) for cell in cells]
                yield number, cells
                number += len(row_lines)
                row_lines.clear()
        except csv.Error as error:
            raise InputError(
                f"{self.path}, row {number}: a quote is not closed, or a cell is longer than "
                f"{limits.CELL_LENGTH:,} characters ({first_line(error)})."
            ) from error
