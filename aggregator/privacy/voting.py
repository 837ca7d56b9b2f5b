"""The gate under differential privacy: a noisy count of the devices that a candidate suits."""

import math
from collections.abc import Sequence

import numpy as np

from aggregator.context import Context
from aggregator.privacy.ledger import read_ledger, spend_on_gate
from aggregator.releases.catalogue import Entry
from aggregator.releases.gate import Ballot
from covey.predictor import THRESHOLD
from covey.privacy.ballots import votes_of
from covey.privacy.octaves import usual_size


def judge(context: Context, entry: Entry, ballots: Sequence[Ballot]) -> str:
    """The objection, if there is one. An anomaly model gets the usual device's threshold."""
    job, ledger = context.job, read_ledger(context.records)
    left = ledger.terms.gates - ledger.gates if ledger.terms else 0
    if left <= (entry.round < job.train.rounds):  # The last one waits for the last round.
        return "the privacy budget has nothing left for judging it"
    anomaly = job.model.task == "anomaly"
    total = np.sum([votes_of(each.scores, job) for each in ballots], 0)
    noisy, deviation = spend_on_gate(context, total, math.sqrt(1 + anomaly))
    if anomaly:
        if not (threshold := usual_size(noisy[1:], deviation)):
            return "noise hides its threshold. It needs more devices, or a higher privacy.epsilon"
        entry.metadata = {THRESHOLD: f"{threshold:.6g}"}
    if noisy[0] > 0 or job.release.rule == "always":
        return ""
    rival = "the live release" if ballots[0].scores.rival else "the baseline"
    return f"it lost to {rival} by {-noisy[0]:.0f} votes, with noise of {deviation:.2g}"
