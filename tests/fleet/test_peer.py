"""A site that trains by itself while its uplink is down, with the aggregator as the oracle."""

from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace
from support.fleet import Fleet
from support.logs import make_job, write_fleet, write_log

from aggregator.controls import Revoke, Rollback
from covey.codec import from_bytes
from covey.errors import GarbageError, InputError
from covey.events import Disconnected, FromSite, Received, Tick
from covey.predictor import PERSONAL, metadata_of
from covey.wire.answers import SiteUpdate, Update
from covey.wire.envelope import Signer
from covey.wire.messages import Report
from covey.wire.peers import BEACON, Certificate, read_beacon, sender_of, sign_beacon
from covey.wire.topics import parse

PEER = "aggregate.mode=peer", "peer.after=20", "train.deadline=60"
EXACT = "compression.ratio=1", "optimiser.schedule=constant"


def fleet_of(logs, *settings, rounds=4, devices=3, architecture="mlp"):
    job = make_job(*PEER, *settings, rounds=rounds, devices=devices, architecture=architecture)
    fleet = Fleet(job, logs)
    fleet.site_wire, fleet.lose_at_site = [], lambda message: False

    def delays(message):
        fleet.site_wire.append(message)
        return [] if fleet.lose_at_site(message) else [0.005]

    fleet.world.site_delays = delays
    return fleet


def progress(fleet, name="pump-0"):
    return fleet.devices[name].core.run.talk.progress


def cut_off_after(fleet, round, *names):
    """Once they have been told of the next round, and before they answer it."""
    names = names or fleet.devices
    fleet.until(lambda: fleet.round == round)
    fleet.until(lambda: all(fleet.devices[each].core.run._working for each in names))
    fleet.cut_off(*names)


def site_reaches(fleet, rounds, *names):
    fleet.until(
        lambda: all(progress(fleet, x).state.rounds >= rounds for x in names or fleet.devices)
    )


def reconnect(fleet, *names):
    fleet.cut_off(*(fleet.devices.keys() - names if names else ()))
    for name in names or fleet.devices:
        fleet.devices[name].start()  # Or it would sit out its wait between calls.


@pytest.mark.parametrize(("momentum", "merged"), [(0, 1), (0.8, 0)])
def test_lossless_a_sites_rounds_are_the_aggregators(tmp_path, momentum, merged):
    """A site starts with no velocity, as the aggregator does in round 1."""
    for at, rows in enumerate((100, 200, 400)):
        write_log(tmp_path / f"pump-{at}" / "log.csv", at, rows)
    settings = *EXACT, f"aggregate.momentum={momentum}"
    star = fleet_of(tmp_path, *settings, rounds=5 + merged).finish()
    fleet = fleet_of(tmp_path, *settings, "peer.rounds=5", rounds=6)
    fleet.until(lambda: fleet.core.run.rounds.open)
    cut_off_after(fleet, merged)
    site_reaches(fleet, 5)

    assert len({progress(fleet, name).weights.tobytes() for name in fleet.devices}) == 1
    np.testing.assert_allclose(progress(fleet).weights, star.weights, atol=1e-5)
    assert fleet.round == merged


def test_with_its_uplink_up_a_site_is_silent(pump_logs):
    fleet = fleet_of(pump_logs, "train.interval=500").finish(9999)
    fleet.wait(86400)

    assert not fleet.site_wire and fleet.status.health == "ok"
    assert len(fleet.sent(Report, "pump-0")) < 80


def test_bytes_for_each_peer_stay_level_as_the_site_grows(tmp_path):
    def sent(peers):
        logs = write_fleet(tmp_path / str(peers), peers, rows=60)
        settings = "peer.rounds=2", "train.steps=1", "model.options.width=256", *EXACT
        fleet = fleet_of(logs, *settings, devices=peers)
        cut_off_after(fleet, 1)
        site_reaches(fleet, 2)
        totals = Counter()
        for message in fleet.site_wire:
            totals[sender_of(message.payload)] += len(message.payload)
        del totals[""]
        return max(totals.values()) / 2 / fleet.weights.nbytes

    assert 1.3 < sent(3) < sent(12) < 2


@pytest.mark.parametrize("victim", [0, 1], ids=["the leader", "a follower"])
def test_the_group_re_forms_when_a_member_dies_and_it_catches_up_later(pump_logs, victim):
    fleet = fleet_of(pump_logs, "peer.rounds=6")
    cut_off_after(fleet, 1)
    name, *others = np.roll(sorted(fleet.devices, key=fleet.address), -victim).tolist()
    site_reaches(fleet, 2)
    seen, address = len(fleet.site_wire), fleet.address(name)
    fleet.until(lambda: any(sender_of(x.payload) == address for x in fleet.site_wire[seen:]))
    host = fleet.devices[name]
    host.feed = lambda event: None
    site_reaches(fleet, 6, *others)

    assert "among 2 device(s)" in " ".join(fleet.devices[others[0]].notices)
    del host.feed
    host.start()
    site_reaches(fleet, 6)
    assert len({progress(fleet, each).state for each in fleet.devices}) == 1


def test_lost_pieces_are_asked_for_again(pump_logs):
    calm, fleet = (fleet_of(pump_logs, "peer.rounds=3") for _ in range(2))
    lost = set()
    fleet.lose_at_site = lambda x: sender_of(x.payload) and len(lost) < 4 and not lost.add(x)
    for each in (calm, fleet):
        cut_off_after(each, 1)
        site_reaches(each, 3)

    assert len(lost) == 4
    np.testing.assert_array_equal(progress(fleet).weights, progress(calm).weights)


def moved_by_sites(fleet):
    """What the weights moved by in each round that had a site's update."""
    moves, apply = [], fleet.core.run.rounds._apply

    def watched():
        before, (poll,) = fleet.weights, fleet.core.run.rounds.open
        sites = [isinstance(answer, SiteUpdate) for _, answer in poll.answers()]
        apply()
        if any(sites):
            moves.append((fleet.weights - before, np.mean(sites)))

    fleet.core.run.rounds._apply = watched
    return moves


@pytest.mark.parametrize("settings", [EXACT, ()], ids=["lossless", "compressed"])
def test_a_sites_progress_is_merged_once_when_the_uplink_returns(pump_logs, settings):
    fleet = fleet_of(pump_logs, *settings, "peer.rounds=5")
    moves = moved_by_sites(fleet)
    cut_off_after(fleet, 1)
    site_reaches(fleet, 5)
    learned = progress(fleet).change
    reconnect(fleet)
    fleet.finish().wait(60)

    [(moved, share)] = moves
    assert share == 1
    assert np.linalg.norm(moved - learned) < (1e-5 if settings else 0.25) * np.linalg.norm(learned)
    assert not any(progress(fleet, name).state.rounds for name in fleet.devices)
    assert fleet.round == 4 and fleet.status.health == "ok"


def test_momentum_does_not_apply_a_sites_progress_again(pump_logs):
    fleet = fleet_of(pump_logs, *EXACT, "peer.rounds=5", "model.options.width=8", rounds=6)
    moves = moved_by_sites(fleet)
    cut_off_after(fleet, 1)
    site_reaches(fleet, 5)
    reconnect(fleet)
    fleet.until(lambda: moves)
    merged, seen, round = fleet.weights, len(fleet.sent(Report)), fleet.round
    fleet.until(lambda: fleet.round > round)
    updates = {x.answer for x in fleet.sent(Report)[seen:] if type(x.answer) is Update}

    mean = np.mean([from_bytes(each.payload) for each in updates], 0)
    np.testing.assert_allclose(fleet.weights - merged, 1.8 * mean, atol=1e-6)


def test_members_that_come_back_later_bring_only_what_is_new(pump_logs):
    settings = *EXACT, "peer.rounds=4", "train.interval=400", "train.min_devices=1"
    fleet = fleet_of(pump_logs, *settings, 'train.devices=["pump-*"]', rounds=2)
    fleet.until(lambda: fleet.round == 2)
    fleet.finish().cut_off(*fleet.devices)
    moves = moved_by_sites(fleet)
    fleet.until(lambda: progress(fleet).state.rounds == 2, 9999)

    def only(name):
        """It is the one device in reach, so a round's mean is its update."""
        rounds = fleet.round
        reconnect(fleet, name)
        fleet.until(lambda: not progress(fleet, name).state.rounds)
        fleet.wait(100)
        return fleet.round - rounds

    early = progress(fleet).change
    assert only("pump-0") == 1
    fleet.until(lambda: progress(fleet, "pump-1").state.rounds == 4, 9999)
    learned = progress(fleet, "pump-1").change
    fleet.devices["pump-0"].feed = lambda event: None
    assert only("pump-1") == 1
    fleet.devices["pump-1"].feed = lambda event: None
    only("pump-2")

    np.testing.assert_allclose(moves[0][0], early, atol=1e-6)
    np.testing.assert_allclose(sum(moved for moved, _ in moves), learned, atol=1e-6)
    assert len(moves) == 2


def test_a_late_site_update_is_sent_again_and_never_joins_the_residual(pump_logs):
    fleet = fleet_of(pump_logs, *EXACT, "peer.rounds=3", "train.min_devices=1", rounds=6)
    moves = moved_by_sites(fleet)
    cut_off_after(fleet, 1)
    site_reaches(fleet, 3)
    learned = progress(fleet).change
    reconnect(fleet)
    fleet.world.lose = lambda address, said: isinstance(getattr(said, "answer", 0), SiteUpdate)
    fleet.wait(200)
    fleet.world.lose = lambda address, said: False
    fleet.finish(9999).wait(600)

    [(moved, _)] = moves
    np.testing.assert_allclose(moved, learned, atol=1e-6)


@pytest.mark.parametrize("allowed", [True, False])
def test_the_sites_model_is_served_only_if_the_job_allows_it_and_it_wins(pump_logs, allowed):
    settings = f"peer.serve={allowed}".lower(), "peer.rounds=8", "train.steps=2", "release.every=1"
    fleet = fleet_of(pump_logs, *settings, "release.rule=always", rounds=1).finish()
    fleet.cut_off(*fleet.devices)
    site_reaches(fleet, 8)
    fleet.wait(30)

    assert [PERSONAL in metadata_of(x.model) for x in fleet.devices.values()] == [allowed] * 3

    state, vector = progress(fleet).state, progress(fleet).vector
    progress(fleet).adopt(replace(state, rounds=9), -vector)
    fleet.devices["pump-0"].feed(Tick())
    fleet.wait(30)
    assert PERSONAL not in metadata_of(fleet.devices["pump-0"].model)


def test_only_a_device_with_a_certificate_that_still_holds_is_a_peer(pump_logs):
    fleet = fleet_of(pump_logs, "peer.rounds=3", "train.min_devices=2", "train.interval=5")
    fleet.until(lambda: fleet.round == 1)
    fleet.cut_off("pump-2")
    fleet.control(Revoke("pump-2"))
    fleet.wait(3)
    fleet.cut_off(*fleet.devices)
    site_reaches(fleet, 3)

    assert " ".join(fleet.devices["pump-0"].notices).count("among 2 device(s)") == 3
    assert not [x for x in fleet.site_wire if parse(x.topic)[0] == fleet.address("pump-2")]

    key = Signer(fleet.devices["pump-1"].identity.secret).public
    shown = next(x for x in fleet.site_wire if x.payload[:1] == BEACON and key in x.payload)
    real, stranger = read_beacon(fleet.world.scheme, shown.payload), Signer(b"s" * 32)
    admit = fleet.devices["pump-0"].core.run.talk.directory.admit
    assert admit(Received(shown.topic, shown.payload))[1] == real
    own = Certificate(stranger.public, stranger.exchange_key, real.certificate.signature)
    for certificate in (own, real.certificate):
        forged = sign_beacon(stranger, replace(real, certificate=certificate))
        with pytest.raises(GarbageError, match="wrong signature"):
            admit(Received(shown.topic, forged))


@pytest.mark.parametrize("wakes_after", [0, 3], ids=["before the next outage", "during it"])
@pytest.mark.parametrize("reset", [False, True], ids=["merged", "reset"])
def test_a_device_that_slept_through_an_outage_joins_the_next_afresh(pump_logs, wakes_after, reset):
    settings = "peer.rounds=6", "train.min_devices=2", "release.every=1", "train.interval=5"
    fleet = fleet_of(pump_logs, *EXACT, *settings, "link.heartbeat=60", rounds=6)
    cut_off_after(fleet, 2)
    site_reaches(fleet, 6)
    old, sleeper = progress(fleet).state.outage, fleet.devices["pump-2"]
    sleeper.feed = lambda event: None
    if reset:
        fleet.control(Rollback(1, True))
    reconnect(fleet, "pump-0", "pump-1")
    fleet.finish().wait(30)
    fleet.cut_off(*fleet.devices)
    site_reaches(fleet, wakes_after, "pump-0", "pump-1")
    del sleeper.feed
    sleeper.start()

    fleet.until(
        lambda: (
            {progress(fleet, x).state.rounds for x in fleet.devices} == {6}
            and progress(fleet, "pump-2").state.outage != old
        )
    )
    assert len({progress(fleet, each).state for each in fleet.devices}) == 1


def test_training_that_an_operator_has_reset_does_not_come_back(pump_logs):
    fleet = fleet_of(pump_logs, "peer.rounds=3", "release.every=1", "train.interval=5", rounds=6)
    moves = moved_by_sites(fleet)
    cut_off_after(fleet, 3)
    site_reaches(fleet, 3)
    assert fleet.control(Rollback(1, True)).fix is None
    reconnect(fleet)
    fleet.finish()

    assert not moves and not progress(fleet).state.rounds


def test_status_names_a_device_that_has_no_site_broker(pump_logs):
    fleet = fleet_of(pump_logs).finish()
    fleet.devices["pump-1"].feed(FromSite(Disconnected()))
    fleet.wait(5)

    assert fleet.alerts()["troubled_devices"].devices == ["pump-1"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (["privacy.secure_aggregation=true"], "see each other's updates"),
        (["aggregate.optimiser=adam"], "only the mean and momentum"),
        (["aggregate.rule=median"], "only the mean and momentum"),
        (["train.method=ridge"], "solved from plain sums|asks for peer all-reduce"),
        (["train.method=scaffold"], "asks for peer all-reduce"),
        (["link.disconnect=true"], "must notice"),
        (["peer.serve=true", "model.task=anomaly"], "must win on known answers"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(settings, reason):
    with pytest.raises(InputError, match=reason):
        make_job(*PEER, *settings)
