"""A device's readings: kept as they came, and cut into windows to train on or to predict from.

    logs, payloads -> store -> a job's view (cache) -> index -> Windows

`store` keeps the bytes, and knows no job. `log_rows` and `payload_rows` read them as a job says:
`columns` picks its channels and `resample` completes each row. For training, `intake` puts those
rows in the `cache` and `index` lists their windows. For prediction, `follow`, `feed` and `scan`
cut the same rows into windows as they pass.
"""

from covey.data.cutter import WindowBatch
from covey.data.dataset import Dataset
from covey.data.feed import SensorFeed
from covey.data.follow import FileFollower
from covey.data.scan import scan_windows
from covey.data.store import Payload, ReadingStore, open_store
from covey.data.view import Windows

__all__ = [
    "Dataset",
    "FileFollower",
    "Payload",
    "ReadingStore",
    "SensorFeed",
    "WindowBatch",
    "Windows",
    "open_store",
    "scan_windows",
]
