"""A fleet that is given as arrays or data frames, laid out as a folder of logs."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from covey.data.in_memory import holds_windows, write_log
from covey.datasets import example_spec
from covey.errors import InputError
from covey.job import Job
from covey.job.traits import Trait
from covey.sources import source_of
from covey.state.files import folder_name


def _by_device(fleet: Any) -> dict[str, Any]:
    if fleet is None or isinstance(fleet, str | os.PathLike):
        return {}
    named = (
        fleet.items()
        if isinstance(fleet, Mapping)
        else enumerate(fleet, 1)
        if isinstance(fleet, list)
        else [("data", fleet)]
    )
    return {folder_name(str(name)): table for name, table in named}


def settings_for(job: Job, *fleets: Any) -> list[str]:
    """Windows that come ready cut are written end to end, so none may start inside another."""
    cut = {holds_windows(table) for each in fleets for table in _by_device(each).values()}
    return [f"data.stride={job.data.window}"] if True in cut else []


def as_logs(fleet: Any, job: Job, folder: Path) -> Path:
    """A path stays as it is."""
    if isinstance(fleet, str | os.PathLike):
        return Path(fleet)
    if Trait.ROWS not in source_of(job.data).gives:
        raise InputError("sound and images are read from files", "Give their folder.")
    if not (tables := _by_device(fleet)):
        raise InputError("the fleet has no devices", "Give a table for each, by its name.")
    if not isinstance(fleet, Mapping | list):  # As one file, whose groups are then its devices.
        write_log(fleet, example_spec(job), path := folder.with_suffix(".csv"))
        return path
    for name, table in tables.items():
        (folder / name).mkdir(parents=True)
        write_log(table, example_spec(job), folder / name / "data.csv")
    return folder
