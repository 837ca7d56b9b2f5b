import hashlib
import itertools

import numpy as np
import pytest
from support.fleet import Fleet
from support.logs import STATES, make_job, write_fleet, write_log

from aggregator.controls import Approve, Pin, Rollback, Unpin
from aggregator.jobs.releases import ReleaseRecord, ReleaseStore
from aggregator.monitoring.lineage import read_model
from covey.datasets import open_dataset
from covey.errors import CoveyError
from covey.events import Received
from covey.state.records import MemoryStore, Records
from covey.wire.answers import Scores, Tally
from covey.wire.instructions import Train
from covey.wire.messages import Order
from edge_agent.core import Leave


def shuffle_training_labels(fleet, logs, random):
    for name, host in fleet.devices.items():

        def shuffled(job, name=name):
            dataset = open_dataset(logs / name, job)
            random.shuffle(dataset.train.targets)
            return dataset

        host.worker._datasets._open_data = shuffled


@pytest.mark.parametrize(
    ("seed", "architecture"), [*itertools.product(range(4), ["logistic", "mlp"])]
)
def test_a_candidate_trained_on_shuffled_labels_never_passes(seed, architecture, pump_logs):
    job = make_job("release.every=1", f"train.seed={seed}", rounds=8, architecture=architecture)
    fleet = Fleet(job, pump_logs)
    shuffle_training_labels(fleet, pump_logs, np.random.default_rng(seed))
    fleet.finish()
    assert {each.state for each in fleet.lineage} == {"rejected"}
    assert [host.model for host in fleet.devices.values()] == [None] * 3


@pytest.fixture(scope="module")
def ten_pumps(tmp_path_factory):
    return write_fleet(tmp_path_factory.mktemp("ten"), 10, rows=120)


@pytest.fixture
def second_release_starts(ten_pumps):
    """A fleet on release 1, at the moment that its first canary is offered release 2."""
    settings = "release.every=1", "release.stages=[0.1, 0.5]", "release.soak=20", "train.steps=3"
    fleet = Fleet(make_job(*settings, "train.interval=200", rounds=2, devices=10), ten_pumps)
    fleet.until(lambda: (entry := fleet.core.run.rollout.current) and entry.number == 2)
    (fleet.canary,) = (
        n for n in fleet.devices if fleet.address(n) in fleet.core.run.rollout.state.canaries
    )
    return fleet


def offered(fleet, number):
    return {
        name
        for name in fleet.devices
        if any(
            order.release and order.release.number == number for order in fleet.sent(Order, name)
        )
    }


def test_a_release_widens_stage_by_stage(second_release_starts):
    fleet, counts = second_release_starts, []
    for _ in range(3):
        fleet.wait(15)
        counts.append(list(fleet.serving().values()).count(2))
        fleet.wait(7)
    assert counts == [1, 5, 10]


def do_worse(fleet, host):
    """The canary meets data on which only the new release fails."""
    run = host.worker.run

    def sabotaged(work):
        done = run(work)
        if isinstance(done, Scores):
            return Scores(
                done.id,
                done.windows,
                done.baseline,
                Tally(20, (0, 0, 0), done.windows),
                done.rival,
            )
        return done

    host.worker.run = sabotaged


def go_silent(fleet, host):
    fleet.until(lambda: host.core.run.release.live.number == 2)
    fleet.cut_off(host.identity.name)


def fail_to_install(fleet, host):
    def refuse(model):
        raise CoveyError("its smoke test failed")

    host.worker.installer._swap = refuse


@pytest.mark.parametrize(
    ("mishap", "reason"),
    [(do_worse, "did worse"), (go_silent, "went silent"), (fail_to_install, "smoke test failed")],
)
def test_a_release_that_fails_on_its_canary_is_rolled_back(mishap, reason, second_release_starts):
    fleet = second_release_starts
    mishap(fleet, fleet.devices[fleet.canary])
    fleet.finish().wait(4000)
    assert fleet.lineage[-1].state == "rolled back" and reason in fleet.lineage[-1].reason
    assert offered(fleet, 2) == {fleet.canary}
    heard = [h for name, h in fleet.devices.items() if fleet.device(name).state != "offline"]
    assert {host.model for host in heard} == {read_model(fleet.aggregator.records, 1)}


def test_a_last_release_lost_to_a_dropped_link_is_tried_again(second_release_starts):
    fleet = second_release_starts
    go_silent(fleet, fleet.devices[fleet.canary])
    assert fleet.finish().status.release == 1
    fleet.cut_off()
    fleet.until(lambda: set(fleet.serving().values()) == {3}, seconds=5000)
    assert [(each.round, each.state) for each in fleet.lineage[1:]] == [
        (2, "rolled back"),
        (2, "live"),
    ]


def test_a_candidate_that_a_pin_dropped_comes_back_when_it_is_cleared(second_release_starts):
    fleet = second_release_starts
    fleet.control(Pin())
    assert fleet.finish().status.release == 1
    fleet.control(Unpin())
    assert fleet.finish().status.release == 3


def test_a_held_first_release_can_be_turned_down(pump_logs):
    fleet = Fleet(make_job("release.approval=true"), pump_logs)
    fleet.wait(100)
    assert "turned down" in fleet.control(Rollback()).text
    assert fleet.finish().lineage[-1].state == "rolled back"


def test_a_canary_that_is_stopped_is_replaced(second_release_starts):
    fleet = second_release_starts
    fleet.devices[fleet.canary].feed(Leave())
    assert fleet.finish().status.release == 2


@pytest.fixture
def three_releases(pump_logs):
    job = make_job("release.every=1", "train.steps=3", "train.interval=100", rounds=5)
    fleet = Fleet(job, pump_logs)
    fleet.until(lambda: set(fleet.serving().values()) == {3})
    fleet.wait(5)
    return fleet


def test_lineage_names_the_file_the_job_and_the_contributors(three_releases):
    fleet = three_releases
    assert [(each.release, each.round, each.state) for each in fleet.lineage] == [
        (1, 1, "superseded"),
        (2, 2, "superseded"),
        (3, 3, "live"),
    ]
    live = fleet.lineage[-1]
    assert live.file_hash == hashlib.sha256(fleet.devices["pump-0"].model).hexdigest()
    assert live.contributors == list(fleet.devices) and live.metrics["accuracy"] > 0.8


def test_a_rollback_needs_no_download_and_cannot_be_undone_by_replay(three_releases):
    fleet = three_releases
    before, mark = list(fleet.world.wire), len(fleet.sent(Order))
    assert fleet.control(Rollback()).text == "release 2 is live, and stays so until `covey unpin`"
    fleet.wait(5)
    assert not any(order.paths for order in fleet.sent(Order)[mark:])
    for restart in (False, True):
        for host in fleet.devices.values():
            if restart:
                host.start()
            for message in before:
                if message.topic == host.core.session.inbox:
                    host.feed(Received(message.topic, message.payload))
                    assert host.core.run.release.wanted is None
        fleet.wait(5)
        assert {h.model for h in fleet.devices.values()} == {
            read_model(fleet.aggregator.records, 2)
        }


def test_a_rollback_can_reset_training(three_releases):
    fleet = three_releases
    assert fleet.aggregator.store.names("algorithm/") == [
        "algorithm/residual",
        "algorithm/velocity",
    ]
    fleet.control(Rollback(1, reset_training=True))
    assert not fleet.aggregator.store.names("algorithm/")
    fleet.until(lambda: fleet.round == 4)
    train = [o.instruction for o in fleet.sent(Order) if isinstance(o.instruction, Train)][-1]
    assert train.weights == fleet.core.run.releases.numbered(1).weights and train.restart


def test_a_pin_holds_until_it_is_cleared(three_releases):
    fleet = three_releases
    fleet.control(Pin(1))
    assert set(fleet.finish().serving().values()) == {1} and fleet.round == 5
    fleet.control(Unpin())
    assert set(fleet.finish().serving().values()) == {4}


def test_a_release_can_wait_for_approval(pump_logs):
    fleet = Fleet(make_job("release.approval=true"), pump_logs)
    assert "no release waits" in fleet.control(Approve()).text
    assert "no release is live" in fleet.control(Rollback()).text
    fleet.wait(10_000)
    assert fleet.lineage[-1].state == "held" and set(fleet.serving().values()) == {0}
    assert fleet.control(Rollback(7)).fix == "These are kept: 1."
    fleet.control(Approve())
    assert set(fleet.finish().serving().values()) == {1}


def test_a_fleet_with_nothing_held_out_is_told_so(tmp_path):
    for index in range(3):
        write_log(tmp_path / f"pump-{index}" / "log.csv", index, rows=8, labels=STATES)
    fleet = Fleet(make_job(), tmp_path).finish()
    assert "no device has held-out windows" in fleet.lineage[-1].reason


def test_failed_releases_never_push_out_the_one_to_go_back_to():
    releases = ReleaseStore(Records(MemoryStore()))
    for serial, state in enumerate(["superseded", "live", *["rolled back"] * 5], 1):
        releases.add(ReleaseRecord(serial, serial, b"", "", [], 0.0, state=state), ())
    releases.prune(2)
    assert list(releases.entries) == [1, 2, 6, 7]


def test_a_candidate_that_was_dropped_between_marks_is_due_again_at_once(pump_logs):
    fleet = Fleet(make_job("release.every=10", "release.approval=true", rounds=40), pump_logs)
    fleet.until(lambda: fleet.round == 13)
    rollout = fleet.core.run.rollout
    rollout.withdraw("")
    rollout.propose(13, fleet.core.run.rounds.progress)
    assert not rollout.is_due(14)
    rollout.reopen()
    assert rollout.is_due(13)
