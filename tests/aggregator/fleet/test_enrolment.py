import copy
import random

import pytest
from msgspec.structs import replace
from support.fleet import Fleet
from support.logs import make_job
from support.wiretap import forge

from aggregator.controls import Revoke
from aggregator.monitoring.lineage import read_model
from covey.events import Received
from covey.faults import Code, Fault
from covey.wire import topics
from covey.wire.messages import Ticket
from edge_agent.jobs.work import Hold


@pytest.fixture
def fleet(pump_logs):
    fleet = Fleet(make_job("train.interval=50", rounds=30), pump_logs)
    fleet.logs = pump_logs / "pump-0"
    fleet.until(lambda: fleet.round == 1)
    return fleet


def names(fleet):
    return [each.id for each in fleet.status.devices if each.state != "revoked"]


def test_a_token_expires_but_its_devices_stay(fleet):
    token = fleet.aggregator.token(b"short", expires=int(fleet.world.now) + 60)
    fleet.add("early", fleet.logs, token)
    fleet.wait(61)
    late = fleet.add("late", fleet.logs, token)
    fleet.devices["early"].start()
    fleet.wait(100)
    assert "late" not in names(fleet) and fleet.device("early").updates["merged"] >= 2
    assert "expired" in late.notices[0] and "expired" in fleet.status.refused[0]["reason"]


def test_a_token_can_be_used_up_and_its_limit_cannot_be_edited(fleet):
    token = fleet.aggregator.token(b"two", uses=2)
    for name in "abc":
        fleet.add(name, fleet.logs, token)
    fleet.add("d", fleet.logs, replace(token, ticket=Ticket(b"two", 0, 99)))
    fleet.wait(100)
    assert names(fleet)[:3] == ["a", "b", "pump-0"] and "used up" in fleet.devices["c"].notices[0]
    assert fleet.status.dropped["garbage"] > 0


def test_a_second_key_cannot_take_an_id_until_the_first_is_revoked(fleet):
    twin = fleet.add("pump-1", fleet.logs, fleet.aggregator.token(b"new"), key="another")
    fleet.wait(100)
    assert "another device is enrolled" in twin.notices[0]
    assert "a second key" in fleet.device("pump-1").reason
    fleet.control(Revoke("pump-1"))
    fleet.wait(200)
    rows = [each for each in fleet.status.devices if each.id == "pump-1"]
    assert rows[0].updates["merged"] > 0 and rows[0].reason is None and rows[1].state == "revoked"


def test_revoking_voids_an_update_that_was_already_accepted(fleet):
    fleet.devices["pump-2"].work_seconds = 10
    fleet.until(lambda: [poll.useful for poll in fleet.core.run.rounds.open] == [2])
    fleet.control(Revoke("pump-0"))
    stolen = fleet.add("thief", fleet.logs)  # With the token that was on the revoked device.
    fleet.devices["pump-0"].start()
    fleet.wait(300)
    updates = fleet.device("pump-0").updates
    assert (updates["merged"], updates["discarded"]) == (1, 1) and fleet.round > 3
    assert "cancelled" in stolen.notices[0]
    assert any("revoked" in notice for notice in fleet.devices["pump-0"].notices)
    assert 'Did you mean "pump-1"' in fleet.control(Revoke("pump1")).fix


def test_two_devices_from_one_card_are_shown_until_one_is_gone(fleet):
    original = fleet.devices["pump-0"]
    clone = fleet.add("pump-0", fleet.logs)
    clone.store.rows, clone._chance = copy.deepcopy(original.store.rows), random.Random(1)
    clone.start()
    fleet.wait(60)
    merged = fleet.device("pump-0").updates["merged"]
    for _ in range(5):
        fleet.wait(100)
        assert fleet.device("pump-0").state == "cloned"
    assert fleet.device("pump-0").updates["merged"] == merged
    clone.feed = lambda event: None
    fleet.until(lambda: fleet.device("pump-0").updates["merged"] > merged, seconds=600)


def test_a_cloned_card_under_another_id_is_refused(fleet):
    copied = fleet.add("pump-9", fleet.logs, key="pump-0")
    fleet.wait(100)
    assert 'its key is that of "pump-0"' in copied.notices[0]
    assert fleet.status.refused[0]["id"] == "pump-9" and fleet.device("pump-0").reason is None


def test_a_device_that_lost_its_records_rejoins_with_its_key(fleet):
    fleet.until(lambda: fleet.round == 12)
    host = fleet.devices["pump-0"]
    host.store.rows.clear()
    host.start()
    fleet.finish()
    assert fleet.device("pump-0").updates["merged"] >= 29
    assert host.model == read_model(fleet.aggregator.records)


def test_an_aggregator_restored_from_a_backup_goes_on(fleet):
    backup = dict(fleet.aggregator.store.rows)
    fleet.add("newer", fleet.logs)
    fleet.until(lambda: fleet.round == 25)
    fleet.aggregator.store.rows = backup
    fleet.aggregator.start()
    fleet.finish().wait(7 * 3600)
    assert {host.model for host in fleet.devices.values()} == {read_model(fleet.aggregator.records)}


def test_replays_and_forgeries_change_nothing_but_the_counts(fleet):
    fleet.wait(10)
    before = fleet.status
    upward = [
        each for each in fleet.world.wire if each.topic[-1] in "ju" and fleet.world.read(each)
    ]
    chance, other = (
        random.Random(0),
        topics.topic(fleet.core.fleet.state.id, fleet.address("pump-2"), "u"),
    )
    for message in upward:
        said, payload = fleet.world.read(message), bytearray(message.payload)
        payload[chance.randrange(len(payload))] ^= 1 << chance.randrange(8)
        fresh = replace(said, seq=10**6) if hasattr(said, "seq") else replace(said, name="me")
        for topic, forged in (
            (message.topic, message.payload),
            (message.topic, bytes(payload)),
            (message.topic, forge(message.topic, fresh)),
            (message.topic, chance.randbytes(chance.randrange(300))),
            (message.topic, b"\x01" + b"\x91" * 60_000),
            (other + "/x", message.payload),
        ):
            fleet.aggregator.feed(Received(topic, forged))
    fleet.wait(5)
    after = fleet.status
    assert after.dropped["garbage"] == 5 * len(upward) and after.dropped["replayed"] > 0
    assert [(d.id, d.state, d.updates) for d in after.devices] == [
        (d.id, d.state, d.updates) for d in before.devices
    ]


def test_no_secret_crosses_the_broker(fleet):
    traffic = b"".join(each.payload for each in fleet.world.wire)
    secrets = (
        fleet.aggregator.token().secret,
        fleet.world.secret("pump-0"),
        fleet.world.secret("aggregator"),
    )
    assert not any(secret in traffic for secret in secrets)


def test_a_chattering_device_is_throttled_and_the_rest_go_on(fleet):
    for index in range(500):
        fleet.devices["pump-0"].feed(Hold("fan", Fault(Code.HEAT if index % 2 else Code.LOAD)))
    fleet.wait(1)
    assert fleet.status.dropped["throttled"] > 400
    fleet.until(lambda: fleet.round == 3, seconds=150)
