"""Live sound from a pipe: WAV as `arecord` writes it, or raw 16-bit samples."""

import io
import math
import queue
import struct
import sys
import threading
import time
import wave
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from covey.data import WindowBatch
from covey.data.losses import Losses
from covey.errors import InputError
from covey.faults import Code, Fault
from covey.job.data import Aliases, Data
from covey.sources import source_of
from covey.sources.clips import batches_of
from covey.sources.sound import MOST_CHANNELS, RATES, SoundDecoder, mixed, resampled
from edge_agent.serving.clip_store import ClipStore
from edge_agent.serving.places import Pipe

_READ_SECONDS, _MOST_WAITING = 0.25, 240
_CLIP_SECONDS, _FIRST_CLIPS, _CLIPS_APART = 10, 60, 600.0
_SILENT_SECONDS = 10.0
_SAMPLES = {(1, 16): ("<i2", 2.0**-15), (1, 32): ("<i4", 2.0**-31), (3, 32): ("<f4", 1.0)}
"""By WAV's format and bits: the type of a sample, and what full scale makes it."""
_EXTENSIBLE = 0xFFFE
_LONGEST_HEADER = 1 << 16


class Samples(NamedTuple):
    """A piece of a stream."""

    stream: int
    """Counts the times that the pipe was opened."""
    rate: int
    frames: np.ndarray


class PcmPipe:
    """A thread reads it, and keeps some clips to train on: the first ten minutes, then a 60th."""

    def __init__(self, pipe: Pipe, folder: Path, wake: Callable[[], None], losses: Losses) -> None:
        self._pipe, self._clips, self._wake = pipe, ClipStore(folder, losses), wake
        self._waiting: queue.Queue[Samples] = queue.Queue(_MOST_WAITING)
        self._clip: list[np.ndarray] = []
        self._clip_at = 0.0
        self.limit = Data(channels=("",)).store_mb * 1e6
        self.fault, self.heard_at, self.wake_at = "", time.time(), math.inf
        self.pieces: list[Samples] = []
        """Those of the last `poll`."""
        threading.Thread(target=self._run, name="pipe", daemon=True).start()

    def poll(self, now: float, faulty: bool) -> None:
        self.pieces = [self._waiting.get() for _ in range(self._waiting.qsize())]
        self.heard_at = now if self.pieces else self.heard_at

    def close(self, now: float, faulty: bool) -> None:
        pass

    def _run(self) -> None:
        for stream in range(sys.maxsize if self._pipe.path else 1):
            try:  # A named pipe is opened again when its writer has gone.
                with open(self._pipe.path or 0, "rb") as file:
                    self._read(file, stream)
            except (OSError, struct.error, InputError) as error:
                self.fault = f"can't read the pipe: {getattr(error, 'strerror', None) or error}"
                time.sleep(1)

    def _read(self, file: BinaryIO, stream: int) -> None:
        rest, rate, channels, kind = file.read(12), self._pipe.rate, self._pipe.channels, (1, 16)
        if rest[:4] == b"RIFF":
            rest, (rate, channels, kind) = b"", _header(file)
        (dtype, scale), self._clip, self.fault = _SAMPLES[kind], [], ""
        frame = channels * kind[1] // 8
        while content := file.read(frame * round(rate * _READ_SECONDS)):
            whole = len(content := rest + content) // frame * frame
            samples, rest = np.frombuffer(content[:whole], dtype), content[whole:]
            piece = Samples(
                stream, rate, (samples.astype(np.float32) * scale).reshape(-1, channels)
            )
            self._waiting.put(piece)
            self._wake()
            self._keep(piece)

    def _keep(self, piece: Samples) -> None:
        if time.monotonic() < self._clip_at:
            return
        self._clip.append(piece.frames)
        if len(self._clip) * _READ_SECONDS < _CLIP_SECONDS:
            return
        frames, self._clip, content = np.concatenate(self._clip), [], io.BytesIO()
        with wave.open(content, "wb") as clip:
            clip.setparams((frames.shape[1], 2, piece.rate, 0, "NONE", ""))
            clip.writeframes(
                (np.nan_to_num(frames) * 2**15).clip(-(2**15), 2**15 - 1).astype("<i2").tobytes()
            )
        kept = self._clips.add(content.getvalue(), self.limit)
        self._clip_at = time.monotonic() + _CLIPS_APART * (kept >= _FIRST_CLIPS)


def _header(file: BinaryIO) -> tuple[int, int, tuple[int, int]]:
    """The rate, the channels and the kind of sample. It reads up to the first sample."""
    tag = channels = rate = bits = 0
    while (chunk := struct.unpack("<4sI", file.read(8)))[0] != b"data":
        content = file.read(min(chunk[1] + chunk[1] % 2, _LONGEST_HEADER))
        if chunk[0] == b"fmt ":
            tag, channels, rate, _, _, bits = struct.unpack_from("<HHIIHH", content)
            tag = struct.unpack_from("<H", content, 24)[0] if tag == _EXTENSIBLE else tag
    if (tag, bits) not in _SAMPLES or rate not in RATES or not 0 < channels <= MOST_CHANNELS:
        raise InputError("its sound is not of 16 or 32 bits, at 100 Hz or more")
    return rate, channels, (tag, bits)


class PipeSource:
    """One job's windows from the pipe."""

    wake_at = math.inf

    def __init__(self, pipe: PcmPipe) -> None:
        self._pipe, self.fault, self._stream = pipe, "", -1
        self._frames, self._first, self._next = np.zeros((0, 1), np.float32), 0, 0
        """The frames that windows still need, the number of the first, and the next window's."""
        self._data: Data | None = None

    def read_as(self, data: Data) -> bool:
        is_sound = getattr(source_of(data), "decoder", None) is SoundDecoder
        self._data, self._stream = data if is_sound else None, -1
        self.fault = "" if is_sound else "--sensors is a pipe of sound, and this job takes none"
        self._pipe.limit = data.store_mb * 1e6
        return True

    def use_aliases(self, aliases: Aliases) -> None:
        pass

    def poll(self, now: float, hold_back: bool) -> Sequence[WindowBatch]:
        try:
            return [
                x for piece in self._pipe.pieces if self._data for x in self._add(piece, self._data)
            ]
        except InputError as error:
            self.fault = error.one_line
            return ()

    def _add(self, piece: Samples, data: Data) -> list[WindowBatch]:
        frames, rate = mixed(piece.frames, len(data.channels), "the pipe"), piece.rate
        if piece.stream != self._stream:
            self._stream, self._frames, self._first, self._next = piece.stream, frames[:0], 0, 0
        self._frames, self.fault, wanted = (
            np.concatenate([self._frames, frames]),
            "",
            data.rate or rate,
        )

        def held(first: int, stop: int) -> np.ndarray:
            return self._frames[first - self._first : stop - self._first]

        rows = (self._first + len(self._frames)) * wanted // rate
        first, stop = self._next, max(self._next, 1 + (rows - data.window) // data.step)
        batches = [
            *batches_of(data, "pipe", lambda *x: resampled(held, rate, data, *x), rows, first, stop)
        ]
        kept = stop * data.step if rate == wanted else (stop * data.step // wanted - 4) * rate
        spare = min(len(self._frames), kept - self._first)
        if spare > 0:  # Resampling looks back a little.
            self._frames, self._first = self._frames[spare:], self._first + spare
        self._next = stop
        return batches

    def absent(self) -> Sequence[str]:
        return ()

    def idle(self, now: float) -> Fault | None:
        return None

    def stopped(self, now: float) -> Fault | None:
        silent = now - self._pipe.heard_at > _SILENT_SECONDS
        return Fault(Code.SILENT_PIPE) if silent or self.fault else None

    def mark(self, now: float) -> None:
        pass  # A pipe keeps nothing for an agent that is away.
