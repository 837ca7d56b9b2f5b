from support.fleet import Fleet
from support.logs import make_job

from aggregator import audit
from aggregator.controls import Pause, Pin, Reply, Request, Resume
from covey.state.records import MemoryStore, Records


def test_a_pause_lets_the_open_round_end_and_outlasts_a_restart(pump_logs):
    fleet = Fleet(make_job(rounds=6), pump_logs)
    fleet.until(lambda: fleet.round == 2)
    [open_round] = fleet.status.open_rounds
    assert (open_round.round, open_round.chosen, open_round.answered) == (3, 3, 0)
    fleet.control(Pause())
    fleet.wait(1000)
    fleet.aggregator.start()
    fleet.wait(1000)
    assert (fleet.round, fleet.status.paused, fleet.status.open_rounds) == (3, True, [])
    fleet.control(Resume())
    assert fleet.finish().round == 6
    log = audit.read_audit(fleet.aggregator.records)
    assert [each.operation for each in log] == ["pause", "resume"]


def test_the_log_is_bounded_and_refusals_push_no_change_out(monkeypatch):
    monkeypatch.setattr(audit, "KEPT", 3)
    records = Records(MemoryStore())
    for release in range(1, 21):
        reply = Reply("no" * 1000, "Mend it.") if release > 5 else Reply("done")
        audit.write_audit(records, Request("id", Pin(release)), reply, 0)
    log = audit.read_audit(records)
    assert [each.arguments["release"] for each in log] == [3, 4, 5, 18, 19, 20]
    assert len(log[-1].result) == 300
