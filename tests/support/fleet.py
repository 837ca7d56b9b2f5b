"""A small fleet in virtual time, with handles to reach into it."""

import math

from aggregator import handover
from aggregator.controls import Apply, Propose, Reply, Request
from aggregator.fleet.job_list import find_job
from aggregator.monitoring.lineage import read_lineage
from aggregator.monitoring.status import read_status
from covey.compiler.proposal import fit_proposal
from covey.datasets import open_dataset
from covey.wire.envelope import Signer
from covey.wire.topics import parse
from edge_agent.jobs.runtime import Runtime
from edge_agent.session.identity import Identity
from simulations.virtual import AggregatorHost, DeviceHost
from support.wiretap import OpenWorld


class TappedWorld(OpenWorld):
    """Keeps every message, and loses those that `lose(address, message)` picks."""

    def __init__(self, seed):
        super().__init__(seed)
        self.wire = []
        self.lose = lambda address, message: False

    def delays(self, message):
        self.wire.append(message)
        if self.lose(parse(message.topic)[0], self.read(message)):
            return []
        return super().delays(message)


def proposal(run, model):
    own = run.revisions[run.revisions.whole_of(run.revisions.graph)]
    blank = own.render(run.halves.joined(run.revisions.graph, run.rounds.progress.head), 0, {})
    packed, _ = fit_proposal(model, "model.onnx", run.settings.job, own, blank)
    return Propose("model.onnx", packed, own.graph, job=run.name)


def rotation(host, root=None, new_root=None):
    """The next online key of an aggregator or a gateway, and the request that makes it so."""
    keys = host.core.fleet.keys
    online = Signer(secret := host.world.secret(f"aggregator {keys.key.hex()}"))
    last = root or Signer(host.secret)
    return secret, handover.rotation(host.records, keys, last, online, new_root or root)


def rotate(host, root=None, new_root=None):
    secret, control = rotation(host, root, new_root)
    host.feed(Request("test", control))
    if (reply := host.records.need("reply/test", Reply)).fix is None:
        host.secret = secret
        host.start()
    return reply


class Fleet:
    def __init__(self, job, logs=None, survey_every=math.inf):
        """With `survey_every`, devices look at their logs again and again, as real ones do."""
        self.world, self.survey_every = TappedWorld(job.train.seed), survey_every
        self.notices = []
        self.aggregator = AggregatorHost(self.world, job)
        self.aggregator.on_notice = lambda notice: self.notices.append(notice.text)
        self.aggregator.start()
        self.devices = {}
        self._runtime = Runtime()
        for folder in sorted(logs.iterdir()) if logs else ():
            self.add(folder.name, folder)

    def add(self, name, logs, token=None, key=None, tags=None, **owner):
        token = token or self.aggregator.token()
        identity = Identity(name, self.world.secret(key or name), token, tags or {}, **owner)
        host = DeviceHost(
            self.world,
            identity,
            lambda job: open_dataset(logs, job, needs_windows=False),
            self._runtime,
        )
        host.notices, host.survey_every = [], self.survey_every
        host.on_notice = lambda notice: host.notices.append(notice.text)
        self.devices.setdefault(name, host)
        host.start()
        return host

    @property
    def core(self):
        return self.aggregator.core

    @property
    def round(self):
        return self.core.run.rounds.progress.round

    @property
    def weights(self):
        return self.core.run.history.weights(self.core.run.rounds.progress.head)

    @property
    def status(self):
        return read_status(self.aggregator.records, running=True, now=self.aggregator.now)

    @property
    def lineage(self):
        return read_lineage(self.aggregator.records)

    def device(self, name):
        return next(each for each in self.status.devices if each.id == name)

    def address(self, name):
        return self.devices[name].core.session.address

    def serving(self):
        return {name: host.core.run.release.live.number for name, host in self.devices.items()}

    def until(self, condition, seconds=3600):
        assert self.world.run(condition, seconds), (self.status, self.notices[-5:])

    def wait(self, seconds):
        self.world.run(lambda: False, seconds)

    def finish(self, seconds=3600):
        self.until(lambda: self.core.done, seconds)
        return self

    def cut_off(self, *names):
        addresses = {self.address(name) for name in names}
        self.world.lose = lambda address, message: address in addresses

    def control(self, control):
        self.aggregator.feed(Request("test", control))
        return self.aggregator.records.need("reply/test", Reply)

    def apply(self, job):
        reply = self.control(Apply(job))
        assert reply.fix is None, reply
        return reply

    def status_of(self, job):
        return read_status(self.aggregator.records, running=True, job=job, now=self.aggregator.now)

    def records_of(self, job):
        return find_job(self.aggregator.records, job).records(self.aggregator.records)

    def alerts(self):
        return {each.kind: each for each in self.status.alerts}

    def propose(self, model, job=None):
        return self.control(proposal(self.core.runs[job] if job else self.core.run, model))

    def rotate(self, root=None, new_root=None):
        return rotate(self.aggregator, root, new_root)

    def sent(self, kind, name=None):
        """Every message of a kind so far, to or from one device if it is named."""
        messages = (
            self.world.read(each)
            for each in self.world.wire
            if name is None or parse(each.topic)[0] == self.address(name)
        )
        return [message for message in messages if isinstance(message, kind)]
