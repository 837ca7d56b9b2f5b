"""The promises that must survive any fault. FAULT_SEEDS=0:2000 runs more than the usual seeds."""

import os

import pytest
from edge_agent.core.voice import Voice
from support.faults import weather

from aggregator.jobs.polls import Poll
from covey.wire.envelope import peek
from covey.wire.messages import Receipt, Verdict
from edge_agent.jobs.outbox import Outbox

SEEDS = range(*map(int, os.environ.get("FAULT_SEEDS", "0:100").split(":")))


@pytest.mark.parametrize("first", SEEDS[::20])
def test_nothing_is_lost_or_forged_and_the_fleet_finishes(first, pump_logs):
    for seed in range(first, min(first + 20, SEEDS.stop)):
        weather(seed, pump_logs)


def _answers_are_lost_in_a_restart(monkeypatch):
    resume = Poll.resume.__func__

    def forgetful(cls, context, name):
        for key in context.records.names(f"answer/{name}/"):
            context.records.delete(key)
        return resume(cls, context, name)

    monkeypatch.setattr(Poll, "resume", classmethod(forgetful))


def _late_updates_are_dropped(monkeypatch):
    settle = Outbox.settle
    monkeypatch.setattr(
        Outbox,
        "settle",
        lambda self, receipt, codec: settle(self, Receipt(receipt.task, Verdict.ACCEPTED), codec),
    )


def _signatures_are_not_checked(monkeypatch):
    monkeypatch.setattr(Voice, "hear", lambda self, payload: peek(payload))


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (_answers_are_lost_in_a_restart, "not merged once|trained twice"),
        (_late_updates_are_dropped, "a late update was lost"),
        (_signatures_are_not_checked, "an unsigned model ran"),
    ],
)
def test_the_harness_catches_a_planted_bug(plant, symptom, pump_logs, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=rf"(?s)fault seed \d+ failed: .*({symptom})"):
        for seed in range(100):
            weather(seed, pump_logs)
