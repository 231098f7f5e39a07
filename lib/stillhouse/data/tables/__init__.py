"""Files as streams of rows, readable again from the start of any extent."""

from collections.abc import Callable

from stillhouse.data.tables.base import BLOCK_ROWS, Extent, Row, Table
from stillhouse.data.tables.delimited import Delimited
from stillhouse.data.tables.json_document import JsonDocument
from stillhouse.data.tables.json_lines import JsonLines
from stillhouse.data.tables.parquet import Parquet
from stillhouse.store import StorePath

__all__ = ["BLOCK_ROWS", "TABLES", "Extent", "Row", "Table"]

TABLES: dict[str, Callable[[StorePath], Table]] = {
    ".parquet": Parquet,
    ".jsonl": JsonLines,
    ".ndjson": JsonLines,
    ".json": JsonDocument,
    ".csv": Delimited,
    ".tsv": Delimited,
}
