"""From one compiled model to the next: ask for a profile, have it compiled, and start from it.

Meanwhile no round opens, and the live release goes on serving.
"""

from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from aggregator.jobs.next_profile import next_profile
from aggregator.jobs.profiling import Profiled, Profiling
from aggregator.jobs.records import Edit, Progress, read_edits
from aggregator.jobs.settings import JobSettings, graph_keys
from aggregator.jobs.splitting import SplitModels
from covey.codec import Vector
from covey.events import Clock
from covey.job import Job
from covey.job.section import in_full
from covey.profile import Profile
from covey.revision import Revision, RevisionStore
from covey.state.records import Records

_EDITS_KEPT = 200
_OF_THE_DATA = "data.", "privacy.", "model.classes"


@dataclass(frozen=True, slots=True)
class Trained:
    """The model that a revision starts from."""

    job: Job
    revision: Revision
    weights: Vector


@dataclass(frozen=True, slots=True)
class Compile:
    """An effect: build the plan, which may read the user's files, and send back `Compiled`."""

    owner: int
    job: Job
    profile: Profile
    last: Trained | None = None


@dataclass(frozen=True, slots=True)
class Compiled:
    """An event: a revision, packed, and its first weights."""

    owner: int
    revision: bytes
    weights: Vector
    carried: float = 0.0
    """The share of those that are the last model's."""
    trunk: bytes = b""
    whole: bytes = b""
    """If the revision is a split model's front. The weights are always the whole's."""


@dataclass(frozen=True, slots=True)
class NotCompiled:
    """An event: why the model can't be built."""

    owner: int
    reason: str


class _Built(msgspec.Struct):
    job: Job
    """As it was when the newest graph was compiled."""
    graph: bytes
    seeks_classes: bool = False
    """Devices have labels that the model lacks, so it is to be compiled again in any case."""


@dataclass(eq=False)
class Revising:
    """Knows which graph the job calls for, and asks for it to be compiled."""

    _settings: JobSettings
    _revisions: RevisionStore
    _halves: SplitModels
    _profiling: Profiling
    _progress: Progress
    _records: Records
    _clock: Clock

    def __post_init__(self) -> None:
        self._built = self._records.get("built", _Built)
        if self._built is None and self._revisions.first:  # The graph is the stored job's.
            self.on_compiled(self._settings.term.graph or b"")

    @property
    def last(self) -> Revision | None:
        """The newest compiled revision, even while the next is awaited."""
        return self._revisions[self._built.graph] if self._built else None

    @property
    def keys(self) -> list[str]:
        """Those that have changed since it was compiled."""
        return graph_keys(self._built.job, self._settings.job) if self._built else []

    @property
    def seeks_classes(self) -> bool:
        return bool(self._built and self._built.seeks_classes)

    @property
    def wanted_graph(self) -> bytes | None:
        """None if a new one is called for."""
        if self._built is None:
            return self._settings.term.graph
        return None if self.keys or self.seeks_classes else self._built.graph

    def seek_classes(self, seek: bool) -> None:
        assert self._built is not None
        self._save(replace(self._built, seeks_classes=seek))

    def on_compiled(self, graph: bytes) -> None:
        self._save(_Built(self._settings.job, graph))

    def _save(self, built: _Built) -> None:
        self._built = built
        self._records.put("built", msgspec.structs.asdict(built) | {"job": in_full(built.job)})

    def record(self, text: str, *, revision: bool) -> None:
        """Add to the job's history. A `revision` gets the next number."""
        term = self._settings.term
        if revision:
            self._settings.set_term(term := replace(term, revision=term.revision + 1))
        edits = [*read_edits(self._records), Edit(term.revision, self._clock.now, text)]
        self._records.put("edits", edits[-_EDITS_KEPT:])

    def skip_profiling(self, *, always: bool) -> None:
        """No device need be asked unless the edit is about its data."""
        job, profiling = self._settings.job, self._profiling
        about_data = self.seeks_classes or any(key.startswith(_OF_THE_DATA) for key in self.keys)
        awaited = self.last and self._revisions.profiling and not profiling.compiling
        if awaited and (always or not about_data):
            profiling.found, profiling.compiling = Profiled(job, None), True

    def drain(self) -> list[Compile]:
        found, self._profiling.found = self._profiling.found, None
        return [self._compile(found)] if found else []

    def rehearsal(self) -> Compile | None:
        """About what will be compiled, with no device asked. None if this is its first model."""
        return self._compile(Profiled(self._settings.job, None)) if self._built else None

    def _compile(self, found: Profiled) -> Compile:
        if self._built is None or (last := self.last) is None:
            assert found.profile is not None
            return Compile(self._settings.number, found.job, found.profile)
        weights = self._halves.joined(last.graph, self._progress.head)
        trained = Trained(self._built.job, self._revisions[last.whole_graph], weights)
        profile = next_profile(found.job, last, found.profile)
        return Compile(self._settings.number, found.job, profile, trained)
