"""What a device keeps to itself under secure aggregation, whether its job or its owner asks."""

import re
from pathlib import Path

from msgspec.structs import replace

from covey.errors import InputError
from covey.job.privacy import LEAST_GROUP
from covey.state.files import write_atomically
from covey.wire.messages import Report
from covey.wire.tasks import DataTask, Task
from edge_agent.core.holdings import Holdings

WITHHELD = (
    "it can't use its data, and under secure aggregation only its own log says why. "
    "Read that, or run `covey doctor` on it."
)
_DRIFTED = "its readings differ from the fleet's; its own log says how"


def parse_requirement(text: str | None) -> int:
    """The least group that `--require` asks for; 0 for none."""
    if text is None or text.strip() == "none":
        return 0
    found = re.fullmatch(r"secure[-_]aggregation(?:=([0-9]{1,6}))?", text.strip())
    if found is None or int(found[1] or LEAST_GROUP) < LEAST_GROUP:
        raise InputError(
            f'--require "{text:.80}" is not a requirement',
            "Write --require secure-aggregation, or secure-aggregation=20 for sums of at least 20 "
            f"devices. The least is {LEAST_GROUP}.",
        )
    return int(found[1] or LEAST_GROUP)


def standing_requirement(folder: Path, text: str | None) -> int:
    """It is kept, so that a start without the flag never lifts it."""
    path = folder / "require"
    kept = path.read_text(errors="replace").strip() if path.exists() else None
    least = parse_requirement(kept if text is None else text)
    if text is not None and text.strip() != kept:
        write_atomically(path, f"{text.strip()}\n".encode())
    return least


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
        job, least = self._holdings.job, self._least_group
        if not least or job is None:
            return ""
        if job.privacy.secure_aggregation and job.privacy.min_group >= least:
            return ""
        return (
            f"its owner requires secure aggregation among at least {least} devices. The job needs "
            f"privacy.secure_aggregation = true and privacy.min_group = {least}."
        )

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
