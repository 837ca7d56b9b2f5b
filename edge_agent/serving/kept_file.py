"""What serving keeps in the state folder: small files, each with a checksum and a spare copy."""

import contextlib
import zlib
from pathlib import Path

from covey.data.losses import Losses
from covey.faults import Code
from covey.state.files import read_file, write_atomically

_MAGIC = b"covey\n"


class KeptFile:
    """One record. Damage to it, and a write that fails, go to `losses`."""

    def __init__(self, path: Path, losses: Losses, if_lost: str) -> None:
        """`if_lost` says what it costs to lose both copies."""
        self._path, self._spare = path, path.with_name(f"{path.name}.spare")
        self._losses, self._if_lost = losses, if_lost
        self.unsaved = False
        """Whether the last write failed."""

    def read(self) -> bytes:
        """Empty if it was never written, or is lost. A damaged copy is mended from the other."""
        own, spare = read_file(self._path), read_file(self._spare)
        if spare is None and (own is None or own.startswith(b"{")):
            return own or b""  # An earlier release's is plain JSON.
        sound = [each for each in map(_content, (own, spare)) if each is not None]
        if not sound:
            text = f"{self._path} and its spare copy were damaged, so {self._if_lost}"
            self._losses.add(str(self._path), Code.SERVING_RECORD_LOST, text)
            return b""
        if len(sound) == 1:
            bad = self._path if _content(own) is None else self._spare
            text = f"{bad} was damaged or missing, and is restored from its other copy"
            self._losses.add(str(self._path), Code.FILE_REBUILT, text)
            self.write(sound[0])
        return sound[0]

    def write(self, content: bytes, *, durable: bool = True) -> None:
        """If not `durable`, it waits for no disk, and a power cut may bring back the spare."""
        framed, subject = _framed(content), f"writing {self._path}"
        part = self._path.with_name(f".{self._path.name}.part")
        try:
            if durable:
                write_atomically(self._spare, framed)
                write_atomically(self._path, framed)
            else:
                part.write_bytes(framed)
                part.replace(self._path)
        except OSError as error:
            with contextlib.suppress(OSError):
                part.unlink()
            text = f"can't write {self._path}: {error.strerror}. Serving goes on, and tries again."
            self._losses.add(subject, Code.DISK, text)
            self.unsaved = True
        else:
            self._losses.end(subject)
            self.unsaved = False


def _framed(content: bytes) -> bytes:
    return _MAGIC + zlib.crc32(content).to_bytes(4) + content


def _content(framed: bytes | None) -> bytes | None:
    content = (framed or b"")[len(_MAGIC) + 4 :]
    return content if framed == _framed(content) else None
