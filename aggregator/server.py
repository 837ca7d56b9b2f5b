"""The aggregator's shell: a fleet's, which also watches the job's file and compiles its model."""

from aggregator.brokers.choice import BrokerFlags
from aggregator.build import build
from aggregator.console.process import ConsoleProcess
from aggregator.core import Aggregator, Edited, PrivacyUnread
from aggregator.fleet.roster import FleetState
from aggregator.hosting import FleetShell
from aggregator.job_file import JobFile
from aggregator.jobs.profiling import Compile
from aggregator.jobs.uploads import UploadsArrived
from aggregator.overrides import OVERRIDES, read_overrides
from aggregator.tokens import KEY_FILE
from aggregator.upload_files import write_uploads
from covey.compiler.plan import check_architecture
from covey.errors import InputError
from covey.events import Tick
from covey.job import Job
from covey.reactor import Reactor
from covey.stages.rules import check_rule
from covey.state.folder import Database, load_secret
from covey.state.records import Records


class Server(FleetShell):
    """What `covey serve` runs."""

    def __init__(
        self,
        source: JobFile,
        flags: BrokerFlags,
        database: Database,
        reactor: Reactor,
        console: ConsoleProcess | None = None,
    ) -> None:
        folder, fleet = database.path.parent, Records(database).get("fleet", FleetState)
        if fleet and fleet.authority:
            raise InputError(
                f"{folder} is a gateway's state folder",
                "Run `covey gateway` on it, or give --state another folder.",
            )
        self._source, secret = source, load_secret(folder / KEY_FILE)
        self._stamp = self._settling = source.stamp()
        self._privacy_lines = source.privacy_lines()
        loaded = source.start(read_overrides(Records(database)))
        self.core = Aggregator(loaded.job, secret, database, reactor.now())
        self._check(loaded.job)
        self.core.records.put(OVERRIDES, loaded.overrides)
        super().__init__(self.core, secret, flags, database, reactor, console)
        self._write_uploads()

    def _check(self, job: Job) -> None:
        """Read the user's files that the job names, so that the core need open none."""
        if self.core.run.revisions.first is None:
            check_architecture(job)
        check_rule(job.aggregate)

    def _chores(self) -> None:
        super()._chores()
        # An editor may be halfway through saving, so the file must stand still for a moment.
        before, self._settling = self._settling, self._source.stamp()
        if before and before == self._settling and before != self._stamp:
            self._stamp = before
            self._reload_job()

    def _reload_job(self) -> None:
        try:
            loaded = self._source.reload(read_overrides(self.core.records))
            self._check(loaded.job)
            self.core.records.put(OVERRIDES, loaded.overrides)
            self._pending.append(Edited(loaded.job))
            self._privacy_lines = self._source.privacy_lines()
        except InputError as error:
            self.core.log.note("edit", f"the edited job was not applied: {error.one_line}")
            asks = set(self._source.privacy_lines()) - set(self._privacy_lines)
            self._pending.append(PrivacyUnread() if asks else Tick())

    def _write_uploads(self) -> None:
        try:
            write_uploads(self.core.records, self.core.run.settings.job, self.folder)
            self.core.log.note("uploads", "")
        except OSError as error:
            text = f"uploads wait, as {error.filename} can't be written: {error.strerror}"
            self.core.log.note("uploads", text)
        self._pending.append(Tick())

    def _carry_out(self, effect: object) -> None:
        if isinstance(effect, Compile):
            self._pending.insert(0, build(effect))
        elif isinstance(effect, UploadsArrived):
            self._write_uploads()
        else:
            super()._carry_out(effect)
