"""Puts a candidate to devices that have held-out windows, and hears their scores."""

from aggregator.context import Context
from aggregator.devices.roster import Device
from aggregator.privacy import voting
from aggregator.privacy.masked_poll import poll_kind
from aggregator.releases import gate, threshold
from aggregator.releases.catalogue import Entry
from aggregator.stored import Pipeline
from covey.wire.tasks import Score

_TRIES = 3


class Jury:
    def __init__(self, context: Context, pipeline: Pipeline) -> None:
        self._context, self._pipeline = context, pipeline
        self.poll = poll_kind(context).resume(context, "score")

    def ask(self, entry: Entry, rival: Entry | None, chosen: list[str]) -> None:
        self._pipeline.tries += 1
        task = Score(self._context.new_task(), entry.weights, rival.weights if rival else b"")
        self.poll = poll_kind(self._context).open(self._context, "score", task, chosen)

    def ballots(self) -> list[gate.Ballot]:
        """Closes the poll, if one is open."""
        poll, self.poll = self.poll, None
        if poll is None:
            return []
        ballots = gate.ballots_of(self._context, poll)
        poll.close()
        return ballots

    def verdict(self, entry: Entry, rival: Entry | None) -> str | None:
        """The gate's objection, which is empty if it has none. None until there is a verdict."""
        context, job, tries = self._context, self._context.job, self._pipeline.tries
        poll, least = self.poll, job.privacy.least_devices
        if ballots := self.ballots():
            return self._judge(entry, ballots)
        if job.release.rule == "always" and job.model.task != "anomaly":
            return ""
        if tries >= _TRIES:
            return (poll.failure if poll else "") or "no device scored it; `covey status` says why"
        if len(scorers := context.workers(scoring=True, cohort=entry.cohort)) >= least:
            count = len(scorers) if job.privacy.epsilon else job.train.devices_per_round
            self.ask(entry, rival, context.sample(scorers, count, f"gate {entry.serial} {tries}"))
            return None
        if entry.cohort:
            return "none of its devices is there to score it"
        if context.workers() and sum(map(_might_score, context.roster.by_name.values())) < least:
            return (
                f"{'no device has' if least == 1 else 'too few devices have'} held-out windows to "
                'score it. Raise data.held_out, collect more data, or set release.rule = "always"'
            )
        return None

    def _judge(self, entry: Entry, ballots: list[gate.Ballot]) -> str:
        context, job = self._context, self._context.job
        assert context.kit is not None
        entry.metrics = gate.standing(ballots).metrics()
        if job.privacy.epsilon:
            return voting.judge(context, entry, ballots)
        sketches = [each.scores.sketch or {} for each in ballots]
        entry.metadata = threshold.release_metadata(sketches, job, [b.heads for b in ballots])
        context.note("threshold", threshold.shortfall(sketches, job))
        return "" if job.release.rule == "always" else gate.judge(ballots, job, context.kit.profile)


def _might_score(device: Device) -> bool:
    return device.windows[1] > 0 if device.windows else not device.reason
