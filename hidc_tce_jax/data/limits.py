"""The most that a data set may hold. docs/reference.md lists these."""

from etils import epath

from feature_extraction.common.errors import InputError

TABLE_BYTES = 2 * 10**9  # A workbook or a packed text is measured unpacked.
TABLE_ROWS = 5_000_000
CELL_LENGTH = 1_000_000
JSON_KEYS = 1000
LABEL_LENGTH = 200
LABELS = 50_000  # It holds for attributes, for objects, and for all other columns together.
COLUMNS = 64
PROMPTS = 300_000  # It holds for a vocabulary that is given without data.
VALUES_IN_A_CELL = 32
PAIRS = 10_000_000  # The open world scores every attribute with every object.


def check_table_size(path: epath.Path, size: int) -> None:
    if size > TABLE_BYTES:
        raise InputError(f"{path} holds {size:,} bytes; the limit is {TABLE_BYTES:,}.")


def check_row_count(path: epath.Path, rows: int) -> None:
    if rows > TABLE_ROWS:
        raise InputError(f"{path} has more than the limit of {TABLE_ROWS:,} rows.")
