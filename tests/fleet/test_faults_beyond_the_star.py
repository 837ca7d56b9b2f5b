"""Split, peer and graph learning in the storm of `support.faults`. BEYOND_SEEDS=0:300 runs more.

As there, the checks use only what crossed the wire and what reached a disk.
"""

import functools
import os
from collections import Counter
from unittest import mock

import msgspec
import numpy as np
import pytest
from support import faults
from support.logs import make_job, write_fleet
from support.roads import road_job, write_road

from aggregator.jobs import outages
from aggregator.jobs.records import Progress
from aggregator.monitoring.status import read_status
from covey.codec import from_bytes, weights_id
from covey.datasets import open_dataset
from covey.predictor import PERSONAL, metadata_of
from covey.wire import chunks
from covey.wire.answers import SiteUpdate, Update
from covey.wire.messages import Report, Verdict
from covey.wire.peers import SiteState, sender_of
from covey.wire.topics import parse
from edge_agent.session.identity import Identity
from simulations import virtual

SEEDS = range(*map(int, os.environ.get("BEYOND_SEEDS", "0:6").split(":")))
ROUNDS = 5
USUAL = "train.deadline=40", "train.interval=25", "train.steps=4", "release.every=2"
USUAL += "link.heartbeat=200", "aggregate.momentum=0", f"train.rounds={ROUNDS}"


class Storm(faults.Storm):
    def __init__(self, seed):
        super().__init__(seed)
        self.sent, self.site_models = {}, {}

    def delays(self, message):
        if isinstance(said := self.read(message), Report) and isinstance(said.answer, Update):
            self.sent[parse(message.topic)[0], 0, said.answer.id] = said.answer
        return super().delays(message)

    def site_delays(self, message):
        copies = 0 if self.maybe(faults.LOST) else 1 + self.maybe(faults.DOUBLED)
        late = self.maybe(faults.LATE)
        return [self.chance.expovariate(0.5) if late else 0.005 for _ in range(copies)]


class Aggregator(faults.Mortal, virtual.AggregatorHost):
    partition = faults.Aggregator.partition

    def __init__(self, world, job):
        super().__init__(world, job)
        self.round, self.fates, self.merged_to = 0, Counter(), {}

    def audit(self, before, after):
        now = msgspec.msgpack.decode(after["progress"], type=Progress).round
        assert now - self.round in (0, 1), "a round was skipped or undone"
        if before.get("back") != after.get("back") and "back" in before:
            assert now > self.round, "the back moved with no round"
        if now > self.round and self.job.aggregate.mode == "peer":
            self._audit_mean(before, after)
        self.round = now
        for key in (each for each in after if each.startswith("participant/")):
            record = msgspec.msgpack.decode(after[key])
            self.fates[record["address"]] = record.get("merged", 0) + record.get("discarded", 0)

    def _audit_mean(self, before, after):
        """A site's update counts for what the site has learned since what was last merged."""

        def merged(rows, address):
            return msgspec.msgpack.decode(rows.get(f"participant/{address}", b"\x80")).get("merged")

        [round] = (int(key[-12:]) for key in before if key.startswith("poll/round/"))
        sent = [(key[0], each) for key, each in self.world.sent.items() if key[2] == round]
        updates = [x for address, x in sent if merged(before, address) != merged(after, address)]
        changes, known = [from_bytes(each.payload).copy() for each in updates], dict(self.merged_to)
        for change, each in zip(changes, updates, strict=True):
            if isinstance(each, SiteUpdate):
                reached = self.world.site_models[each.outage, each.rounds]
                assert any(np.array_equal(change, x) for x in reached), "no site learned that"
                rounds, earlier = known.get(each.outage, (0, 0))
                assert each.rounds > rounds, "a site's progress was merged twice"
                if each.rounds > self.merged_to.get(each.outage, (0,))[0]:
                    self.merged_to[each.outage] = each.rounds, change.copy()
                change -= earlier
                self.world.injected["site merged"] += 1
        norms = np.linalg.norm(changes, axis=1, keepdims=True)
        capped = changes * np.minimum(1, 10 * np.quantile(norms, 0.5, method="lower") / norms)
        mean = np.average(capped, 0, [each.examples for each in updates])
        old, new = (
            from_bytes(rows[f"weights/{msgspec.msgpack.decode(rows['progress'])['head'].hex()}"])
            for rows in (before, after)
        )
        np.testing.assert_allclose(new - old, mean, atol=1e-5, err_msg="merged twice, or never")


class Device(faults.Device):
    def swap(self, job, model):
        behind = metadata_of(model).get(PERSONAL)
        if behind:
            assert (self.core.session.address, bytes.fromhex(behind)) in self.world.signed
            virtual.DeviceHost.swap(self, job, model)
        else:
            super().swap(job, model)

    def audit(self, before, after):
        key = "job/0/site weights"
        if key in self.written and key in after:
            state = msgspec.convert(msgspec.msgpack.decode(after["job/0/site"])["state"], SiteState)
            vector = from_bytes(after[key])
            assert weights_id(vector) == state.id, "a site's round was stored in part"
            start, reached, _ = np.split(vector, 3)
            self.world.site_models.setdefault((state.outage, state.rounds), []).append(
                reached - start
            )


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    pumps, road = (tmp_path_factory.mktemp(name) for name in ("pumps", "road"))
    return write_fleet(pumps, rows=100), write_road(road, 3, 200)


def weather(seed, job, logs):
    """Returns the world, once the fleet has come through it."""
    world = Storm(seed)
    chance, aggregator, devices = world.chance, Aggregator(world, job), []
    small = chance.random() < 0.25 and job.aggregate.mode != "peer"
    with mock.patch.multiple(chunks, INLINE_BYTES=300 if small else 8192, CHUNK_BYTES=2048):
        world.raging = False
        aggregator.start()
        for folder in sorted(logs.iterdir()):
            secret, token = world.secret(folder.name), aggregator.token()
            identity = Identity(folder.name, secret, token, may_upload=True, shares_readings=True)
            read = functools.partial(open_dataset, folder)
            devices.append(Device(world, identity, read, faults._runtime))
            devices[-1].work_seconds = chance.choice([0.5, 3])
            devices[-1].start()
        world.run(lambda: aggregator.round == 1 or job.aggregate.mode != "peer")
        world.raging = True
        for _ in range(chance.randrange(5, 30)):
            act = chance.choice(
                [x for x in faults.MEDDLING if x not in ("rollback", "forged order")]
            )
            meddle = functools.partial(faults._meddle, world, aggregator, devices, act)
            world.after(chance.uniform(0, faults.STORM_SECONDS), meddle)
        for host in devices if job.aggregate.mode == "peer" else ():
            world.after(chance.uniform(0, 20), functools.partial(host.partition, True))
            world.after(chance.uniform(100, 400), functools.partial(host.partition, False))
        world.run(lambda: False, 400)
        world.raging = False

        def is_settled():
            alive = all(host.alive for host in (aggregator, *devices))
            runs = [host.core.run for host in devices]
            live = aggregator.core.run.releases.live
            return (
                alive
                and aggregator.core.done
                and not any(run.answer or run.talk.progress.state.rounds for run in runs)
                and {run.release.live.number for run in runs} == {live.number if live else 0}
            )

        assert world.run(is_settled, 20_000), read_status(aggregator.records, running=True)
    assert aggregator.round >= ROUNDS
    accepted = Counter(key[0] for key in world.sent if world.verdicts.get(key) is Verdict.ACCEPTED)
    assert +aggregator.fates == accepted, "an update was not merged or discarded once"
    world.aggregator = aggregator
    return world


@pytest.mark.parametrize("seed", SEEDS)
def test_split_learning_loses_nothing(seed, folders):
    frozen = ['model.freeze=["*", "!head"]'] * (seed % 3 == 2)
    settings = "train.method=split", "split.pipeline=2", "model.options.width=16", *frozen
    weather(seed, make_job(*USUAL, *settings, architecture="mlp"), folders[0])


@pytest.mark.parametrize("seed", SEEDS)
def test_graph_learning_loses_nothing(seed, folders):
    world = weather(seed, road_job(*USUAL, "graph.readings=true", sensors=3), folders[1])

    pairs = {(sender_of(x.payload), parse(x.topic)[0]) for x in world.wire if sender_of(x.payload)}
    assert pairs and pairs <= world.aggregator.core.fleet.links()


def peer_storm(seed, folders):
    settings = "aggregate.mode=peer", "peer.after=10", "peer.serve=true", "compression.ratio=1"
    return weather(seed, make_job(*USUAL, *settings, "train.min_devices=1"), folders[0])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_sites_progress_is_merged_once(seed, folders):
    world = peer_storm(seed, folders)

    assert world.injected["site merged"] or not world.site_models


def test_the_storm_finds_a_site_that_is_merged_twice(folders):
    planted = mock.patch.object(outages.Outages, "new_in", lambda self, update, codec: update)
    with planted, pytest.raises(AssertionError, match="merged twice"):
        for seed in range(20):
            peer_storm(seed, folders)
