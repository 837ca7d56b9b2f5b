"""What the rows of the source, task, algorithm and stage tables give, hide and need.

`covey.combinations` refuses a job from these declarations, so no row has to know another.
"""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from covey.job.schema import Job


class Trait(enum.Flag):
    """Something that a source, a task or an algorithm gives, or that a stage hides."""

    NONE = 0
    ROWS = enum.auto()
    """The model reads a table's rows as they were logged."""
    CLASSES = enum.auto()
    """The model predicts one of the classes that the devices' labels name."""
    VALUES = enum.auto()
    """The model predicts numbers that the logs hold."""
    LABELS = enum.auto()
    """It learns from labels that a person can add."""
    UPDATES = enum.auto()
    """A device answers a round with a change to the weights, not with sums."""
    BOUNDED = enum.auto()
    """A device's answer can be held to a length, which noise is then calibrated to."""
    SOLVED_HEAD = enum.auto()
    """The model's last layer is solved, and not trained."""
    ACTIVATIONS = enum.auto()
    """A device holds only the model's front, and sends what that makes of each window."""
    NEIGHBOURS = enum.auto()
    """A device hears its neighbours in the job's graph."""
    PEERS = enum.auto()
    """While its uplink is down, a device trains on with the others at its site."""
    EACH_ANSWER = enum.auto()
    """The aggregator may use each device's answer apart, not only their sum."""
    EXACT_SUMS = enum.auto()
    """What the devices' answers add up to is not clipped or blurred."""


@dataclass(frozen=True)
class Need:
    """A job is refused unless it has one of these traits.

    In the reason, `{task}` and `{algorithm}` are the job's, and `{stage}` is the key that turned on
    the stage that hides the trait.
    """

    any_of: Trait
    reason: str
    fix: str


Conflict = tuple[object, str, str]
"""Keys that can't work together: true if the job has them, then the reason and the fix."""


class TableRow:
    """What every source, task, algorithm and stage declares."""

    section = ""
    """The section of the job file that only this row reads."""
    gives = Trait.NONE
    hides = Trait.NONE
    implied: Mapping[str, object] = {}
    """Defaults that follow from choosing it, by "section.key". The job file always wins.

    A value may be a table, by task.
    """

    def needs(self, job: Job) -> Iterator[Need]:
        """What it needs of the job's other rows."""
        yield from ()

    def conflicts(self, job: Job) -> Iterator[Conflict]:
        """Checks of the keys that it reads."""
        yield from ()
