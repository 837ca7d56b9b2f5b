"""Which release a device serves, and when it tunes a personal model from that.

It keeps the release before, so a rollback needs no download.
"""

import hashlib
import math
from collections.abc import Callable

import msgspec

from covey.codec import Vector
from covey.events import Notice
from covey.faults import Code, Fault
from covey.job.release import Personal
from covey.memo import Memo
from covey.profile import Summary
from covey.revision import Revision
from covey.state.records import Records
from covey.wire.messages import NO_RELEASE, Release
from edge_agent.jobs.models import ModelStore
from edge_agent.jobs.work import Install, Installed, Personalise

_RETRY_SECONDS = 600.0
_GROWTH = 1.1
OWN_SETTLES_SECONDS = 10.0
_APART_SECONDS = 3600.0  # A store that is full changes without growing.


class _Served(msgspec.Struct):
    live: Release = NO_RELEASE
    previous: Release = NO_RELEASE


def _digest(model: bytes) -> bytes:
    return hashlib.sha256(model).digest()


class ServedRelease:
    """Rebuilds each release that is wanted, from the weights and the revision that it names."""

    def __init__(
        self, records: Records, models: ModelStore, is_signed: Callable[[Release], bool], memo: Memo
    ) -> None:
        self._records, self._models, self._memo = records, models, memo
        self._is_signed = is_signed
        self._served = records.get("releases", _Served) or _Served()
        # Installing it again at each start mends a model file that was lost or damaged.
        self.wanted = self._served.live if self._served.live.number else None
        self.installing: Release | None = None
        self.refused: tuple[int, Fault] | None = None
        self.retry_at = math.inf

    @property
    def live(self) -> Release:
        return self._served.live

    @property
    def revision(self) -> Revision | None:
        """That of the live release."""
        live, revisions = self.live, self._models.revisions
        return revisions[live.revision] if live.number and live.revision in revisions else None

    @property
    def was_rolled_back(self) -> bool:
        return self._served.previous.number > self.live.number

    @property
    def in_use(self) -> list[Release]:
        return list(filter(None, [self.live, self._served.previous, self.wanted, self.installing]))

    def want(self, release: Release | None) -> None:
        self.wanted = None if release == (self.installing or self.live) else release

    def next_install(self) -> Install | Installed | None:
        """The work to do, or at once, a refusal."""
        release, models = self.wanted, self._models
        if release is None or self.installing is not None:
            return None
        if release.number and models.fault and release.revision not in models.revisions:
            self.wanted = None
            return Installed(release, models.fault)
        if release.number and not models.has([release.revision], [release.weights]):
            return None
        self.wanted, install = None, Install(release)
        if release.number:
            # The live one was checked when it came.
            if release != self.live and not self._is_signed(release):
                return Installed(release, Fault(Code.UNSIGNED))
            model = models.version(release.revision, release.weights)
            file = self._memo(
                Revision.render, model.revision, model.weights, release.number, release.metadata
            )
            if self._memo(_digest, file) != release.digest:
                return Installed(release, Fault(Code.NOT_AS_SIGNED))
            served = self.revision.data.channels if self.revision else ()
            install = Install(release, models.job, model, file, served)
        self.installing = release
        return install

    def on_installed(self, event: Installed, now: float) -> Notice:
        release, self.installing = event.release, None
        if event.fault:
            self.refused, self.retry_at = (release.number, event.fault), now + _RETRY_SECONDS
            return Notice(f"release {release.number} was not installed: {event.fault}", True)
        self.forget_refusal()
        if release != self.live:
            self._served = _Served(release, self.live)
            self._records.put("releases", self._served)
        return Notice(f"serving release {release.number}" if release.number else "serving no model")

    def forget_refusal(self) -> None:
        """The cause, such as a full disk, may have passed."""
        self.refused, self.retry_at = None, float("inf")


class PersonalSchedule:
    """A personal model is tuned and judged for each release, and as the device's data changes.

    It keeps no record: a restart costs one tuning, while the last winner goes on serving.
    """

    def __init__(
        self, models: ModelStore, release: ServedRelease, own: Callable[[], Vector | None]
    ) -> None:
        """`own` gives any weights that the job's algorithm has made for the device."""
        self._models, self._release, self._own = models, release, own
        self.wake_at = math.inf
        self._recipe: Personal | None = None
        self._summary: Summary | None = None
        self._at = 0.0
        self._may_be_personal = False
        """The served file may be, even from before a restart."""
        self.under_way = False

    def on_done(self) -> None:
        self.under_way = False

    def on_own_changed(self, now: float) -> None:
        """While rounds follow each other quickly, they are judged only with each release."""
        self.wake_at = now + OWN_SETTLES_SECONDS

    def next(self, summary: Summary | None, now: float) -> list[Personalise]:
        """`summary` is None while the device is not free to train."""
        job, installing, live = self._models.job, self._release.installing, self._release.live
        self._may_be_personal |= self._models.has_personal_models
        if installing or now >= self.wake_at:
            self._recipe, self.wake_at = None, self.wake_at if now < self.wake_at else math.inf
        if self.under_way or installing or not self._may_be_personal:
            return []
        if not (job and summary and [*self._models.revisions]):
            return []
        # When the job turns them off, one last turn puts the release back.
        last = self._summary or summary
        recipe = job.personal if self._models.has_personal_models else None
        ripe = summary.train >= _GROWTH * last.train or abs(now - self._at) >= _APART_SECONDS
        unchanged = recipe == self._recipe and not (ripe and summary != last)
        if recipe and unchanged:
            return []
        self._may_be_personal = recipe is not None
        self._recipe, self._summary, self._at = recipe, summary, now
        held = self._models.has([live.revision], [live.weights])
        if not (held and self._models.revisions[live.revision].is_trainable):
            return []
        self.under_way = True
        model = self._models.version(live.revision, live.weights)
        # An operator who has rolled a release back does not want what came of it either.
        usable = (
            model.revision.graph == self._models.revisions.graph
            and not self._release.was_rolled_back
        )
        return [Personalise(live, job, model, self._own() if usable else None)]
