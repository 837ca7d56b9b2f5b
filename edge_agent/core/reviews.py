"""When a device tunes and judges its personal model: for each release, and as its data changes."""

from covey.job.personal import Personal
from covey.profile import Summary
from edge_agent.core.holdings import Holdings
from edge_agent.core.releases import Releases
from edge_agent.core.work import Personalise

_GROWTH = 1.1
_APART_SECONDS = 3600.0  # A store that is full changes without growing.


class Reviews:
    """It keeps no record: a restart costs one review, while the last winner goes on serving."""

    def __init__(self, holdings: Holdings, releases: Releases) -> None:
        self._holdings, self._releases = holdings, releases
        self._recipe: Personal | None = None
        self._summary: Summary | None = None
        self._at = 0.0
        self._may_be_personal = False
        """The served file may be, even from before a restart."""
        self.under_way = False

    def next(self, summary: Summary | None, now: float) -> list[Personalise]:
        """`summary` is None while the device is not free to train."""
        job, kit, releases = self._holdings.job, self._holdings.kit, self._releases
        self._may_be_personal |= bool(job and job.personal.layers)
        if releases.installing:
            self._recipe = None
        if self.under_way or releases.installing or not (job and kit and summary):
            return []
        # When the job turns them off, one last review puts the release back.
        live, last = releases.live, self._summary or summary
        recipe = job.personal if job.personal.layers else None
        ripe = summary.train >= _GROWTH * last.train or abs(now - self._at) >= _APART_SECONDS
        unchanged = recipe == self._recipe and not (ripe and summary != last)
        if unchanged if recipe else not self._may_be_personal:
            return []
        self._may_be_personal = recipe is not None
        self._recipe, self._summary, self._at = recipe, summary, now
        if live.weights not in self._holdings.ids:
            return []
        self.under_way = True
        return [Personalise(live, job, kit, self._holdings.weights(live.weights))]
