"""Columns that are in a log's path, as Hive and pyarrow write them: `label=walk/0.parquet`."""

import os
from pathlib import Path
from urllib.parse import unquote

from covey.job.data import Data
from covey.logs.names import find_column, words

_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_LABEL_WORDS = frozenset(
    "label labels class activity target gesture exercise fault state status mode condition "  # noqa: SIM905
    "occupancy failure category anomaly y".split()
)


def partitions_of(path: Path) -> dict[str, str]:
    """The value of each `key=value` folder above the file. The nearest holds."""
    text = os.fsencode(os.path.abspath(path)).decode(errors="replace")
    pairs = (folder.partition("=") for folder in text.split(os.sep)[:-1])
    return {
        unquote(key): "" if value == _NO_VALUE else unquote(value)
        for key, mark, value in pairs
        if key and mark
    }


def is_column(key: str, data: Data) -> bool:
    """Whether a job names this partition, or it could be a label. `year=2025` is no reading."""
    named = filter(None, (data.target, data.group, *data.channels))
    return bool(_LABEL_WORDS.intersection(words(key))) or any(
        find_column(name, [key], data, "") for name in named
    )
