"""What an operator does to a fleet in a storm, and what must be true of it afterwards.

A command that meets a dead aggregator, or a power cut, may or may not have been carried out. So
what was done is read from the aggregator's disk.
"""

import functools
from dataclasses import replace

from aggregator.controls import Apply, Forget, Request, Retire
from aggregator.fleet.job_list import read_jobs
from aggregator.fleet.keys import stored_keys
from aggregator.fleet.roster import Device
from aggregator.jobs.releases import Catalogue
from aggregator.monitoring.lineage import read_model
from covey.events import Publish
from covey.wire.envelope import Signer
from covey.wire.messages import Order
from support.fleet import proposal, rotation
from support.logs import STATES, make_job
from support.plant import nearest_mean_model

_proposals = {}
_make_job = functools.cache(make_job)


class Operator:
    def __init__(self, world, aggregator, devices):
        self.world, self.aggregator, self.devices = world, aggregator, devices
        self.root = None
        self.forgetting = None

    def act(self):
        acts = [self.apply, self.apply, self.retire, self.propose, self.forget, self.rotate]
        if self.aggregator.alive:
            self.world.chance.choice([*acts, self.use_a_stolen_key])()

    def _request(self, control):
        self.world.injected[f"operator's {type(control).__name__}"] += 1
        self.aggregator.feed(Request("storm", control))

    def apply(self):
        """A second job, or a revision of it."""
        architecture = self.world.chance.choice(["logistic", "logistic", "mlp"])
        settings = [
            self.world.chance.choice(["train.steps=2", "train.method=ridge"]),
            f"data.window={self.world.chance.choice([8, 8, 6])}",
            *("name=other", "train.deadline=40", "release.soak=0"),
        ]
        self._request(Apply(_make_job(*settings, rounds=2, devices=2, architecture=architecture)))

    def retire(self):
        self._request(Retire(job="other"))

    def propose(self):
        if (run := self.aggregator.core.run).revisions.current:
            key = (
                repr(run.revisions.current.data),
                run.revisions.graph,
                self.world.chance.random() < 0.3,
            )
            if key not in _proposals:  # Its trial takes a process.
                _proposals[key] = proposal(run, nearest_mean_model(STATES, wrong=key[-1]))
            self._request(_proposals[key])

    def forget(self):
        """One device at most, and only if that leaves as many as the job needs."""
        if len(self._enrolled()) > self.aggregator.job.train.min_devices and not self.forgetting:
            self.forgetting = self.world.chance.choice(self.devices)
            self._request(Forget(self.forgetting.identity.name))

    def _enrolled(self):
        """By name. One that was forgotten is here until it has erased itself."""
        return {x.name: x for x in self.aggregator.records.each("device/", Device) if not x.erased}

    def rotate(self):
        host, keys = self.aggregator, self.aggregator.core.fleet.keys
        root = Signer(b"r" * 32)
        rooted = keys.root == root.public
        new_root = root if self.world.chance.random() < 0.5 else None
        secret, control = rotation(host, root if rooted else None, new_root)
        host.secrets.append(secret)
        self._request(control)
        if host.alive:
            host.start()

    def use_a_stolen_key(self):
        """Tell a device to erase itself, with a key that it has been rotated away from."""
        device = self.world.chance.choice(self.devices)
        secrets = {Signer(each).public: each for each in self.aggregator.secrets}
        older = [*secrets][: [*secrets].index(device.identity.trusted.token.key)]
        if device.alive and older:
            thief, session = Signer(secrets[self.world.chance.choice(older)]), device.core.session
            channel = thief.channel(Signer(device.identity.secret).exchange_key)
            order = Order(10**6, session._boot, 0, erase=True)
            self.world.injected["stolen key"] += 1
            self.world.inject(Publish(session.inbox, channel.seal(session.inbox, order)))

    def renew_tokens(self):
        """A rotation, or a revocation, voids the token of a device that has yet to join."""
        enrolled = self._enrolled()
        for host in self.devices:
            if host is not self.forgetting and host.identity.name not in enrolled:
                token = self.aggregator.token(self.world.chance.randbytes(6))
                host.identity = replace(host.identity, token=token, trust=None)
                host.crash()

    @property
    def forgotten(self):
        if not self.forgetting:
            return []
        known = self._enrolled().get(self.forgetting.identity.name)
        return [] if known and not known.revoked else [self.forgetting]

    def check(self):
        """Each device serves the live release of each job and no other, under the newest key."""
        records, forgotten = self.aggregator.records, self.forgotten
        live = {
            job.number: read_model(job.records(records))
            for job in read_jobs(records)
            if not job.retired
            and (job.records(records).get("catalogue", Catalogue) or Catalogue()).live
        }
        keys = stored_keys(records)
        for host in self.devices:
            assert host.forgotten == (host in forgotten), "the wrong device was erased, or none"
            if not host.forgotten:
                served = {job: model for job, model in host.models.items() if model}
                assert served == live, "a device serves another model"
                assert not keys or host.identity.trusted.token.key == keys.key, (
                    "an old key is trusted"
                )
