"""Whether a device can work: what its logs hold, and what holds it back."""

import math

from covey.conventions import Conventions
from covey.events import Notice
from covey.faults import Fault
from covey.job import Job
from covey.profile import Summary
from edge_agent.jobs.work import Hold, Surveyed


class Readiness:
    """The last survey of the logs, when the next is due, and each hold."""

    def __init__(self, survey_every: float) -> None:
        self._every, self._survey_at = survey_every, 0.0
        self._surveyed: Surveyed | None = None
        self.surveying = False
        self._holds: dict[str, Fault | None] = {}
        self._kept: dict[str, float] = {}

    @property
    def known(self) -> bool:
        return self._surveyed is not None

    @property
    def summary(self) -> Summary | None:
        return self._surveyed.summary if self._surveyed else None

    @property
    def conventions(self) -> Conventions | None:
        found = self._surveyed.conventions if self._surveyed else None
        return None if found == Conventions() else found

    @property
    def sketch(self) -> bytes:
        return self._surveyed.sketch if self._surveyed else b""

    @property
    def unknown(self) -> dict[str, int] | None:
        return self._surveyed.unknown if self._surveyed else None

    @property
    def new_class(self) -> bool:
        return bool(self._surveyed and self._surveyed.new_class)

    @property
    def repeats(self) -> bool:
        """Whether the logs are looked at again and again. In a rehearsal they never change."""
        return self._every < math.inf

    @property
    def behind(self) -> int:
        return self._surveyed.behind if self._surveyed else 0

    @property
    def data_fault(self) -> Fault | None:
        """Why its logs give it nothing to train on."""
        return self._surveyed.reason if self._surveyed else None

    @property
    def notices(self) -> tuple[Fault, ...]:
        return self._surveyed.notices if self._surveyed else ()

    @property
    def hold(self) -> Fault | None:
        """Why it is kept from all work, and not only from training."""
        return next(filter(None, self._holds.values()), None) if self._holds else None

    @property
    def survey_at(self) -> float:
        if self.surveying:
            return math.inf
        return max(self._survey_at, *self._kept.values()) if self._kept else self._survey_at

    def keep_windows(self, work: str, until: float) -> None:
        """Work that takes turns must find the same windows in each, so no survey comes between."""
        self._kept[work] = until

    def survey_again(self, *, forget: bool) -> None:
        self._survey_at = 0.0
        if forget:
            self._surveyed = None
            self._kept.clear()

    def begin_survey(self) -> None:
        self.surveying, self._survey_at = True, math.inf

    def on_surveyed(self, event: Surveyed, job: Job | None, now: float) -> list[Notice]:
        # Timed from its end, or logs that are slow to read would leave no time for work.
        self.surveying, self._survey_at = False, min(self._survey_at, now + self._every)
        if event.job != job:
            return []
        before, self._surveyed = self._surveyed or Surveyed(event.job, None), event
        said = _lines_for(before)
        return [Notice(text, True) for text in _lines_for(event) if text not in said]

    def on_hold(self, event: Hold) -> list[Notice]:
        before, self._holds[event.source] = self._holds.get(event.source), event.reason
        if self._holds[event.source] == before:
            return []
        return [Notice(f"resting: {event.reason}" if event.reason else "free to work again")]


def _lines_for(survey: Surveyed) -> list[str]:
    """For the device's log. A notice with no detail of its own only sums up the notes."""
    faults = filter(None, (survey.reason, *(each for each in survey.notices if each.detail)))
    return [*dict.fromkeys([*map(str, faults), *survey.notes])]
