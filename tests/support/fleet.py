"""A small fleet in virtual time, with handles to reach into it."""

from aggregator.controls import Reply, Request
from aggregator.monitoring.lineage import read_lineage
from aggregator.monitoring.status import read_status
from covey.datasets import open_dataset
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


class Fleet:
    def __init__(self, job, logs=None):
        self.world = TappedWorld(job.train.seed)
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
        host.notices = []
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
        return read_status(self.aggregator.records, running=True)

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

    def sent(self, kind, name=None):
        """Every message of a kind so far, to or from one device if it is named."""
        messages = (
            self.world.read(each)
            for each in self.world.wire
            if name is None or parse(each.topic)[0] == self.address(name)
        )
        return [message for message in messages if isinstance(message, kind)]
