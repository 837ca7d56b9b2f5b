"""The promises that must survive any fault. STORMS=7:8 or SQUALLS=50:63 replays those seeds."""

import os
from collections import Counter

import pytest
from msgspec.structs import replace
from support.schedules import SERIES, squalls, storm

from aggregator.jobs.polls import Polls
from aggregator.monitoring import lineage
from covey.revision import FIRST
from covey.wire.envelope import Channel, Ed25519
from covey.wire.instructions import Score
from covey.wire.messages import Receipt, Verdict
from edge_agent.jobs.outbox import Outbox

STORMS = range(*map(int, os.environ.get("STORMS", "0:80").split(":")))
SQUALLS = range(*map(int, os.environ.get("SQUALLS", "0:600").split(":")))


def parts(seeds, size):
    return [seeds[at : at + size] for at in range(0, len(seeds), size)]


def run_storms(seeds, logs):
    return sum((storm(seed, logs) for seed in seeds), Counter())


def run_squalls(seeds, logs):
    return sum((x for series in parts(seeds, SERIES) for x in squalls(series, logs)), Counter())


@pytest.mark.parametrize("seeds", parts(STORMS, 20), ids=str)
def test_nothing_is_lost_or_forged_and_the_fleet_finishes(seeds, pump_logs):
    run_storms(seeds, pump_logs)


def test_nor_in_squalls(pump_logs):
    run_squalls(SQUALLS, pump_logs)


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


ANOTHER_PLAN = r"the plan has \d+ weights"  # If one of the two revisions was proposed.
BUGS = {
    _answers_are_lost_in_a_restart: "not merged once|trained twice",
    _late_updates_are_dropped: "a late update was lost",
    _signatures_are_not_checked: "an unsigned model ran",
    _a_rival_is_scored_with_the_candidates_revision: f"scored with another's|{ANOTHER_PLAN}",
    _an_export_ignores_edits: f"serves another model|a release has another's|{ANOTHER_PLAN}",
}


@pytest.mark.parametrize("plant", BUGS)
def test_the_harness_catches_a_planted_bug(plant, pump_logs, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=rf"(?s)storm \d+ failed: .*({BUGS[plant]})"):
        run_storms(range(100), pump_logs)


@pytest.mark.parametrize("plant", BUGS)
def test_squalls_catch_it_too(plant, pump_logs, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=rf"(?s)squall \d+.* failed: .*({BUGS[plant]})"):
        run_squalls(range(2000), pump_logs)
