"""Keeps clips of a pipe's sound as WAV files, with a list of their checksums."""

import contextlib
import zlib
from pathlib import Path

import msgspec

from covey.data.losses import Losses
from covey.faults import Code
from covey.state.files import make_folder, read_file, write_atomically
from edge_agent.serving.kept_file import KeptFile

_WRITING = "keeping clips"


class ClipStore:
    """Opening it reads every clip, and sets aside those that are not as they were written."""

    def __init__(self, folder: Path, losses: Losses) -> None:
        self._folder, self._losses = folder, losses
        self._list = KeptFile(folder / ".clips", losses, "its clips can't be checked for damage")
        listed = msgspec.json.decode(self._list.read() or b"{}", type=dict[str, int])
        clips = sorted(folder.glob("[0-9]*.wav"))
        self._checksums = {path.name: zlib.crc32(read_file(path) or b"") for path in clips}
        if lost := [name for name, crc in listed.items() if self._checksums.get(name) != crc]:
            text = f"{len(lost)} clip(s) in {folder} were damaged or missing, such as {lost[0]}"
            losses.add("clips", Code.READINGS_LOST, f"{text}, and are lost", len(lost))
        for name in lost:
            self._checksums.pop(name, None)
            with contextlib.suppress(OSError):
                (folder / name).replace(folder / f"{name}.damaged")
        if self._checksums != listed:
            self._list.write(msgspec.json.encode(self._checksums))

    def add(self, clip: bytes, limit: float) -> int:
        """Returns how many it has ever kept. The oldest go, past `limit` bytes."""
        names = [*self._checksums]
        number = int(Path(names[-1]).stem) + 1 if names else 0
        old = names[: max(0, len(names) + 1 - int(limit // len(clip)))]
        try:
            make_folder(self._folder)
            write_atomically(self._folder / (name := f"{number:09}.wav"), clip)
            self._checksums[name] = zlib.crc32(clip)
            self._checksums = {k: v for k, v in self._checksums.items() if k not in old}
            self._list.write(msgspec.json.encode(self._checksums))
            for each in old:
                (self._folder / each).unlink(missing_ok=True)
        except OSError as error:
            text = f"can't keep clips in {self._folder}: {error.strerror}. Scoring goes on."
            self._losses.add(_WRITING, Code.DISK, text)
            return 0
        self._losses.end(_WRITING)
        return number + 1
