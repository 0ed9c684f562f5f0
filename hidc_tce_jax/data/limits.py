"""The most that a data set may hold. docs/limits.md lists these."""

TABLE_BYTES = 2 * 10**9  # For a workbook, unpacked.
TABLE_ROWS = 5_000_000
CELL_LENGTH = 1_000_000
LABEL_LENGTH = 200
LABELS = 50_000  # Attributes, and objects.
PAIRS = 10_000_000  # Attributes times objects: the open world scores them all.
