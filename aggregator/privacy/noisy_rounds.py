"""Rounds under differential privacy: who is chosen, the bound on updates, and their noisy mean.

Each device is chosen by its own secret coin, which the accounting takes credit for. That credit
needs a round to come out the same for the others whether a device is chosen or not. A masked sum
does not, as it has a least size. So under masks no credit is taken: the devices take turns.
"""

import math
from functools import partial

import numpy as np
from msgspec.structs import replace

from aggregator.context import Context
from aggregator.devices.census import Group
from aggregator.devices.roster import Device
from aggregator.privacy import ledger as budget
from aggregator.privacy.ledger import Ledger, Terms, read_ledger
from aggregator.privacy.noise import uniform
from covey.codec import Vector
from covey.job import Job
from covey.plan import learning_rate

_COUNT_SHARE = 0.03  # Of a round's precision, for counting the updates that were clipped.
_ADAPTATION = 0.5
_FIRST_BOUND = 1.0
_BEARABLE_NOISE = 0.1  # In each weight, over the whole run.


def expected(context: Context) -> float:
    """The denominator. It follows from who is enrolled, and never from who answers."""
    enrolled, terms = len(context.roster.by_name), read_ledger(context.records).terms
    return max(
        1, min(context.job.train.devices_per_round, enrolled * (terms.sampling if terms else 1))
    )


def _ceiling(job: Job, terms: Terms, denominator: float, round: int) -> float:
    """Noise makes updates longer, and a bound that followed them would make more noise."""
    gain = job.aggregate.rate / (1 - job.aggregate.momentum) * math.sqrt(terms.rounds)
    rate = partial(learning_rate, job.optimiser, rounds=terms.rounds)
    # The noise's variance follows the learning rate, whose mean is about half its peak.
    pace = math.sqrt(1.9 * rate(round) / rate(job.optimiser.warmup or 1))
    return _BEARABLE_NOISE * denominator / (terms.multiplier * gain) * pace


def _begin(context: Context, ledger: Ledger, ready: int) -> None:
    job, train = context.job, context.job.train
    if job.privacy.secure_aggregation:
        turns = math.ceil(train.rounds * min(1, train.devices_per_round / ready))
        terms = budget.fix_terms(context, ledger, turns, 1.0)
    else:
        sampling = min(1.0, train.devices_per_round / len(context.roster.by_name))
        terms = budget.fix_terms(context, ledger, train.rounds, sampling)
    merged, root = (
        min(train.devices_per_round, len(context.roster.by_name)),
        context.codec.size**0.5,
    )
    ledger.bound = job.privacy.clip or min(_FIRST_BOUND, _ceiling(job, terms, merged, 1))
    ledger.noise_to_signal = terms.multiplier * root / merged
    left = budget.whole_precision(job) - ledger.precision - terms.gates * terms.gate_precision
    ledger.devices_needed = math.ceil(math.sqrt(train.rounds / left) * root)
    budget.write_ledger(context, ledger)
    context.note(
        "noise",
        f"privacy.epsilon = {job.privacy.epsilon:g}: with {merged:,} devices a round, the noise is "
        f"{ledger.noise_to_signal:.2g} times as long as the longest mean update. With about "
        f"{ledger.devices_needed:,} devices in every round, it would be as long. A smaller model "
        "needs fewer.",
    )
    if len(context.roster.by_name) * job.privacy.delta > 0.5:
        context.note("delta", "privacy.delta is too large to mean much in a fleet of this size")


def choose(context: Context, free: Group) -> list[str]:
    """Under masks, nobody once too few have any budget left."""
    job, ledger = context.job, read_ledger(context.records)
    if ledger.terms is None:
        _begin(context, ledger, len(free))
    assert ledger.terms is not None
    if not job.privacy.secure_aggregation:
        chance = expected(context) / len(context.roster.by_name)
        coins = uniform(context.entropy, len(free)) <= min(chance, ledger.terms.sampling)
        return [free[at].address for at in np.flatnonzero(coins).tolist()]
    order = context.draw(range(len(free)), len(free), f"turns {context.facts.tasks}")
    rested = [free[at] for at in order if free[at].merged < ledger.terms.turns]
    if len(rested) < job.privacy.min_group:
        return []
    first = sorted(rested, key=lambda device: device.merged)[: job.train.devices_per_round]
    return [device.address for device in sorted(first, key=lambda device: device.name)]


def noisy_mean(
    context: Context, total: np.ndarray, clipped: float, devices: list[Device], round: int
) -> Vector:
    """`total` sums the devices' updates, and `clipped` counts those that met the bound."""
    job, ledger, denominator = context.job, read_ledger(context.records), expected(context)
    assert ledger.terms is not None
    turns = ledger.turns + 1
    if job.privacy.secure_aggregation:
        turns = 1 + max(device.merged for device in devices)
    # A device adds ±½ to the count. Scaled like this, that and its update have a length of 1.
    share = 0.0 if job.privacy.clip else _COUNT_SHARE
    for_update, for_count = math.sqrt(1 - share) / ledger.bound, 2 * math.sqrt(share)
    joint = np.r_[total * for_update, (clipped - len(devices) / 2) * for_count]
    noisy = budget.spend_on_round(context, ledger, joint, turns) / denominator
    if share:  # Towards the median length, as in Andrew et al. (arXiv:1905.03871).
        excess = min(max(noisy[-1] / for_count, -0.5), 0.5)
        ceiling = _ceiling(job, ledger.terms, denominator, round + 1)
        ledger.bound = max(1e-6, min(ledger.bound * math.exp(_ADAPTATION * excess), ceiling))
        context.records.put(budget.LEDGER, ledger)
    return (noisy[:-1] / for_update).astype(np.float32)


def end_early(context: Context, rounds: int) -> None:
    """So that what the budget has bought becomes a candidate."""
    context.job = replace(context.job, train=replace(context.job.train, rounds=rounds))
    context.records.put("job", context.job)
    text = f"training stops after {rounds} rounds: the devices in reach have spent their budgets"
    context.note("budget", text)


def hold_to_budget(context: Context) -> None:
    """An edit may ask for more rounds than the noise was calibrated for."""
    job, terms = context.job, read_ledger(context.records).terms
    over = terms is not None and job.train.rounds > terms.rounds
    if terms and over:
        context.job = replace(job, train=replace(job.train, rounds=terms.rounds))
        context.records.put("job", context.job)
    text = f"the privacy budget runs out after {context.job.train.rounds} rounds, so training stops"
    context.note("budget", f"{text} there, whatever train.rounds says" * over)
