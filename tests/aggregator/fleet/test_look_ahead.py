import numpy as np
from msgspec.structs import replace
from support.fleet import Fleet
from support.logs import make_job
from support.wiretap import forge

from covey.codec import to_bytes
from covey.events import Received
from covey.wire.answers import Update
from covey.wire.envelope import Channel
from covey.wire.messages import Report


def is_update(message):
    return isinstance(message, Report) and isinstance(message.answer, Update)


def test_a_batch_that_was_shown_ahead_is_checked_once_and_as_strictly(pump_logs, monkeypatch):
    fleet = Fleet(make_job(), pump_logs)
    fleet.world.lose = lambda address, message: is_update(message)
    fleet.until(lambda: sum(map(is_update, fleet.sent(Report))) == 3)
    sound, spoiled, forged = (
        next(
            Received(each.topic, each.payload)
            for each in fleet.world.wire
            if fleet.address(name) in each.topic and is_update(fleet.world.read(each))
        )
        for name in fleet.devices
    )
    report, absurd = fleet.world.read(spoiled), np.full(fleet.core.run.revisions.codec.size, 1e30)
    report = replace(report, answer=replace(report.answer, payload=to_bytes(absurd)))
    batch = [
        sound,
        Received(spoiled.topic, fleet.world.seal(spoiled.topic, report)),
        Received(forged.topic, forge(forged.topic, fleet.world.read(forged))),
    ]

    fleet.core.fleet.look_ahead(batch)
    checked, opens = [], Channel.open
    monkeypatch.setattr(Channel, "open", lambda *m: checked.append(m[1]) or opens(*m))
    for event in batch:
        fleet.aggregator.feed(event)

    assert [topic for topic in checked if topic.endswith("/u")] == [forged.topic]
    assert [poll.useful for poll in fleet.core.run.rounds.open] == [1]
    assert fleet.device("pump-1").updates["rejected"] == fleet.status.dropped["garbage"] == 1
