"""A job with the files that it names, for a worker that shares no folder with its sender."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from covey.job import Job
from covey.job_file import FILE_KEYS
from covey.state.files import read_file


def named_files(job: Job) -> dict[tuple[str, str], Path]:
    """By section and key."""
    values = {(name, key): getattr(getattr(job, name), key) or "" for name, key in FILE_KEYS}
    return {key: Path(x) for key, x in values.items() if x.lower().endswith((".py", ".onnx"))}


@dataclass(frozen=True)
class Luggage:
    encoded: bytes
    """A pickled job would forget which keys were left out, and so send a longer brief."""
    files: dict[tuple[str, str], bytes | None]

    @classmethod
    def of(cls, job: Job) -> "Luggage":
        files = {place: read_file(path) for place, path in named_files(job).items()}
        return cls(msgspec.msgpack.encode(job), files)

    @contextlib.contextmanager
    def opened(self) -> Iterator[Job]:
        """A file that is here already is used in place, with whatever lies beside it."""
        job = msgspec.msgpack.decode(self.encoded, type=Job)
        with tempfile.TemporaryDirectory(prefix="covey-") as folder:
            for (name, key), path in named_files(job).items():
                content = self.files[name, key]
                if content is not None and read_file(path) != content:
                    copy = Path(folder, name, key, path.name)
                    copy.parent.mkdir(parents=True)
                    copy.write_bytes(content)
                    job = replace(job, **{name: replace(getattr(job, name), **{key: str(copy)})})
            yield job
