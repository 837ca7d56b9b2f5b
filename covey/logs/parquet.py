"""Reads Parquet files, if pyarrow is installed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from covey.errors import InputError
from covey.logs.frame import Frame, SkipCounts, text_column
from covey.logs.limits import (
    MAX_COLUMNS,
    MAX_NESTING,
    most_unpacked,
    too_deep,
    too_many_columns,
    unpacks_too_far,
)
from covey.logs.text import to_utf8

MAGIC = b"PAR1"


def parquet_frames(path: Path, tally: SkipCounts) -> Iterator[Frame]:
    """The file's rows. They are numbered from 1, in place of lines."""
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise InputError(
            f"{path} is Parquet, which needs pyarrow", "Run: pip install pyarrow"
        ) from None
    try:
        with pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
            if len(file.schema) > MAX_COLUMNS:
                raise too_many_columns(str(path))
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            # A run of equal values takes no room even in an unpacked page, so rows count too.
            unpacked = sum(max(each.total_byte_size, each.num_rows) for each in groups)
            if unpacked > most_unpacked(path.stat().st_size):
                raise unpacks_too_far(str(path))
            row, size = 1, max(64, (1 << 16) // max(4, len(file.schema)))
            for batch in file.iter_batches(size, use_threads=False):
                table = pa.Table.from_batches([batch])
                for _ in range(MAX_NESTING):
                    table = table.flatten()
                if any(pa.types.is_struct(kind) for kind in table.schema.types):
                    raise too_deep(str(path))
                columns = {
                    name: _cells(column)
                    for name, column in zip(table.column_names, table.columns, strict=True)
                    if not pa.types.is_nested(column.type)
                }
                yield Frame(columns, np.arange(row, row + len(table)), tally, marks_known=False)
                row += len(table)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(
            f"{path} can't be read as Parquet: {error}", "Has its writer finished with it?"
        ) from None


def _cells(column: Any) -> np.ndarray:
    import pyarrow as pa

    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    kind = column.type
    if pa.types.is_duration(kind):
        return column.to_numpy() / np.timedelta64(1, "s")
    if pa.types.is_timestamp(kind):
        zone = "UTC" if kind.tz else "naive"
        return np.datetime_as_string(column.to_numpy(), timezone=zone).astype("S35")  # type: ignore[call-overload]
    if pa.types.is_floating(kind):
        return column.to_numpy()  # In its own width, in which 0.1 is still written 0.1.
    if pa.types.is_integer(kind) or pa.types.is_decimal(kind):
        return column.cast(pa.float64(), safe=False).to_numpy()
    return text_column(map(_as_text, column.to_pylist()))


def _as_text(cell: Any) -> str:
    """As the same table's CSV has it. Older writers store text as plain bytes."""
    if isinstance(cell, bytes):
        return to_utf8(cell, "utf-8").decode(errors="replace")
    return "" if cell is None else str(cell)
