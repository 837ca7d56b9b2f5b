"""Whether a device can work: what its logs hold, and what holds it back."""

import math

from covey.events import Notice
from covey.profile import Summary
from edge_agent.core.discretion import Discretion
from edge_agent.core.holdings import Holdings
from edge_agent.core.work import Hold, Survey, Surveyed


class Condition:
    def __init__(self, holdings: Holdings, discretion: Discretion, survey_every: float) -> None:
        self._holdings, self._discretion, self._every = holdings, discretion, survey_every
        self._surveyed: Surveyed | None = None
        self._survey_at = 0.0
        self.surveying = False
        self._holds: dict[str, str] = {}
        self.drift = ""

    @property
    def known(self) -> bool:
        return self._surveyed is not None

    @property
    def summary(self) -> Summary | None:
        return self._surveyed.summary if self._surveyed else None

    @property
    def behind(self) -> int:
        return self._surveyed.behind if self._surveyed else 0

    @property
    def _barred(self) -> str:
        return self._holdings.fault or self._discretion.unmet

    @property
    def blames_data(self) -> bool:
        return bool(self._surveyed and self._surveyed.reason and not self._barred)

    @property
    def reason(self) -> str:
        data = self._surveyed.reason if self._surveyed else ""
        return next(filter(None, [self._barred, data, *self._holds.values()]), "")[:1000]

    @property
    def held(self) -> bool:
        """Whether it is kept from all work, and not only from training."""
        return bool(self._barred or any(self._holds.values()))

    @property
    def wake_at(self) -> float:
        return self._survey_at if self._holdings.job and not self.surveying else math.inf

    def look_again(self, *, forget: bool) -> None:
        self._survey_at = 0.0
        if forget:
            self._surveyed = None

    def next_survey(self, now: float) -> list[Survey]:
        if self._holdings.job is None or now < self.wake_at:
            return []
        self.surveying, self._survey_at = True, math.inf
        return [Survey(self._holdings.job, self._holdings.kit)]

    def on_surveyed(self, event: Surveyed, now: float) -> list[Notice]:
        # Timed from its end, or logs that are slow to read would leave no time for work.
        self.surveying, self._survey_at = False, min(self._survey_at, now + self._every)
        if event.job != self._holdings.job:
            return []
        before, self._surveyed = self._surveyed or Surveyed(event.job, None), event
        said = ("", before.reason, *before.notes)
        return [Notice(text, True) for text in (event.reason, *event.notes) if text not in said]

    def on_hold(self, event: Hold) -> list[Notice]:
        before, self._holds[event.source] = self._holds.get(event.source, ""), event.reason
        if event.reason == before:
            return []
        return [Notice(f"resting: {event.reason}" if event.reason else "free to work again")]

    def news(self) -> tuple[object, ...]:
        """What the aggregator should hear at once when it changes."""
        summary = self.summary
        has_data = summary and (summary.train > 0, summary.held_out > 0)
        classes = summary and self._holdings.kit is None and tuple(summary.classes)
        return self.reason, self.held, self.drift, has_data, classes, self.behind
