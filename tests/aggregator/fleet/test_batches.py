import numpy as np
from msgspec.structs import replace
from support.fleet import Fleet
from support.logs import make_job
from support.wiretap import forge

from aggregator.fleet.fleet import MessageBatch
from covey.codec import to_bytes
from covey.events import Received, Save
from covey.wire.answers import Update
from covey.wire.messages import Report


def is_update(message):
    return isinstance(message, Report) and isinstance(message.answer, Update)


def test_a_batch_is_saved_once_and_checked_as_strictly(pump_logs):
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

    effects = fleet.core.handle(MessageBatch([*batch, sound]), fleet.aggregator.now)
    for effect in effects:
        fleet.aggregator.apply(effect)

    assert sum(isinstance(each, Save) for each in effects) == 1
    assert fleet.status.dropped["replayed"] == 1
    assert [poll.useful for poll in fleet.core.run.rounds.open] == [1]
    assert fleet.device("pump-1").updates["rejected"] == fleet.status.dropped["garbage"] == 1
