"""A job's privacy as an operator sees it, read from the aggregator's records alone."""

import msgspec

from aggregator.fleet.job_list import read_jobs
from covey.job import Job
from covey.privacy.graph import Graph
from covey.privacy.ledger import LAST_GRAPH, read_ledger
from covey.state.records import Records


class PrivacyStatus(msgspec.Struct):
    """A field is None if its setting is off, or until it is known."""

    secure_aggregation: bool
    min_group: int | None = None
    corrupt: float | None = None
    dropouts: float | None = None
    group: int | None = None
    """The devices in the latest masked round."""
    neighbours: int | None = None
    threshold: int | None = None
    epsilon: float | None = None
    """The budget."""
    spent: float | None = None
    total_spent: float | None = None
    """By all the fleet's jobs together."""
    delta: float | None = None
    noise_multiplier: float | None = None
    sampling: float | None = None
    """The chance of being chosen that the accounting takes credit for; 1 is no credit."""
    clip: float | None = None
    noise_to_signal: float | None = None
    """The noise's length, over that of the longest mean update."""
    devices_needed: int | None = None
    """To bring that to 1."""


def total_spent(fleet: Records) -> float | None:
    """Epsilons add up for a device that is in several jobs. None if no job has a budget."""
    jobs = [each.records(fleet) for each in read_jobs(fleet)]
    spent = [read_ledger(each).spent for each in jobs if each.need("job", Job).privacy.epsilon]
    return sum(spent) if spent else None


def read_privacy(records: Records, fleet: Records | None = None) -> PrivacyStatus | None:
    """`records` are the job's, and `fleet` the whole fleet's, if those are not the same."""
    settings = records.need("job", Job).privacy
    if not settings.on:
        return None
    status = PrivacyStatus(settings.secure_aggregation)
    if settings.secure_aggregation:
        status.min_group = settings.min_group
        status.corrupt, status.dropouts = settings.corrupt, settings.dropouts
        if graph := records.get(LAST_GRAPH, Graph):
            status.group, status.neighbours = graph.size, graph.degree
            status.threshold = graph.threshold
    if settings.epsilon is not None:
        ledger = read_ledger(records)
        status.epsilon, status.spent, status.delta = settings.epsilon, ledger.spent, settings.delta
        status.total_spent = total_spent(fleet or records)
        if ledger.calibration:
            status.noise_multiplier = ledger.calibration.multiplier
            status.sampling = ledger.calibration.sampling
            status.clip, status.noise_to_signal = ledger.bound, ledger.noise_to_signal
            status.devices_needed = ledger.devices_needed
    return status


def privacy_line(status: PrivacyStatus) -> str:
    parts = []
    if status.secure_aggregation:
        graph = f"{status.group} devices, {status.neighbours} neighbours each"
        known = f" ({graph}, threshold {status.threshold})" * bool(status.group)
        parts.append(f"secure aggregation{known}")
    if status.epsilon is not None:
        parts.append(
            f"epsilon {status.spent:.3g} of {status.epsilon:g} spent (delta {status.delta:g})"
        )
    if status.total_spent != status.spent:
        parts.append(f"{status.total_spent:.3g} by all jobs together")
    return "; ".join(parts)
