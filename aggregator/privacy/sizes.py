"""The bytes of an update and of a step, under either kind of privacy.

They follow from the job and the size of the fleet. The usual forecast reads what has been spent so
far, which depends on the data, and would carry that into the model.
"""

import math

from msgspec.structs import replace

from aggregator.context import Context
from aggregator.rounds.allowance import (
    EXCHANGE_BYTES,
    INSTALL_BYTES,
    MIN_PAYLOAD,
    SCORE_BYTES,
    Outlook,
    allowance,
)
from aggregator.stored import Allowance
from covey.job.traffic import Compression
from covey.privacy.graph import MAX_DEGREE, graph_for
from covey.privacy.projection import HEADER_WORDS

_NEIGHBOUR_BYTES = 290
"""Its keys, a box each way, and a share."""
_STEPS_BYTES = 3 * EXCHANGE_BYTES + 500
_SURVEYS_BYTES = 25_000
_MARGIN = 1.04
# With no goal: bits for each weight, and the fewest bytes. With one: the step's share of it.
_MASKED, _CLIPPED = (3.5, 4000, 0.1), (1.0, 500, 0.5)


def _overhead(context: Context, group: int, devices: int) -> float:
    """For each device in each round, with its part of the set-up and the releases."""
    job, privacy = context.job, context.job.privacy
    masking, setup = 0, len(context.packed_kit) + 2000
    if privacy.secure_aggregation:
        graph = graph_for(group, privacy.corrupt, privacy.dropouts)
        masking = _STEPS_BYTES + _NEIGHBOUR_BYTES * (graph.degree if graph else MAX_DEGREE)
        setup += _SURVEYS_BYTES + 4 * masking
    release = (SCORE_BYTES + masking) * (devices / group if privacy.epsilon else 1)
    once = INSTALL_BYTES / job.release.every + setup / (job.train.rounds or 100)
    return EXCHANGE_BYTES + masking + release / job.release.every + once * devices / group


def private_allowance(context: Context, rounds_done: int) -> Allowance:
    job, codec, settings = context.job, context.codec, context.job.compression
    devices, whole = len(context.roster.by_name), codec.lossless_bytes
    group, masked = min(devices, job.train.devices_per_round), job.privacy.secure_aggregation
    bits, least, share = _MASKED if masked else _CLIPPED
    words = masked * 8 * (HEADER_WORDS + len(codec.statistics))
    overhead, audience = _overhead(context, group, devices) + words, devices / group
    if (settings.ratio or 1) == 1:
        context.note("ratio", "")
    if settings.ratio is None:
        outlook = Outlook(whole, rounds_done, group, devices, 0, 0, 0)
        step = float(allowance(replace(job, compression=Compression()), outlook).step)
        update = max(codec.size * bits / 8, least)
    elif settings.ratio == 1:
        update = step = whole
    else:
        room = 2 * whole / (settings.ratio * _MARGIN) - overhead
        update, step = room * (1 - share), room * share / audience
        possible = 2 * whole / (overhead + MIN_PAYLOAD * (1 + audience)) / _MARGIN
        context.note(
            "ratio",
            f"compression.ratio = {settings.ratio:g} is out of reach: privacy's messages leave "
            f"about {max(1, math.floor(possible)):g} at most, and at that it may learn little. "
            "Lower the ratio, or remove it." * (settings.ratio > possible),
        )
    update, step = (
        min(given or max(int(size), MIN_PAYLOAD), whole)
        for given, size in ((settings.update_bytes, update), (settings.step_bytes, step))
    )
    return Allowance(update + words, step, 2 * whole / (update + step * audience + overhead))
