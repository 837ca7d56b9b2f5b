"""Turns one goal, the whole run's ratio, into the bytes of each update and each step.

Before each round, it forecasts the whole run from what has been spent so far, and finds the
largest payloads with which the run still meets the goal. So set-up, resends and keepalives are
paid for from later rounds.
"""

import bisect
import math
from dataclasses import dataclass

from aggregator.context import Context
from aggregator.devices.roster import Device
from aggregator.rounds.history import STEP_FRAMING
from aggregator.stored import Allowance
from covey.job import Job
from covey.wire import cost
from covey.wire.chunks import CHUNK_BYTES, INLINE_BYTES
from covey.wire.messages import split_ids
from covey.wire.setup import SETUP_ID_BYTES, setup_id

MIN_PAYLOAD = 64
# Messages with no payload, with signatures, topics and MQTT's framing. Tests hold them to the wire.
EXCHANGE_BYTES = 325
"""An order to train, and its report."""
SCORE_BYTES = 480
"""An order to score, its report, and the receipt."""
INSTALL_BYTES = 330
"""An order to install a release, and its report."""
_TRANSFER_BYTES = 170
_CHUNK_FRAMING = 140

_MARGIN = 1.005
_TAPER = 0.7
_ENDLESS_HORIZON = 100
# With no goal, the steps of a whole run spend this many bits on each weight, and no step is so
# small that its exchange is mostly overhead.
_DEFAULT_BITS = 18.5
_DEFAULT_LEAST_STEP = 500
_DEFAULT_MOST_ROUNDS = 100


@dataclass(frozen=True, slots=True)
class Outlook:
    model_bytes: int
    rounds_done: int
    chosen: int
    devices: int
    spent: int
    dense: int
    owed: int
    """Bytes that would bring each device up to date: kits, and missed steps or snapshots."""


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
    done, chosen, devices = outlook.rounds_done, outlook.chosen, outlook.devices
    total = job.train.rounds or done + _ENDLESS_HORIZON
    rounds = max(1, total - done)
    # A candidate from the round that has just closed is still to be scored and sent.
    releases = math.ceil(total / job.release.every) - max(0, done - 1) // job.release.every
    # Those not chosen need a model for each release, but the gate may well turn one down.
    models = (rounds + 1) * chosen + max(1, releases - 1) * (devices - chosen)
    dense = outlook.dense + (rounds * chosen + models) * outlook.model_bytes

    # Each device gets every step in the end, unless a snapshot is smaller than those it missed.
    catch_up = min((step + STEP_FRAMING) * rounds * devices / models, outlook.model_bytes)
    # An earlier release may still be rolling out.
    scorers = chosen + sum(math.ceil(share * devices) for share in job.release.stages)
    ahead = (
        rounds * chosen * (EXCHANGE_BYTES + _carried(update))
        + models * _carried(catch_up)
        + (releases + (done > 0)) * (scorers * SCORE_BYTES + devices * INSTALL_BYTES)
        + (rounds - 1) * devices * _idle_between_rounds(job)
    )
    return dense / (outlook.spent + outlook.owed + ahead)


def _taper(job: Job, rounds_done: int) -> float:
    """A round's payloads against the run's mean. They shrink as the learning rate does."""
    rounds = job.train.rounds
    if rounds < 2 or job.optimiser.schedule == "constant":
        return 1.0
    return 1 + _TAPER * (1 - 2 * min(rounds_done / (rounds - 1), 1))


def _payloads(job: Job, outlook: Outlook, step: float) -> tuple[int, int]:
    """An update's bytes and a step's, as far as the job leaves them to Covey.

    A step carries what every update found, so it is the larger. But when few devices are chosen,
    updates are few and steps go to all, so a byte of update is cheaper.
    """
    settings, most = job.compression, outlook.model_bytes
    update = step * min(0.5 * outlook.devices / outlook.chosen, 2)
    return (
        min(settings.update_bytes or max(int(update), MIN_PAYLOAD), most),
        min(settings.step_bytes or max(int(step), MIN_PAYLOAD), most),
    )


def _sized(job: Job, outlook: Outlook, step: float, least: float = 0) -> Allowance:
    """The next round's allowance, in a run whose steps have this mean size."""
    now, last = (
        _payloads(job, outlook, max(step * _taper(job, done), least))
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
    if goal is None:
        rounds = min(job.train.rounds or _DEFAULT_MOST_ROUNDS, _DEFAULT_MOST_ROUNDS)
        step = outlook.model_bytes / 32 * _DEFAULT_BITS / rounds
        return _sized(job, outlook, step, _DEFAULT_LEAST_STEP)
    too_large = bisect.bisect(
        range(lossless + 1), -goal * _MARGIN, key=lambda step: -_sized(job, outlook, step).ratio
    )
    return _sized(job, outlook, too_large - 1, first.step // 10 if first else 0)


def _holding(device: Device) -> tuple[bytes, bytes] | None:
    return (device.setup[SETUP_ID_BYTES:], device.weights) if device.reachable(math.inf) else None


def _outlook(context: Context, head: bytes, rounds_done: int, chosen: int) -> Outlook:
    roster, model_bytes = context.roster, context.codec.lossless_bytes
    holdings, kit_id = context.census.tally(_holding), setup_id(context.packed_kit)
    distances = context.history.distances(head, model_bytes)
    owed = 0
    for (kit, held), count in holdings.items():
        behind = min(distances.get(each, model_bytes) for each in (b"", *split_ids(held)))
        owed += count * (behind + len(context.packed_kit) * (kit != kit_id))
    devices = max(holdings.total(), chosen)
    return Outlook(model_bytes, rounds_done, chosen, devices, roster.spent, roster.dense, owed)


def allow(
    context: Context, head: bytes, rounds_done: int, chosen: int, first: Allowance | None
) -> Allowance:
    """The next round's allowance. Before the first, it warns of a goal that is out of reach."""
    job, outlook = context.job, _outlook(context, head, rounds_done, chosen)
    if first is None:
        goal, possible = job.compression.ratio or 1, max(1, highest_ratio(job, outlook))
        settings = job.compression
        cause = (
            "the payload sizes that the job sets leave"
            if settings.update_bytes or settings.step_bytes
            else "set-up, signatures, MQTT's framing and the idle link leave"
        )
        context.note(
            "ratio",
            f"compression.ratio = {goal:g} is out of reach: {cause} "
            f"about {math.floor(possible * 10) / 10:g} at most for this model and job, "
            "and at that it may learn little. Lower the ratio, or remove it."
            if goal > possible
            else "",
        )
    return allowance(job, outlook, first)
