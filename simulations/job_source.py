"""A job in forms that outlast one load: as it was given, and bundled with the files it names."""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from covey.job import Job
from covey.job.toml_file import read_table
from covey.job_file import load_job, named_files, parse_job, with_settings
from covey.state.files import read_file


@dataclass(frozen=True)
class JobSource:
    """A job file or table with its `--set` words, to load again with more of them."""

    given: Path | Mapping[str, Any]
    settings: Sequence[str] = ()

    @property
    def files(self) -> list[Path]:
        """Its own, if it has one, and those that it names."""
        own = [self.given] if isinstance(self.given, Path) else []
        return [*own, *named_files(self.load()).values()]

    def load(self, more: Sequence[str] = ()) -> Job:
        if isinstance(self.given, Path):
            return load_job(self.given, [*self.settings, *more])
        return parse_job(self.given, [*self.settings, *more])

    def table(self, more: Sequence[str] = ()) -> dict[str, Any]:
        """The keys that were set, with each file's full path, so that it can be saved anywhere."""
        table = read_table(self.given) if isinstance(self.given, Path) else self.given
        files = {
            ".".join(key): path.resolve() for key, path in named_files(self.load(more)).items()
        }
        return with_settings(table, [*self.settings, *more, *as_settings(files)])


@dataclass(frozen=True)
class JobBundle:
    """A job with the files that it names, for a worker that shares no folder with its sender."""

    encoded: bytes
    """A pickled job would forget which keys were left out, and so send devices longer settings."""
    files: dict[tuple[str, str], bytes | None]

    @classmethod
    def of(cls, job: Job) -> "JobBundle":
        files = {place: read_file(path) for place, path in named_files(job).items()}
        return cls(msgspec.msgpack.encode(job), files)

    @contextlib.contextmanager
    def opened(self) -> Iterator[Job]:
        """The job, with copies of its files. One that is here already is used in place."""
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


def as_settings(values: Mapping[str, Any], prefix: str = "") -> list[str]:
    """A table as the words that `--set` takes."""
    words = []
    for key, value in values.items():
        if isinstance(value, Mapping):
            words += as_settings(value, f"{prefix}{key}.")
        else:
            words.append(f"{prefix}{key}={json.dumps(value, ensure_ascii=False, default=_plain)}")
    return words


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
