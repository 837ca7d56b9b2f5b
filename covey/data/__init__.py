"""Cuts a device's logs into windows: to train on, to score from files, or live.

All three take one road. `selection` picks the job's columns from a log, `resample` turns those
readings into complete rows, and `rows.window_ends` says where windows end. For training, the rows
wait in the `store`, and `index` lists their windows.
"""

from covey.data.cutter import WindowBatch
from covey.data.dataset import Dataset, open_dataset
from covey.data.feed import SensorFeed
from covey.data.follow import FileFollower
from covey.data.scan import scan_windows
from covey.data.view import Windows

__all__ = [
    "Dataset",
    "FileFollower",
    "SensorFeed",
    "WindowBatch",
    "Windows",
    "open_dataset",
    "scan_windows",
]
