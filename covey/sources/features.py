"""Runs a trunk once for each of a device's images, and keeps the features that it gives."""

import contextlib
import dataclasses
import hashlib
import os
import zlib

import numpy as np

from covey.data import Windows
from covey.faults import Code
from covey.predictor import Predictor
from covey.revision import Revision
from covey.sources.clips import ClipFile, ClipTable
from covey.state.files import read_file, write_atomically


def through_trunk(windows: Windows, revision: Revision) -> Windows:
    """The windows as the revision's own graph takes them."""
    if revision.trunk is None:
        return windows
    assert isinstance(windows.table, ClipTable)
    return dataclasses.replace(windows, table=_Features(windows.table, revision))


def _key(clip: ClipFile) -> int:
    """It outlasts a move to another folder, as when an image is given its label."""
    named = os.fsencode(f"{clip.path.name} {clip.stamp.modified} {clip.stamp.size}")
    return int.from_bytes(hashlib.sha256(named + str(clip.stamp.inode).encode()).digest()[:8])


class _Features:
    def __init__(self, table: ClipTable, revision: Revision) -> None:
        assert revision.trunk is not None
        self._table, self._trunk, self._id = table, revision.trunk, revision.trunk_id
        values = "values", "<f4", (revision.trunk.features, 1)
        self._record = np.dtype([("key", "<u8"), ("crc", "<u4"), values])
        self._file = table.cache and table.cache / "views" / f"{self._id.hex()}.features"

    def gather(self, starts: np.ndarray, length: int) -> np.ndarray:
        table = self._table
        if self._id not in table.features:
            table.features.clear()  # Those of an earlier trunk are on disk.
            table.features[self._id] = self._stored()
        known, keys = table.features[self._id], [_key(table.clips[x]) for x in table.homes(starts)]
        if not known.keys() >= set(keys):
            self._run_trunk(known)
        return np.array([known[key] for key in keys], np.float32).reshape(
            -1, self._trunk.features, 1
        )

    def _stored(self) -> dict[int, np.ndarray]:
        """The file is written anew if it is damaged, or mostly of images that have gone."""
        content = read_file(self._file) if self._file else None
        if self._file is None or content is None:
            return {}
        records = np.frombuffer(content, self._record, len(content) // self._record.itemsize)
        sound = records[[zlib.crc32(each["values"]) == each["crc"] for each in records]]
        kept = sound[np.isin(sound["key"], np.array([*map(_key, self._table.clips)], np.uint64))]
        if damaged := not content or sound.nbytes < len(content):
            text = f"{self._file} was damaged. It is only a cache, and is built again."
            self._table.losses.add("features", Code.FILE_REBUILT, text)
        if damaged or 2 * len(kept) < len(records):
            with contextlib.suppress(OSError):
                write_atomically(self._file, kept.tobytes()) if len(kept) else self._file.unlink()
        return dict(zip(kept["key"].tolist(), kept["values"], strict=True))

    def _run_trunk(self, known: dict[int, np.ndarray]) -> None:
        """For all the new images at once, so that the trunk is not in memory for long."""
        model, table = Predictor(self._trunk.render(), "the trunk"), self._table
        for clip, first in zip(table.clips, table.firsts, strict=False):
            if (key := _key(clip)) not in known:
                [known[key]] = model(table.gather(np.array([first]), clip.rows))
                if self._file:
                    with contextlib.suppress(OSError):  # It is only a cache.
                        self._file.parent.mkdir(parents=True, exist_ok=True)
                        with self._file.open("ab") as file:
                            values = known[key].astype("<f4")
                            record = key, zlib.crc32(values.tobytes()), values
                            file.write(np.array(record, self._record).tobytes())
