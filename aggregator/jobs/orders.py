"""Writes the job's part of an order: what a device lacks, and the cheapest way to each model."""

from functools import partial

from aggregator.fleet.hosted import Offer, Pending
from aggregator.jobs.history import History, Route
from aggregator.jobs.records import Reported
from aggregator.jobs.settings import JobSettings
from covey.revision import FIRST, RevisionStore, split_setup
from covey.wire.instructions import revisions_of, weights_of
from covey.wire.messages import Order, WeightsPath, split_ids


def weights_for(pending: Pending) -> list[bytes]:
    """What a device needs for this, oldest first."""
    needed = weights_of(pending.instruction)
    wanted = [*needed[1:], pending.release.weights if pending.release else b"", *needed[:1]]
    return list(dict.fromkeys(filter(None, wanted)))


def write_order(
    pending: Pending,
    reported: Reported,
    keep: bytes,
    settings: JobSettings,
    revisions: RevisionStore,
    history: History,
    offer: Offer,
) -> Order:
    """`keep` names weights that may become a release."""
    weights, held, first = weights_for(pending), split_setup(reported.setup), revisions.first
    revision = None
    if first and (weights or pending.instruction) and held.first != first.id:
        revision = offer(first.id, lambda: revisions.packed() or b"", "setup")
    named = [
        *revisions_of(pending.instruction),
        pending.release.revision if pending.release else FIRST,
    ]
    routes = _routes(reported, weights, keep, history, revisions.codec.lossless_bytes)
    return Order(
        0,
        b"",
        0,
        instruction=pending.instruction,
        paths=tuple(
            WeightsPath(
                route.target, offer(route, partial(history.content, route), "weights"), route.base
            )
            for route in routes
        ),
        keep=keep,
        release=pending.release,
        settings=offer(settings.id, lambda: settings.packed, "setup") if pending.settings else None,
        revision=revision,
        revisions=tuple(
            offer(name, revisions[name].data_settings.encode, "setup") for name in held.lacks(named)
        ),
    )


def _routes(
    reported: Reported, targets: list[bytes], keep: bytes, history: History, snapshot_bytes: int
) -> list[Route]:
    held = set(split_ids(reported.weights))
    routes: list[Route] = []
    for target in targets:
        if target in held:
            continue
        route = history.route(target, held, snapshot_bytes)
        if reported.wants_snapshot:
            route = Route(target, None)
        elif keep in route.through[:-1]:
            # It passes the candidate on the way, so it keeps it and never has to go back.
            split = route.through.index(keep) + 1
            routes.append(Route(keep, route.base, route.through[:split]))
            route = Route(target, keep, route.through[split:])
            held.add(keep)
        routes.append(route)
        held.add(target)
    return routes
