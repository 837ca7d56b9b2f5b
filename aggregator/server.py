"""The aggregator's shell: a fleet's, which also watches a job's file and compiles models."""

from collections.abc import Collection
from pathlib import Path

from aggregator.brokers.choice import BrokerFlags
from aggregator.build import try_to_build
from aggregator.console.process import ConsoleProcess
from aggregator.core import Aggregator, Edited, PrivacyUnread
from aggregator.fleet.job_list import read_jobs
from aggregator.fleet.roster import FleetState
from aggregator.hosting import FleetShell
from aggregator.job_file import JobFile, LoadedJob
from aggregator.jobs.revising import Compile
from aggregator.jobs.settings import graph_keys
from aggregator.jobs.uploads import UploadsArrived
from aggregator.key_file import load_key
from aggregator.upload_files import uploads_folder, write_uploads
from covey.commands.log import follow_clock
from covey.compiler.plan import check_architecture
from covey.errors import InputError
from covey.events import Tick
from covey.job import Job
from covey.reactor import Reactor
from covey.stages.rules import check_rule
from covey.state.folder import Database
from covey.state.records import Records


class Server(FleetShell):
    """What `covey serve` runs."""

    _stamp: object
    _settling: object
    _privacy_lines: Collection[str]
    _watched: str

    def __init__(
        self,
        source: JobFile | None,
        flags: BrokerFlags,
        database: Database,
        reactor: Reactor,
        console: ConsoleProcess | None = None,
        after: "Server | None" = None,
    ) -> None:
        """`after` is the one that this process ran before, whose watch on the file goes on."""
        folder, fleet = database.path.parent, Records(database).get("fleet", FleetState)
        if fleet and fleet.authority:
            raise InputError(
                f"{folder} is a gateway's state folder",
                "Run `covey gateway` on it, or give --state another folder.",
            )
        follow_clock(reactor)
        self._source, secret = source, load_key(folder, Records(database))
        self.core = Aggregator(None, secret, database, reactor.now())
        if source and after:
            self._stamp, self._settling, self._watched = (
                after._stamp,
                after._settling,
                after._watched,
            )
            self._privacy_lines = after._privacy_lines
        elif source:
            self._stamp = self._settling = source.stamp()
            self._privacy_lines = source.privacy_lines()
            self.core.start_with(self._checked(source.start(source.standing(self.core.records))))
        elif not read_jobs(self.core.records):
            raise no_job(folder)
        super().__init__(self.core, secret, flags, database, reactor, console)
        self._write_uploads()

    def _checked(self, loaded: LoadedJob) -> Edited:
        """Read the user's files that the job names, so that the core need open none."""
        job, run = loaded.job, self.core.runs.get(loaded.job.name)
        if run is None or run.revisions.profiling or graph_keys(run.settings.job, job):
            check_architecture(job)
        check_rule(job.aggregate)
        self._watched = job.name
        return Edited(job, loaded.overrides)

    def _chores(self) -> None:
        super()._chores()
        if source := self._source:
            # An editor may be halfway through saving, so the file must stand still for a moment.
            before, self._settling = self._settling, source.stamp()
            if before and before == self._settling and before != self._stamp:
                self._stamp = before
                self._reload_job(source)

    def _reload_job(self, source: JobFile) -> None:
        try:
            self._pending.append(self._checked(source.reload(source.standing(self.core.records))))
            self._privacy_lines = source.privacy_lines()
        except InputError as error:
            self.core.log.note("file", f"the edited job was not applied: {error.one_line}")
            asks = set(source.privacy_lines()) - set(self._privacy_lines)
            self._pending.append(PrivacyUnread(self._watched) if asks else Tick())

    def _write_uploads(self) -> None:
        try:
            for job in read_jobs(self.core.records):
                records = job.records(self.core.records)
                write_uploads(records, records.need("job", Job), uploads_folder(self.folder, job))
            self.core.log.note("uploads", "")
        except OSError as error:
            text = f"uploads wait, as {error.filename} can't be written: {error.strerror}"
            self.core.log.note("uploads", text)
        self._pending.append(Tick())

    def _carry_out(self, effect: object) -> None:
        if isinstance(effect, Compile):
            self._pending.insert(0, try_to_build(effect, len(self.core.runs)))
        elif isinstance(effect, UploadsArrived):
            self._write_uploads()
        else:
            super()._carry_out(effect)


def no_job(folder: Path) -> InputError:
    return InputError(f"{folder} holds no job yet", "Give one: covey serve JOB.")
