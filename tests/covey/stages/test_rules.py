import numpy as np
import pytest
from scipy.stats import trim_mean
from support.fleet import Fleet
from support.logs import make_job, write_fleet, write_log

from covey.codec import Codec, to_bytes
from covey.errors import InputError
from covey.job.aggregate import Aggregate
from covey.stages.merge import merge
from covey.stages.rules import Agreement, check_rule, trusted
from covey.wire.answers import Update


def merged(changes, budget=None, **settings):
    codec = Codec(changes.shape[1])
    payloads = [codec.encode(np.float32(row), budget or codec.lossless_bytes) for row in changes]
    updates = [Update(1, 10, 1.0, payload) for payload in payloads]
    return merge(lambda: updates, codec, Aggregate(**settings)).mean


@pytest.mark.parametrize("count", [3, 4, 8, 11])
def test_lossless_median_and_trimmed_mean_are_coordinate_wise(count):
    changes = np.random.default_rng(count).normal(size=(count, 50))
    np.testing.assert_allclose(merged(changes, rule="median"), np.median(changes, 0), atol=1e-6)
    expected = trim_mean(changes, (np.ceil(count / 4) + 0.01) / count, 0)
    np.testing.assert_allclose(merged(changes, rule="trimmed_mean"), expected, atol=1e-6)


def test_krum_averages_all_but_the_outliers():
    changes = np.random.default_rng(0).normal(1, 0.3, size=(8, 50))
    changes[[2, 5]] *= -1
    expected = np.delete(changes, [2, 5], 0).mean(0)
    np.testing.assert_allclose(merged(changes, rule="krum"), expected, atol=1e-6)


def test_clipping_shrinks_to_a_multiple_of_the_median_and_blames_only_the_absurd():
    updates = [Update(1, 10, 1.0, to_bytes(np.float32([size]))) for size in (1, 1, 1, 3, 100)]
    result = merge(lambda: updates, Codec(1), Aggregate(cap=2))
    assert result.mean.tolist() == pytest.approx([7 / 5])
    assert result.capped == [False, False, False, False, True]


@pytest.mark.parametrize("rule", ["consensus", "median", "trimmed_mean", "krum"])
def test_sparse_updates_give_the_honest_mean_where_a_plain_median_gives_zero(rule):
    random, codec = np.random.default_rng(0), Codec(4001)
    changes = random.normal(size=4001) + 2 * random.normal(size=(20, 4001))
    changes[:4] *= -100
    sent = np.array([codec.decode(codec.encode(np.float32(row), 150)) for row in changes])
    honest = sent[4:].mean(0)
    assert np.count_nonzero(np.median(sent, 0)) < 10
    assert np.linalg.norm(merged(changes, 150) - honest) > 3 * np.linalg.norm(honest)

    result = merged(changes, 150, rule=rule)

    assert result @ honest > 0.6 * np.linalg.norm(result) * np.linalg.norm(honest)
    assert result @ honest > 0.4 * honest @ honest


def test_consensus_keeps_everyone_in_a_sound_fleet_and_remembers_who_pulled_against_it():
    random, records = np.random.default_rng(0), [Agreement() for _ in range(8)]

    def left_out(changes):
        lengths = np.linalg.norm(changes, axis=1)
        return np.flatnonzero(~trusted(changes, lengths, records, 2)).tolist()

    assert left_out(random.normal(size=(8, 500)) * np.c_[np.linspace(0.5, 3, 8)]) == []
    assert left_out(random.normal(size=(8, 500)) * np.c_[[9, 1, 1, 1, 1, 1, 7, 8]]) == [0, 7]
    assert left_out(random.normal(1, 1, (8, 500)) * np.c_[[1, 1, -1, 1, 1, 1, 1, 1]]) == [2]
    assert left_out(random.normal(size=(8, 500))) == [2]


def test_status_names_the_device_that_consensus_leaves_out_also_after_a_restart(tmp_path):
    write_fleet(tmp_path, 4, rows=60)
    write_log(tmp_path / "wrong" / "log.csv", labels=("stall", "run", "idle"))
    fleet = Fleet(make_job("aggregate.rule=consensus", "train.screen=false", devices=5), tmp_path)
    fleet.until(lambda: fleet.round == 2)
    fleet.aggregator.start()
    blamed = [each for each in fleet.finish().status.devices if each.reason]
    assert [(each.id, each.updates["rejected"]) for each in blamed] == [("wrong", 4)]


def rule_file(tmp_path, body):
    path = tmp_path / "mine.py"
    path.write_text(f"import numpy as np\n{body}\n")
    return str(path)


def test_a_users_rule_moves_the_model(tmp_path, pump_logs):
    rule = rule_file(tmp_path, "def merge(u, examples): return np.full(u.shape[1], len(examples))")
    job = make_job(f"aggregate.rule={rule}", "aggregate.momentum=0", "compression.ratio=1")
    fleet = Fleet(job, pump_logs).finish()
    assert set(fleet.core.run.history.weights(fleet.core.run.rounds.progress.head)) == {4 * 3}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x = 1", "defines no function `merge`"),
        ("def merge(u, n): return 1 / 0", "line 2: ZeroDivisionError"),
        ("def merge(u, n): return u", "one finite number for each weight"),
        ("def merge(u, n): return u[0] * np.nan", "one finite number for each weight"),
        ("raise SystemExit", "line 2: SystemExit"),
    ],
)
def test_a_broken_rule_is_refused_before_the_run(tmp_path, body, message):
    with pytest.raises(InputError, match=message):
        check_rule(Aggregate(rule=rule_file(tmp_path, body)))


def test_a_refused_edit_leaves_the_rule_that_worked(tmp_path):
    settings = Aggregate(rule=rule_file(tmp_path, "def merge(u, n): return u[1]"))
    check_rule(settings)
    rule_file(tmp_path, "def merge(u, n): return 1 / 0")
    with pytest.raises(InputError):
        check_rule(settings)
    assert merged(np.eye(2), rule=settings.rule).tolist() == [0, 1]


def test_a_rule_that_fails_in_a_round_stops_nothing_and_says_why(tmp_path, pump_logs):
    rule = rule_file(tmp_path, "def merge(updates, examples): return updates[7]")
    fleet = Fleet(make_job(f"aggregate.rule={rule}"), pump_logs)
    fleet.until(lambda: fleet.core.run.rounds.progress.failures)
    assert "line 2: IndexError" in fleet.status.waiting
    assert [each.updates["discarded"] for each in fleet.status.devices] == [1, 1, 1]
