"""The promises that must survive any fault. FAULT_SEEDS=0:500 runs more than the usual seeds."""

import os

import pytest
from msgspec.structs import replace
from support.faults import weather

from aggregator.jobs.polls import Polls
from aggregator.monitoring import lineage
from covey.revision import FIRST
from covey.wire.envelope import Channel, Ed25519
from covey.wire.instructions import Score
from covey.wire.messages import Receipt, Verdict
from edge_agent.jobs.outbox import Outbox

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
    monkeypatch.setattr(Channel, "_key", lambda self, topic: bytes(32))
    monkeypatch.setattr(Ed25519, "verify", lambda *_: None)


def _a_rival_is_scored_with_the_candidates_revision(monkeypatch):
    open_poll = Polls.open

    def mistaken(self, name, subject, *rest):
        if isinstance(subject, Score):
            subject = replace(subject, rival_revision=subject.revision)
        return open_poll(self, name, subject, *rest)

    monkeypatch.setattr(Polls, "open", mistaken)


def _an_export_ignores_edits(monkeypatch):
    render = lineage.render_entry
    monkeypatch.setattr(
        lineage,
        "render_entry",
        lambda records, entry: render(records, replace(entry, revision=FIRST)),
    )


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (_answers_are_lost_in_a_restart, "not merged once|trained twice"),
        (_late_updates_are_dropped, "a late update was lost"),
        (_signatures_are_not_checked, "an unsigned model ran"),
        (_a_rival_is_scored_with_the_candidates_revision, "scored with another's settings"),
        (_an_export_ignores_edits, "a device serves another model"),
    ],
)
def test_the_harness_catches_a_planted_bug(plant, symptom, pump_logs, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=rf"(?s)fault seed \d+ failed: .*({symptom})"):
        for seed in range(100):
            weather(seed, pump_logs)
