"""After each release, asks willing devices for the windows most worth a label.

They wait under `landing/` in the records until the shell has written them out as logs.
"""

import math

import msgspec
import numpy as np

from aggregator.context import Context, Landed
from aggregator.devices.poll import Poll
from aggregator.releases.rollout import Rollout
from aggregator.rounds import steps
from covey.wire.tasks import Query

LANDING = "landing/"


class Landing(msgspec.Struct, frozen=True):
    device: str
    task: int
    windows: bytes


class Collecting:
    def __init__(self, context: Context, rollout: Rollout) -> None:
        self._context, self._rollout = context, rollout
        self._asked_for = context.records.get("collected", int) or 0
        self.poll = Poll.resume(context, "picks")

    @property
    def wake_at(self) -> float:
        return self.poll.deadline if self.poll else math.inf

    def advance(self) -> None:
        context, live = self._context, self._rollout.live
        if self.poll and self.poll.over():
            for device, windows in steps.findings(context, self.poll):
                self._land(device.address, device.name, self.poll.task.task, windows)
            self.poll.close()
            self.poll = None
        budget = context.job.upload.bytes
        if self.poll is None and budget and live and live.serial > self._asked_for:
            self._asked_for = live.serial
            context.records.put("collected", live.serial)
            by = context.now + context.patience
            willing = [
                each for each in context.members() if each.may_upload and each.can_answer(by)
            ]
            context.note(
                "upload",
                "" if willing else "the job has [upload], but no agent in reach has --allow-upload",
            )
            count, purpose = context.job.train.devices_per_round, f"picks {live.serial}"
            if chosen := context.sample(willing, count, purpose):
                query = Query(context.new_task(), "picks", budget, live.weights)
                self.poll = Poll.open(context, "picks", query, chosen)

    def _land(self, address: str, name: str, task: int, windows: np.ndarray) -> None:
        if len(windows):
            self._context.records.put(
                f"{LANDING}{task}/{address}", Landing(name, task, windows.tobytes())
            )
            self._context.effects.append(Landed())
            self._context.notice(f"{name} uploaded {len(windows)} windows for labelling")
