"""What a job's traffic is forecast from, and the weights that its next step leads from."""

import math
from dataclasses import dataclass

from aggregator.jobs.history import History
from aggregator.jobs.participants import Participant, Participants
from aggregator.jobs.records import Progress, Term
from aggregator.jobs.releases import ReleaseStore
from aggregator.jobs.settings import JobSettings
from covey.algorithms import algorithm_of, first_algorithm
from covey.codec import Vector, weights_id
from covey.job.traits import Trait
from covey.plan import seeded_weights
from covey.revision import ID_BYTES, RevisionStore
from covey.stages.allowance import Outlook, suits_differences
from covey.wire.messages import split_ids

_JOINING_BYTES = 2000
"""To enrol, get the settings, and describe its data."""


def _holding(participant: Participant) -> tuple[bytes, bytes] | None:
    said, there = participant.reported, participant.device.reachable(math.inf)
    return (said.setup[ID_BYTES:], said.weights) if there and participant.takes_part else None


@dataclass(frozen=True)
class Forecasting:
    """Reads the job's parts, and changes none."""

    _settings: JobSettings
    _participants: Participants
    _revisions: RevisionStore
    _history: History
    _releases: ReleaseStore

    @property
    def _behind_workers(self) -> int:
        """Beyond one for each. It is their links that are metered, and not their worker's."""
        workers = (
            x for x in self._participants.gateways if x.device.worker and not x.device.revoked
        )
        return sum(each.device_count - 1 for each in workers)

    def base(self, progress: Progress) -> Vector | None:
        """Weights that every device holds or can make, if steps are to be differences from them."""
        job, current = self._settings.job, self._revisions.current
        algorithm, live = algorithm_of(job), self._releases.live_for(progress.cohort)
        if current is None or algorithm.talks or Trait.UPDATES not in algorithm.gives:
            return None
        if not suits_differences(job, len(self._participants) + self._behind_workers):
            return None
        if live and self._revisions[live.revision].graph == current.graph:
            return self._history.weights(live.weights)
        # A head that was solved before the first round may not fit in a difference.
        seeded = seeded_weights(current.plan) if first_algorithm(job) is algorithm else None
        return seeded if seeded is not None and self._history.is_seeded(seeded) else None

    def outlook(self, progress: Progress, before: Term, chosen: int) -> Outlook:
        """`before` is what had been done when these rounds began."""
        participants, revisions, base = self._participants, self._revisions, self.base(progress)
        model_bytes, holders = revisions.codec.lossless_bytes, participants.index.tally(_holding)
        done, differences = progress.round - before.rounds_before, base is not None
        if workers := participants.workers():
            chosen += sum(min(participants.share_of(x), x.device_count) - 1 for x in workers)
            devices = holders.total() + self._behind_workers
            return Outlook(
                model_bytes,
                done,
                min(chosen, devices),
                devices,
                spent=0,
                dense=0,
                owed=devices * (revisions.packed_bytes + _JOINING_BYTES),
                differences=differences,
                releases_due=2,
                measured=False,
            )
        start = progress.head if base is None else weights_id(base)
        distances, current, owed = self._history.distances(start, model_bytes), revisions.current, 0
        for (setup, held), count in holders.items():
            behind = min(distances.get(each, model_bytes) for each in (b"", *split_ids(held)))
            lacks_revision = not current or current.id not in setup
            owed += count * (behind + revisions.packed_bytes * lacks_revision)
        return Outlook(
            model_bytes,
            done,
            chosen,
            max(holders.total(), chosen),
            spent=participants.spent - before.spent_before,
            dense=participants.dense - before.dense_before,
            owed=owed,
            differences=differences,
            releases_due=self._releases_due(progress),
        )

    def _releases_due(self, progress: Progress) -> int:
        """The last round's, and one before it that is on its way or will be."""
        newest, settings = self._releases.newest, self._settings
        on_its_way = newest is not None and newest.state in ("scoring", "held", "canary")
        to_come = settings.last_round - progress.round > settings.job.release.every
        return 1 + (on_its_way or to_come)
