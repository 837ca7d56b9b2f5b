"""The table of tasks: what a model can be asked to predict. Nothing else tests a task's name."""

from covey.job import Job
from covey.job.traits import Trait
from covey.sources import source_of
from covey.tasks.anomaly import DetectAnomalies
from covey.tasks.classify import Classify
from covey.tasks.cluster import FindClusters
from covey.tasks.forecast import Forecast
from covey.tasks.life import RemainingLife
from covey.tasks.pretrain import Pretrain
from covey.tasks.regress import Regress
from covey.tasks.task import Task

TASKS: dict[str, Task] = {
    "classify": Classify(),
    "regress": Regress(),
    "forecast": Forecast(),
    "life": RemainingLife(),
    "anomaly": DetectAnomalies(),
    "cluster": FindClusters(),
    "pretrain": Pretrain(),
}


def task_of(job: Job) -> Task:
    return TASKS[job.model.task].configured(job)


def has_range(job: Job) -> bool:
    """Whether readings that are far from the fleet's show a broken sensor."""
    return Trait.ROWS in source_of(job.data).gives and task_of(job).has_range
