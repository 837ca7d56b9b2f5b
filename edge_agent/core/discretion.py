"""What a device keeps to itself under secure aggregation, whether its job or its owner asks."""

from msgspec.structs import replace

from covey.job import Job
from covey.wire.messages import Report
from covey.wire.tasks import DataTask, Task
from edge_agent.core.holdings import Holdings

WITHHELD = (
    "it can't use its data, and under secure aggregation only its own log says why. "
    "Read that, or run `covey doctor` on it."
)
_DRIFTED = "its readings differ from the fleet's; its own log says how"


def unmet_by(job: Job, least: int) -> str:
    if not least or (job.privacy.secure_aggregation and job.privacy.min_group >= least):
        return ""
    return (
        f"its owner requires secure aggregation among at least {least} devices. The job needs "
        f"privacy.secure_aggregation = true and privacy.min_group = {least}."
    )


class Discretion:
    def __init__(self, holdings: Holdings, least_group: int) -> None:
        self._holdings, self._least_group = holdings, least_group

    @property
    def on(self) -> bool:
        job = self._holdings.job
        return bool(self._least_group or (job and job.privacy.secure_aggregation))

    @property
    def unmet(self) -> str:
        """Why the owner's requirement keeps the device out of this job, if it does."""
        job = self._holdings.job
        return unmet_by(job, self._least_group) if job else ""

    def objection(self, task: Task) -> str:
        if self.on and isinstance(task, DataTask) and task.mask is None:
            return self.unmet or "it gives only masked answers"
        return self.unmet

    def redact(self, report: Report, *, blames_data: bool) -> Report:
        """A reason that comes from the logs may quote them."""
        if not self.on:
            return report
        return replace(
            report,
            windows=report.windows and (min(report.windows[0], 1), min(report.windows[1], 1)),
            reason=WITHHELD if blames_data else report.reason,
            summary=None,
            drift=report.drift and _DRIFTED,
        )
