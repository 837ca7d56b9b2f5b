"""One job's small records, read once for everything that reports on it."""

from dataclasses import dataclass
from functools import cached_property

from aggregator.fleet.job_list import ListedJob
from aggregator.fleet.roster import Device
from aggregator.jobs.live_quality import reports_on
from aggregator.jobs.records import LiveReport, Participation, Progress, RunState, Term
from aggregator.jobs.releases import ReleaseStore
from covey.job import Job
from covey.operator_log import read_notes
from covey.state.records import Records


@dataclass(frozen=True)
class JobMember:
    """A device that the job is for."""

    device: Device
    part: Participation


class JobState:
    """`job` is None at a gateway that has none yet."""

    def __init__(self, listed: ListedJob, fleet: Records, roster: list[Device]) -> None:
        self.number, self.name, self.retired = listed.number, listed.name, listed.retired
        self.records = records = listed.records(fleet)
        self.job = records.get("job", Job)
        self.term = records.get("term", Term) or Term()
        self.run = records.get("run", RunState) or RunState()
        self.progress = records.get("progress", Progress) or Progress()
        self.releases, self.notes = ReleaseStore(records), read_notes(records)
        self.parts = {x.address: x for x in records.each("participant/", Participation)}
        everyone = (
            JobMember(x, self.parts.get(x.address) or Participation(x.address)) for x in roster
        )
        self.members = [each for each in everyone if not each.part.outside]

    @cached_property
    def enrolled(self) -> list[JobMember]:
        return [each for each in self.members if not each.device.revoked]

    @property
    def last_round(self) -> int:
        return self.term.last_round(self.job) if self.job else 0

    @property
    def classifies(self) -> bool:
        return bool(self.releases.live and self.releases.live.classes)

    @cached_property
    def reports(self) -> dict[str, LiveReport]:
        """Of the devices that serve a live release, by address."""
        catalogue, entries = self.releases.catalogue, self.releases.entries
        live = {entries[x].number for x in (catalogue.live, *catalogue.cohorts.values()) if x}
        return reports_on((each.part for each in self.enrolled), live)
