"""Turns one goal, the whole run's ratio, into the bytes of each update and each step.

Before each round, it forecasts the whole run from what has been spent so far, and finds the
largest payloads with which the run still meets the goal. So set-up, resends and keepalives are
paid for from later rounds. Under privacy the sizes follow from the job and the size of the fleet
alone: what has been spent depends on the data, and would carry that into the model.
"""

import bisect
import dataclasses
import math
from dataclasses import dataclass

from msgspec.structs import replace

from covey.job import Job
from covey.job.traffic import Compression
from covey.privacy.graph import graph_for
from covey.privacy.projection import HEADER_WORDS
from covey.revision import RevisionStore
from covey.wire import cost
from covey.wire.chunks import CHUNK_BYTES, INLINE_BYTES
from covey.wire.cost import STEP_FRAMING, Allowance
from covey.wire.fields import MAX_DEGREE

MIN_PAYLOAD = 64
LEAST_SCORERS = 10
"""Fewer say too little of a fleet for the gate to be sure."""
# Messages with no payload, with seals, topics and MQTT's framing. Tests hold them to the wire.
EXCHANGE_BYTES = 253
"""An order to train, and its report."""
SCORE_BYTES = 391
"""An order to score, its report, and the receipt."""
INSTALL_BYTES = 322
"""An order to install a release, and its report."""
_TRANSFER_BYTES = 134
_CHUNK_FRAMING = 104
_MARGIN, _BLIND_MARGIN = 1.005, 1.04
"""The second is for a forecast that is never corrected by what was spent."""
_TAPER = 0.7
_ENDLESS_HORIZON = 100
# With no goal, the steps of a whole run spend this many bits on each weight, and no step is so
# small that its exchange is mostly overhead.
_DEFAULT_BITS = 18.5
_DEFAULT_LEAST_STEP = 500
_DEFAULT_MOST_ROUNDS = 100
# With no goal, a difference has this many bits for each weight, and at least so many bytes.
_DIFFERENCE_BITS, _LEAST_DIFFERENCE = 1.0, 3000
_MOST_DOWNLOADS_A_ROUND = 0.2
_KEPT_OF_DIFFERENCE = 0.75

_NEIGHBOUR_BYTES = 290
"""Its keys, a box each way, and a share."""
_STEPS_BYTES = 3 * EXCHANGE_BYTES + 500
_SURVEYS_BYTES = 25_000
# With no goal: bits for each weight, and the fewest bytes. With one: the step's share of it.
_MASKED, _CLIPPED = (3.5, 4000, 0.1), (1.0, 500, 0.5)


@dataclass(frozen=True, slots=True)
class Outlook:
    """What is known of a run before a round, for the forecast of its traffic."""

    model_bytes: int
    rounds_done: int
    chosen: int
    devices: int
    spent: int
    dense: int
    owed: int
    """Bytes that would bring each device up to date: kits, and missed steps or snapshots."""
    differences: bool = False
    """Each step leads from the live release, so a device gets only those whose weights it needs."""
    releases_due: int = 1
    """The fewest that are still to reach the devices."""
    measured: bool = True
    """If not, others count the traffic, and these figures are for the run from its start."""


def suits_differences(job: Job, devices: int) -> bool:
    """Whether devices need weights so rarely that one large step costs less than those missed."""
    downloads = job.train.devices_per_round / max(devices, 1) + 1 / job.release.every
    private = job.privacy.secure_aggregation or job.privacy.epsilon
    return downloads <= _MOST_DOWNLOADS_A_ROUND and job.compression.ratio != 1 and not private


def _carried(payload: float) -> float:
    if payload <= INLINE_BYTES:
        return payload
    return payload + _TRANSFER_BYTES + _CHUNK_FRAMING * math.ceil(payload / CHUNK_BYTES)


def _idle_between_rounds(job: Job) -> float:
    link, rest = job.link, job.train.interval
    if link.disconnect:  # A call is a hello, an order and a goodbye.
        return math.ceil(rest / link.heartbeat) * 1.8 * EXCHANGE_BYTES
    pings = rest // link.keepalive * (cost.PING.up + cost.PING.down)
    return pings + rest // link.heartbeat * 0.6 * EXCHANGE_BYTES


def _forecast(job: Job, outlook: Outlook, update: float, step: float) -> float:
    """The whole run's ratio, if the rounds that are left have payloads of these mean sizes."""
    done, every = outlook.rounds_done, job.release.every
    total = job.train.rounds or done + _ENDLESS_HORIZON
    rounds = max(1, total - done)
    # A candidate from the round that has just closed is still to be scored and sent.
    releases = math.ceil(total / every) - max(0, done - 1) // every
    if outlook.differences:
        # A large fleet's rollout may outlast many rounds, and fewer releases then share the set-up.
        counts = outlook.releases_due, max(outlook.releases_due, releases)
        return min(_ratio(job, outlook, rounds, count, count, update, step) for count in counts)
    # The gate may well turn one down, and an earlier one may still be rolling out.
    return _ratio(job, outlook, rounds, max(1, releases - 1), releases + (done > 0), update, step)


def _ratio(
    job: Job, outlook: Outlook, rounds: int, shipped: int, tried: int, update: float, step: float
) -> float:
    chosen, devices = outlook.chosen, outlook.devices
    # Those not chosen need a model for each release.
    models = (rounds + 1) * chosen + shipped * (devices - chosen)
    dense = outlook.dense + (rounds * chosen + models) * outlook.model_bytes
    # Each device gets every step in the end, unless a snapshot is smaller than those it missed.
    steps = 1 if outlook.differences else rounds * devices / models
    catch_up = min((step + STEP_FRAMING) * steps, outlook.model_bytes)
    scorers = max(chosen, min(devices, LEAST_SCORERS))
    scorers += sum(math.ceil(share * devices) for share in job.release.stages)
    ahead = (
        rounds * chosen * (EXCHANGE_BYTES + _carried(update))
        + models * _carried(catch_up)
        + tried * (scorers * SCORE_BYTES + devices * INSTALL_BYTES)
        + (rounds - 1) * devices * _idle_between_rounds(job)
    )
    return dense / (outlook.spent + outlook.owed + ahead)


def _taper(job: Job, outlook: Outlook, rounds_done: int) -> float:
    """A round's payloads against the run's mean. They shrink as the learning rate does."""
    rounds = job.train.rounds
    if rounds < 2 or job.optimiser.schedule == "constant" or outlook.differences:
        return 1.0
    return 1 + _TAPER * (1 - 2 * min(rounds_done / (rounds - 1), 1))


def _payloads(job: Job, outlook: Outlook, step: float) -> tuple[int, int]:
    """An update's bytes and a step's, as far as the job leaves them to Covey.

    A step carries what every update found, so it is the larger. But when few devices are chosen,
    updates are few and steps go to all, so a byte of update is cheaper.
    """
    settings, most = job.compression, outlook.model_bytes
    update = step if outlook.differences else step * min(0.5 * outlook.devices / outlook.chosen, 2)
    return (
        min(settings.update_bytes or max(int(update), MIN_PAYLOAD), most),
        min(settings.step_bytes or max(int(step), MIN_PAYLOAD), most),
    )


def _sized(job: Job, outlook: Outlook, step: float, least: float = 0) -> Allowance:
    """The next round's allowance, in a run whose steps have this mean size."""
    now, last = (
        _payloads(job, outlook, max(step * _taper(job, outlook, done), least))
        for done in (outlook.rounds_done, job.train.rounds)
    )
    mean_update, mean_step = ((a + b) / 2 for a, b in zip(now, last, strict=True))
    return Allowance(*now, _forecast(job, outlook, mean_update, mean_step))


def highest_ratio(job: Job, outlook: Outlook) -> float:
    return _sized(job, outlook, 0).ratio / _MARGIN


def allowance(job: Job, outlook: Outlook, first: Allowance | None = None) -> Allowance:
    """`first` is the first round's. Whatever is wasted, no later one is under a tenth of it."""
    goal, lossless = job.compression.ratio, math.ceil(2 * outlook.model_bytes / (1 - _TAPER))
    if goal == 1:
        return _sized(job, outlook, lossless)
    if goal is None and outlook.differences:
        return _sized(job, outlook, outlook.model_bytes / 32 * _DIFFERENCE_BITS, _LEAST_DIFFERENCE)
    if goal is None:
        rounds = min(job.train.rounds or _DEFAULT_MOST_ROUNDS, _DEFAULT_MOST_ROUNDS)
        step = outlook.model_bytes / 32 * _DEFAULT_BITS / rounds
        return _sized(job, outlook, step, _DEFAULT_LEAST_STEP)
    basis = outlook if outlook.measured else dataclasses.replace(outlook, rounds_done=0)
    margin = _MARGIN if outlook.measured else _BLIND_MARGIN
    too_large = bisect.bisect(
        range(lossless + 1), -goal * margin, key=lambda step: -_sized(job, basis, step).ratio
    )
    # A difference holds all that has been learned, so a smaller one would undo some of it.
    least = first.step * (_KEPT_OF_DIFFERENCE if outlook.differences else 0.1) if first else 0
    return _sized(job, outlook, too_large - 1, int(least))


def out_of_reach(job: Job, outlook: Outlook) -> str:
    """A warning if the run can't meet the job's goal."""
    settings = job.compression
    goal, possible = settings.ratio or 1, max(1, highest_ratio(job, outlook))
    if goal <= possible:
        return ""
    cause = (
        "the payload sizes that the job sets leave"
        if settings.update_bytes or settings.step_bytes
        else "set-up, seals, MQTT's framing and the idle link leave"
    )
    return (
        f"compression.ratio = {goal:g} is out of reach: {cause} "
        f"about {math.floor(possible * 10) / 10:g} at most for this model and job, "
        "and at that it may learn little. Lower the ratio, or remove it."
    )


def _private_overhead(job: Job, revision_bytes: int, group: int, devices: int) -> float:
    """For each device in each round, with its part of the set-up and the releases."""
    privacy, masking, setup = job.privacy, 0, revision_bytes + 2000
    if privacy.secure_aggregation:
        graph = graph_for(group, privacy.corrupt, privacy.dropouts)
        masking = _STEPS_BYTES + _NEIGHBOUR_BYTES * (graph.degree if graph else MAX_DEGREE)
        setup += _SURVEYS_BYTES + 4 * masking
    release = (SCORE_BYTES + masking) * (devices / group if privacy.epsilon else 1)
    once = INSTALL_BYTES / job.release.every + setup / (job.train.rounds or 100)
    return EXCHANGE_BYTES + masking + release / job.release.every + once * devices / group


def private_allowance(
    job: Job, rounds_done: int, revisions: RevisionStore, devices: int
) -> tuple[Allowance, str]:
    """With a warning if the run can't meet the job's goal."""
    codec, settings, warning = revisions.codec, job.compression, ""
    group, masked = min(devices, job.train.devices_per_round), job.privacy.secure_aggregation
    bits, least, share = _MASKED if masked else _CLIPPED
    whole, words = codec.lossless_bytes, masked * 8 * (HEADER_WORDS + len(codec.statistics))
    overhead = _private_overhead(job, revisions.packed_bytes, group, devices) + words
    audience = devices / group
    if settings.ratio is None:
        outlook = Outlook(whole, rounds_done, group, devices, 0, 0, 0)
        step = float(allowance(replace(job, compression=Compression()), outlook).step)
        update = max(codec.size * bits / 8, least)
    elif settings.ratio == 1:
        update = step = whole
    else:
        room = 2 * whole / (settings.ratio * _BLIND_MARGIN) - overhead
        update, step = room * (1 - share), room * share / audience
        possible = 2 * whole / (overhead + MIN_PAYLOAD * (1 + audience)) / _BLIND_MARGIN
        if settings.ratio > possible:
            warning = (
                f"compression.ratio = {settings.ratio:g} is out of reach: privacy's messages leave "
                f"about {max(1, math.floor(possible)):g} at most, and at that it may learn little. "
                "Lower the ratio, or remove it."
            )
    update, step = (
        min(given or max(int(size), MIN_PAYLOAD), whole)
        for given, size in ((settings.update_bytes, update), (settings.step_bytes, step))
    )
    ratio = 2 * whole / (update + step * audience + overhead)
    return Allowance(update + words, step, ratio), warning
