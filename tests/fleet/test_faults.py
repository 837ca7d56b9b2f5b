"""The promises that must survive any fault. FAULT_SEEDS=0:2000 runs more than the usual seeds."""

import os

import pytest
from support.faults import weather

from aggregator.jobs.polls import Polls
from covey.wire.envelope import peek
from covey.wire.messages import Receipt, Verdict
from edge_agent.jobs.outbox import Outbox
from edge_agent.session import session

SEEDS = range(*map(int, os.environ.get("FAULT_SEEDS", "0:100").split(":")))


@pytest.mark.parametrize("first", SEEDS[::20])
def test_nothing_is_lost_or_forged_and_the_fleet_finishes(first, pump_logs):
    for seed in range(first, min(first + 20, SEEDS.stop)):
        weather(seed, pump_logs)


def _answers_are_lost_in_a_restart(monkeypatch):
    resume = Polls.resume

    def forgetful(self, name):
        for key in self.records.names(f"answer/{name}/"):
            self.records.delete(key)
        return resume(self, name)

    monkeypatch.setattr(Polls, "resume", forgetful)


def _late_updates_are_dropped(monkeypatch):
    settle = Outbox.settle
    monkeypatch.setattr(
        Outbox,
        "settle",
        lambda self, receipt, codec: settle(self, Receipt(receipt.id, Verdict.ACCEPTED), codec),
    )


def _signatures_are_not_checked(monkeypatch):
    monkeypatch.setattr(session, "unseal", lambda topic, payload, key, scheme: peek(payload))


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
