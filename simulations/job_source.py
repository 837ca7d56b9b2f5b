"""A job as it was given, so that it can be loaded again with other settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from covey.job import Job
from covey.job.toml_file import read_table
from covey.job_file import load_job, parse_job, with_settings
from simulations.studies.luggage import named_files
from simulations.studies.space import as_settings


@dataclass(frozen=True)
class JobSource:
    given: Path | Mapping[str, Any]
    settings: Sequence[str] = ()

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
