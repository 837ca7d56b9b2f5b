"""An operator's questions about a channel or a release, put to devices while training goes on."""

import contextlib
import math
from dataclasses import dataclass

import numpy as np

from aggregator.controls import Calibrate, Stats
from aggregator.jobs.findings import FleetRanges, StatsResult
from aggregator.jobs.participants import Participant, Participants
from aggregator.jobs.polls import Poll, Polls
from aggregator.jobs.releases import ReleaseRecord
from aggregator.jobs.settings import JobSettings
from covey.errors import CoveyError, InputError, did_you_mean
from covey.events import Clock
from covey.job.traits import Trait
from covey.queries import histogram, ranges
from covey.revision import RevisionStore
from covey.state.records import Records
from covey.wire.instructions import Query

_MOST_AT_ONCE = 4
_RESULTS_KEPT = 20


@dataclass(eq=False)
class StatsQueries:
    """The open questions of `covey stats` and `covey export`."""

    _settings: JobSettings
    _participants: Participants
    _revisions: RevisionStore
    _polls: Polls
    _records: Records
    _clock: Clock

    def __post_init__(self) -> None:
        self._open = self._polls.resume_all("stats")

    @property
    def wake_at(self) -> float:
        return min((poll.deadline for poll in self._open), default=math.inf)

    def ask(self, stats: Stats) -> str:
        data = self._settings.job.data
        if data.rate or data.size:
            raise InputError("sound and images have no readings to count", "Ask a job of tables.")
        if stats.channel not in data.channels:
            raise InputError(
                f'the job has no channel "{stats.channel}"',
                f"Its channels are: {', '.join(data.channels):.300}."
                + did_you_mean(stats.channel, data.channels),
            )
        chosen = [each.address for each in self._able(stats.cohort, stats.seconds)]
        edges = np.linspace(*stats.range, stats.bins + 1).tolist() if stats.range else []
        numbers = (float(data.channels.index(stats.channel)), *edges)
        revision = self._revisions.name_for(data)
        query = Query(
            self._polls.new_id(), "histogram", 0, b"", numbers, None, stats.seconds, revision
        )
        self._put(stats, histogram.Histogram().with_room(query, self._revisions[revision]), chosen)
        return f"asked {len(chosen):,} devices about {stats.channel}"

    def calibrate(self, asked: Calibrate, release: ReleaseRecord) -> str:
        able, names = self._able(release.cohort, asked.seconds), "\0".join(asked.tensors).encode()
        count = self._polls.stages.scorer_count(len(able))
        chosen = self._participants.sample(able, count, f"ranges {release.serial}")
        query = Query(
            self._polls.new_id(),
            "ranges",
            0,
            release.weights,
            seconds=asked.seconds,
            revision=release.revision,
            frame=names,
        )
        self._put(
            asked, ranges.TensorRanges().with_room(query, self._revisions[query.revision]), chosen
        )
        return f"asked {len(chosen):,} devices for the ranges of release {release.number}"

    def _put(self, asked: Stats | Calibrate, query: Query, chosen: list[str]) -> None:
        self._records.put(f"asked/{query.id}", asked)
        self._open.append(
            self._polls.open(f"stats/{query.id}", query, sorted(chosen), asked.seconds)
        )

    def _able(self, cohort: str | None, seconds: float) -> list[Participant]:
        stages = self._polls.stages
        if Trait.EXACT_SUMS in stages.hides:
            raise InputError(
                "exact statistics would be outside the budget of privacy.epsilon",
                "Ask a fleet whose job does not set it.",
            )
        if self._settings.stopped:
            raise InputError("training has stopped, and no device is asked", "See `covey status`.")
        if self._revisions.current is None:
            raise InputError("the job has no model yet", "`covey status` says what it waits for.")
        if len(self._open) >= _MOST_AT_ONCE:
            raise InputError(f"{_MOST_AT_ONCE} questions are open already", "Wait for one to end.")
        members = self._participants.members(cohort or "")
        chosen = [each for each in members if each.can_answer(self._clock.now + seconds)]
        if not chosen:
            raise InputError(
                f"no device {'in reach can answer' if members else f'has the tag {cohort}'}",
                "`covey status --json` shows each device's tags and state.",
            )
        if len(chosen) < stages.least_devices:
            raise InputError(
                f"{len(chosen)} device(s) can answer, and privacy.min_group is "
                f"{stages.least_devices}",
                "Ask a larger cohort, or when more devices are in reach.",
            )
        return chosen

    def advance(self) -> None:
        for poll in [each for each in self._open if each.over()]:
            self._conclude(poll, sum(self._polls.stages.sums(poll)))
            self._open.remove(poll)
            poll.close()

    def abandon(self) -> None:
        """Each question ends as if nobody had answered."""
        for poll in self._open:
            self._conclude(poll, None)
            poll.close()
        self._open = []

    def _conclude(self, poll: Poll, total: np.ndarray | int | None) -> None:
        records, query = self._records, poll.subject
        assert isinstance(query, Query)
        asked: Stats | Calibrate = records.need(f"asked/{query.id}", Stats | Calibrate)  # type: ignore[arg-type]
        sums = total if isinstance(total, np.ndarray) else None
        records.delete(f"asked/{query.id}")
        if isinstance(asked, Calibrate):
            found = {} if sums is None else ranges.ranges_from(sums, asked.tensors)
            records.put(f"stats/{asked.id}", FleetRanges(poll.useful, found))
        else:
            profile, spread = self._revisions[query.revision].profile, None
            if sums is not None:
                with contextlib.suppress(CoveyError):
                    spread = histogram.describe(sums, query, profile, asked.quantiles, asked.bins)
            result = StatsResult(asked.channel, asked.cohort, poll.asked, poll.useful, spread)
            records.put(f"stats/{asked.id}", result)
        for key in records.names("stats/")[:-_RESULTS_KEPT]:
            records.delete(key)
