"""The shape of each task's masked answer. Both sides work it out alike."""

from covey.codec import Codec
from covey.errors import CoveyError
from covey.job import Job
from covey.privacy import ballots, projection, surveys
from covey.privacy.masks import Shape
from covey.queries import KINDS, Sums
from covey.wire.setup import Kit
from covey.wire.tasks import Query, Score, Train


def shape_of(task: Train | Score | Query, group: int, job: Job, kit: Kit | None) -> Shape:
    if isinstance(task, Query) and task.kind in surveys.SURVEYS:
        return Shape(surveys.size_of(task))
    assert kit is not None
    if isinstance(task, Train):
        return projection.shape_for(task, Codec.for_plan(kit.plan), group)
    if isinstance(task, Score):
        return Shape(ballots.size_of(job, kit.profile))
    kind = KINDS.get(task.kind)
    if not isinstance(kind, Sums):
        raise CoveyError(f'the query "{task.kind}" is not a sum, so it can\'t be masked')
    return Shape(kind.size(task, job, kit))
