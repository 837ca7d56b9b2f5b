"""The fleet's jobs as an operator sees them: where each stands, its settings and its history."""

from typing import Any

import msgspec

from aggregator.fleet.job_list import read_jobs
from aggregator.fleet.roster import Device
from aggregator.jobs.records import read_edits
from aggregator.moments import moment
from aggregator.monitoring.job_state import JobState
from aggregator.monitoring.privacy import total_spent
from covey.job.section import in_full
from covey.privacy.ledger import read_ledger
from covey.state.records import Records


class HistoryEntry(msgspec.Struct):
    """One change of a job, by an operator or by the job itself."""

    revision: int
    time: str
    text: str


class JobStatus(msgspec.Struct):
    """One job, as `covey jobs --json` gives it."""

    name: str
    task: str
    revision: int
    round: int
    rounds: int
    release: int | None
    done: bool
    devices: int
    """How many it is for."""
    epsilon_spent: float | None
    settings: dict[str, Any]
    history: list[HistoryEntry]
    """Its last 200 changes."""


class Jobs(msgspec.Struct):
    """The document of `covey jobs --json`."""

    jobs: list[JobStatus]
    retired: list[JobStatus]
    epsilon_spent: float | None
    """By all the jobs that have a budget, retired ones included."""


def read_job_list(records: Records) -> Jobs:
    roster, found = records.each("device/", Device), Jobs([], [], total_spent(records))
    for listed in read_jobs(records):
        state = JobState(listed, records, roster)
        assert state.job is not None
        live, edits = state.releases.live, read_edits(state.records)
        status = JobStatus(
            state.name,
            state.job.model.task,
            state.term.revision,
            state.progress.round,
            state.last_round,
            live.number if live else None,
            state.run.done,
            0 if state.retired else len(state.enrolled),
            read_ledger(state.records).spent if state.job.privacy.epsilon else None,
            in_full(state.job),
            [HistoryEntry(each.revision, moment(each.time), each.text) for each in edits],
        )
        (found.retired if state.retired else found.jobs).append(status)
    return found
