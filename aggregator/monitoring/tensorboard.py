"""TensorBoard's event files, written from the aggregator's records.

A file is a row of TFRecords, each an `Event` message with one round's or one candidate's figures.
TensorBoard follows a file as it grows, so events are appended. The records are the truth: each
start begins a new file from them, and so does a file that has grown large.
"""

import struct
import time
from collections.abc import Mapping
from pathlib import Path

from aggregator.jobs.journal import Round, read_rounds
from aggregator.jobs.releases import ReleaseStore
from covey.plan.protobuf import bytes_field, integer_field
from covey.state.records import Records

FOLDER = "tensorboard"
_LARGEST_FILE = 16 << 20
_NAME = "events.out.tfevents.{}.covey"

# Field numbers and keys from TensorBoard's event.proto and summary.proto.
_WALL_TIME_KEY, _STEP, _FILE_VERSION, _SUMMARY = b"\x09", 2, 3, 5
_VALUE, _TAG, _SIMPLE_VALUE_KEY = 1, 1, b"\x15"
_SESSION_LOG, _STATUS, _START = 7, 1, 1
_LARGEST_FLOAT = 3.4e38


class EventLog:
    """It writes into `folder`/tensorboard."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / FOLDER
        self._path: Path | None = None
        self._round = self._serial = 0

    def catch_up(self, records: Records) -> None:
        """Append whatever is new in the records."""
        path, self._path = self._path, None  # After a failed write, the file may end in a stump.
        if path is None or not path.exists() or path.stat().st_size > _LARGEST_FILE:
            path = self._begin(after=path)
        events = []
        for each in read_rounds(records, self._round):
            events.append(_event(each.closed, each.round, _summary(_figures(each))))
            self._round = each.round
        for entry in ReleaseStore(records).entries.values():
            if entry.serial > self._serial and entry.metrics:
                group = f"held_out {entry.cohort}".rstrip()
                scores = {f"{group}/{name}": value for name, value in entry.metrics.items()}
                events.append(_event(entry.created, entry.round, _summary(scores)))
                self._serial = entry.serial
        if events:
            with path.open("ab") as file:
                file.write(b"".join(events))
        self._path = path

    def _begin(self, after: Path | None) -> Path:
        """The file before stays, as a reader that loses the one that it is in reads no further."""
        self._folder.mkdir(exist_ok=True)
        for old in set(self._folder.glob(_NAME.format("*"))) - {after}:
            old.unlink()
        # TensorBoard reads files in the order of their names, and never goes back to one.
        path = self._folder / _NAME.format(f"{time.time():.6f}")
        version = bytes_field(_FILE_VERSION, b"brain.Event:2")
        # The start of a session tells a reader to drop what it has, since it all comes again.
        start = bytes_field(_SESSION_LOG, integer_field(_STATUS, _START))
        path.write_bytes(_event(time.time(), 0, version) + _event(time.time(), 0, start))
        self._round = self._serial = 0
        return path


def _figures(each: Round) -> dict[str, float | None]:
    return {
        "train/loss": each.loss,
        "train/merged": each.merged,
        "train/chosen": each.chosen,
        "traffic/megabytes": each.spent / 1e6,
        "traffic/ratio": each.dense / each.spent if each.spent else None,
    }


def _summary(scalars: Mapping[str, float | None]) -> bytes:
    values = [
        bytes_field(_TAG, tag.encode()) + _SIMPLE_VALUE_KEY + struct.pack("<f", value)
        for tag, value in scalars.items()
        if value is not None and abs(value) < _LARGEST_FLOAT
    ]
    return bytes_field(_SUMMARY, b"".join(bytes_field(_VALUE, each) for each in values))


def _event(seconds: float, step: int, content: bytes) -> bytes:
    message = _WALL_TIME_KEY + struct.pack("<d", seconds) + integer_field(_STEP, step) + content
    length = struct.pack("<Q", len(message))
    return length + _checksum(length) + message + _checksum(message)


def _crc_row(value: int) -> int:
    for _ in range(8):
        value = value >> 1 ^ 0x82F63B78 * (value & 1)
    return value


_CRC_TABLE = [_crc_row(byte) for byte in range(256)]


def _checksum(content: bytes) -> bytes:
    """CRC-32C, which zlib lacks, rotated and offset as a TFRecord wants it."""
    crc = 0xFFFFFFFF
    for byte in content:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
