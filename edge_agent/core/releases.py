"""Which release a device serves. It keeps the one before, so a rollback needs no download."""

import hashlib

import msgspec

from covey.events import Notice
from covey.reuse import reusable
from covey.state.records import Records
from covey.wire.envelope import GarbageError, verify
from covey.wire.messages import NO_RELEASE, Release
from edge_agent.core.holdings import Holdings
from edge_agent.core.work import Install, Installed

_RETRY_SECONDS = 600.0


class _Served(msgspec.Struct):
    live: Release = NO_RELEASE
    previous: Release = NO_RELEASE


@reusable
def _digest(model: bytes) -> bytes:
    return hashlib.sha256(model).digest()


class Releases:
    def __init__(self, records: Records, holdings: Holdings, authority: bytes = b"") -> None:
        self._records, self._holdings, self._authority = records, holdings, authority
        self._served = records.get("releases", _Served) or _Served()
        # Installing it again at each start mends a model file that was lost or damaged.
        self.wanted = self._served.live if self._served.live.number else None
        self.installing: Release | None = None
        self.refused: tuple[int, str] | None = None
        self.retry_at = float("inf")

    @property
    def live(self) -> Release:
        return self._served.live

    @property
    def weights_in_use(self) -> list[bytes]:
        releases = self._served.live, self._served.previous, self.wanted, self.installing
        return [release.weights for release in releases if release]

    def want(self, release: Release | None) -> None:
        self.wanted = None if release == (self.installing or self.live) else release

    def next_install(self) -> Install | Installed | None:
        release, kit = self.wanted, self._holdings.kit
        if release is None or self.installing is not None:
            return None
        if kit is None:
            self.wanted = None
            return Installed(release, self._holdings.fault) if self._holdings.fault else None
        if release.number and release.weights not in self._holdings.ids:
            return None
        self.wanted, model, weights = None, None, None
        if release.number and self._authority:
            try:
                verify(self._authority, release.signature, release.signed)
            except GarbageError:
                return Installed(release, "the aggregator did not sign it; check the gateway")
        if release.number:
            weights = self._holdings.weights(release.weights)
            model = kit.render(weights, release.number, release.metadata)
            if _digest(model) != release.digest:
                return Installed(release, "the rebuilt file is not the one that was signed")
        self.installing = release
        return Install(release, kit, model, self._holdings.job, weights)

    def on_installed(self, event: Installed, now: float) -> Notice:
        release, self.installing = event.release, None
        if event.fault:
            self.refused, self.retry_at = (release.number, event.fault[:1000]), now + _RETRY_SECONDS
            return Notice(f"release {release.number} was not installed: {event.fault}", True)
        self.forget_refusal()
        if release != self.live:
            self._served = _Served(release, self.live)
            self._records.put("releases", self._served)
        return Notice(f"serving release {release.number}" if release.number else "serving no model")

    def forget_refusal(self) -> None:
        """The cause, such as a full disk, may have passed."""
        self.refused, self.retry_at = None, float("inf")
