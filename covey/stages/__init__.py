"""The table of stages: what a device does to an answer, and how the aggregator undoes or merges it.

Stages combine. Each half is a class that overrides what its stage changes, and leaves the rest to
the stages after it in the table. Rounds, gates and queries see only the combination.
"""

from covey.job import Job
from covey.stages.clip import Clip, ClipDevice
from covey.stages.compress import Compress, CompressDevice, ExactDevice
from covey.stages.mask import MaskDevice, SecureAggregation
from covey.stages.noise import Noise
from covey.stages.stage import ServerHalf, Stage, StageSetup

STAGES: tuple[Stage, ...] = (Noise(), SecureAggregation(), Clip(), Compress())


class DeviceStages(MaskDevice, ClipDevice, CompressDevice):
    """The device halves. Each acts on the instructions that call for it."""


class WorkerStages(ExactDevice, DeviceStages):
    """Those of an intake worker, towards its aggregator."""


def stages_of(job: Job) -> list[Stage]:
    return [stage for stage in STAGES if stage.is_on(job)]


def server_stages(job: Job, setup: StageSetup) -> ServerHalf:
    """The aggregator's halves of the stages that the job turns on, as one object."""
    stages = stages_of(job)
    combined: ServerHalf = type("ServerStages", tuple(each.server for each in stages), {})(
        job, setup
    )
    for stage in stages:
        combined.hides |= stage.hides
    return combined
