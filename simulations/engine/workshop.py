"""Does the devices' slow work: here if it is quick, and in a pool if it is not.

Work is handed out when a core asks for it, and collected at its virtual finish. Each device's work
runs in the order that it was asked for, so where it ran never shows in the result.
"""

import threading
import time
from dataclasses import dataclass, field
from typing import Any, Protocol

from covey.job import Job
from edge_agent.jobs.runtime import Runtime
from edge_agent.jobs.work import Outcome, Work
from simulations.engine.bench import AwayError, Bench, Post
from simulations.engine.pools import Pool
from simulations.engine.shortcuts import SharedMemo
from simulations.fleet.splits import FleetData

WARM_UP_SECONDS = 1.5
"""Processes are started only once the work has cost about what starting them does."""
_QUICK_SECONDS = 0.001
_BATCH_SECONDS = 0.1
_BATCH_MOST = 64

_thread = threading.local()


class Owner(Protocol):
    post: Post
    lent: "Ticket | None"
    """Its work in the pool, which has the newest copy of its post."""


@dataclass(eq=False, slots=True)
class Ticket:
    owner: Owner
    work: Work | None
    days: float
    outcome: Outcome | None = None
    batch: "_Batch | None" = None


@dataclass(eq=False, slots=True)
class _Batch:
    tickets: list[Ticket] = field(default_factory=list)
    seconds: float = 0.0
    future: Any = None


class Workshop:
    def __init__(self, bench: Bench, fleet: FleetData, pool: Pool | None) -> None:
        self._bench, self._fleet = bench, fleet
        useful = pool is not None and (pool.workers > 1 or not pool.costly_start)
        self._pool = pool if useful else None
        self._shared: object = None
        self._costs: dict[type, float] = {}
        self._bound: set[type] = set()
        """Kinds of work that need the device's disk."""
        self._filling = _Batch()
        self._out: dict[_Batch, None] = {}
        self.seconds = 0.0
        """CPU time of all the work so far."""
        self.lent = 0
        """How much of the work came back from the pool."""

    def issue(self, owner: Owner, work: Work, days: float) -> Ticket:
        if owner.lent:
            self.collect(owner.lent)
        ticket = Ticket(owner, work, days)
        if self._pool is None or not self._worth_sending(self._pool, type(work)):
            self._do_here(ticket)
            return ticket
        owner.lent, batch = ticket, self._filling
        ticket.batch = batch
        batch.tickets.append(ticket)
        batch.seconds += self._costs.get(type(work), _BATCH_SECONDS)
        full = batch.seconds >= _BATCH_SECONDS or len(batch.tickets) >= _BATCH_MOST
        if full or len(self._out) < self._pool.workers:
            self._send(self._pool)
        return ticket

    def collect(self, ticket: Ticket) -> Outcome:
        if ticket.batch and self._pool:
            if ticket.batch is self._filling or not ticket.batch.future.done():
                self._send(self._pool)
            self._take_back(self._pool, ticket.batch)
        assert ticket.outcome is not None
        return ticket.outcome

    def _worth_sending(self, pool: Pool, kind: type) -> bool:
        if kind in self._bound or not pool.costly_start:
            return kind not in self._bound
        return self.seconds >= WARM_UP_SECONDS and self._costs.get(kind, 0) >= _QUICK_SECONDS

    def _do_here(self, ticket: Ticket) -> None:
        assert ticket.work is not None
        began = time.thread_time()
        outcome = ticket.owner.post.run(ticket.work, ticket.days)
        self._finish(ticket, outcome, time.thread_time() - began)

    def _finish(self, ticket: Ticket, outcome: Outcome, seconds: float) -> None:
        kind = type(ticket.work)
        # One slow piece, such as the first to load a model, must not pass for the usual cost.
        usual = self._costs.get(kind, min(seconds, _QUICK_SECONDS))
        self._costs[kind] = usual + 0.2 * (min(seconds, 5 * usual + 1e-4) - usual)
        self.seconds += seconds
        ticket.outcome, ticket.work = outcome, None

    def _send(self, pool: Pool) -> None:
        batch = self._filling
        if batch.tickets:
            if self._shared is None:
                self._shared = pool.share((self._fleet, self._bench.job))
            parcel = [(each.owner.post, each.work, each.days) for each in batch.tickets]
            packed = self._bench.packer.pack(parcel, leaving=True)
            batch.future = pool.submit(do_batch, self._shared, packed)
            self._out[batch], self._filling = None, _Batch()

    def _take_back(self, pool: Pool, batch: _Batch) -> None:
        results = self._bench.packer.unpack(pool.result(batch.future))
        del self._out[batch]
        for ticket, result in zip(batch.tickets, results, strict=True):
            ticket.batch = ticket.owner.lent = None
            if result is None:
                self._bound.add(type(ticket.work))
                self._do_here(ticket)
            else:
                ticket.owner.post, outcome, seconds = result
                self._finish(ticket, outcome, seconds)
                self.lent += 1


def do_batch(shared: tuple[FleetData, Job], packed: bytes) -> bytes:
    """Runs in a pool's worker, whose bench lasts from one batch to the next."""
    if getattr(_thread, "shared", None) is not shared:
        _thread.shared, _thread.bench = shared, Bench(*shared, None, Runtime(memo=SharedMemo()))
    bench: Bench = _thread.bench
    results: list[tuple[Post, Outcome, float] | None] = []
    for post, work, days in bench.packer.unpack(packed):
        began = time.thread_time()
        try:
            results.append((post, post.run(work, days), time.thread_time() - began))
        except AwayError:
            results.append(None)
    return bench.packer.pack(results, leaving=True)
