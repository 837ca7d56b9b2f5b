"""A job's file, as `covey serve` watches it or `covey apply` sends it, with its overrides.

A `--set` stands until `--unset` names its key, or the job file's own value for that key changes:
whichever a person did last is what they want.
"""

import contextlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aggregator.audit import job_values
from aggregator.controls import Override
from aggregator.fleet.job_list import read_jobs
from aggregator.overrides import read_overrides
from covey.errors import InputError, did_you_mean
from covey.job import Job
from covey.job.toml_file import MAX_JOB_BYTES, read_table
from covey.job_file import FILE_KEYS, load_job, with_settings
from covey.privacy.strictness import privacy_lines
from covey.state.records import Records


@dataclass(frozen=True)
class LoadedJob:
    """A job, and the overrides that went into it, by key."""

    job: Job
    overrides: dict[str, Override]


@dataclass(frozen=True)
class JobFile:
    """A job's file, with this start's `--set` and `--unset`."""

    path: Path
    settings: tuple[str, ...] = ()
    unset: tuple[str, ...] = ()

    def stamp(self) -> tuple[int, int] | None:
        try:
            status = os.stat(self.path)
        except OSError:
            return None
        return status.st_mtime_ns, status.st_size

    def privacy_lines(self) -> list[str]:
        """Those that may be meant for privacy, even if the file is not valid."""
        with contextlib.suppress(OSError), self.path.open(errors="replace") as file:
            return privacy_lines(file.read(MAX_JOB_BYTES))
        return []

    def standing(self, records: Records) -> dict[str, Override]:
        """The overrides that stand for the fleet's job of this one's name."""
        name = with_settings(read_table(self.path), self.settings).get("name")
        same = (job for job in read_jobs(records) if job.name == str(name))
        return next((read_overrides(job.records(records)) for job in same), {})

    def start(self, earlier: Mapping[str, Override]) -> LoadedJob:
        """This start's flags replace the earlier overrides of their keys."""
        named = [*self.unset, *map(_key, self.settings)]
        loaded = self.reload({k: v for k, v in earlier.items() if not _is_under(k, named)})
        keys = job_values(loaded.job)
        for name in self.unset:
            if not any(_is_under(key, [name]) for key in (*keys, *earlier)):
                raise InputError(
                    f"--unset {name} names no key",
                    f"`covey status` lists those that are set.{did_you_mean(name, keys)}",
                )
        return loaded

    def reload(self, earlier: Mapping[str, Override]) -> LoadedJob:
        table, given = read_table(self.path), {_key(each): each for each in self.settings}
        kept = {
            key: each
            for key, each in earlier.items()
            if key not in given and each.replaces == _own_value(table, key)
        }
        remembered = [f"{key}={each.value}" for key, each in kept.items()]
        try:
            job = load_job(self.path, [*remembered, *self.settings])
        except InputError as error:
            if not kept:
                raise
            hint = f"An earlier --set gave {', '.join(remembered)}; --unset KEY drops one."
            raise InputError(error.cause, f"{error.fix} {hint}") from None
        # The next start may be from another folder, so a path is kept as it was found.
        paths = {f"{name}.{key}": getattr(getattr(job, name), key) for name, key in FILE_KEYS}
        for key, setting in given.items():
            value = json.dumps(paths[key], ensure_ascii=False) if key in paths else None
            value = value or setting.partition("=")[2]
            kept[key] = earlier.get(key) or Override(value, _own_value(table, key))
        return LoadedJob(job, kept)


def _key(setting: str) -> str:
    return setting.partition("=")[0].strip()


def _is_under(key: str, names: list[str]) -> bool:
    return any(f"{key}.".startswith(f"{name}.") for name in names)


def _own_value(table: Any, key: str) -> str:
    for part in key.split("."):
        table = table.get(part) if isinstance(table, dict) else None
    return json.dumps(table, sort_keys=True, default=str)
