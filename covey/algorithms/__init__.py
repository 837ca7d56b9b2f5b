"""The table of algorithms: what a device computes, and what the aggregator does with it."""

from covey.algorithms.algorithm import Algorithm, SumAlgorithm
from covey.algorithms.fedavg import FedAvg
from covey.algorithms.fedsgd import FedSGD
from covey.algorithms.gossip import Gossip
from covey.algorithms.kmeans import KMeans
from covey.algorithms.peer import Peer
from covey.algorithms.ridge import Ridge
from covey.algorithms.scaffold import Scaffold
from covey.algorithms.split import SplitLearning
from covey.errors import CoveyError
from covey.job import Job
from covey.job.traits import Trait
from covey.queries import QUERIES
from covey.queries.kind import QueryKind
from covey.tasks import TASKS, task_of
from covey.wire.instructions import Query

ALGORITHMS: dict[str, Algorithm] = {
    "local": FedAvg(),
    "scaffold": Scaffold(),
    "gradient": FedSGD(),
    "ridge": Ridge(),
    "split": SplitLearning(),
    "graph": Gossip(),
    "peer": Peer(),
    "kmeans": KMeans(),
}
"""By `train.method`, or by the name that a task asks for."""


def methods() -> list[str]:
    """The choices for `train.method`."""
    reserved = {task.algorithm for task in TASKS.values()}
    return [name for name in ALGORITHMS if name not in reserved]


def algorithm_of(job: Job) -> Algorithm:
    return ALGORITHMS[task_of(job).algorithm or job.train.method]


def first_algorithm(job: Job) -> Algorithm:
    """That of round 1."""
    own = algorithm_of(job)
    return ALGORITHMS["ridge"] if job.train.warm_start and Trait.UPDATES in own.gives else own


def has_personal_models(job: Job) -> bool:
    """Whether a device may serve other weights than the release's."""
    return bool(job.personal.layers) or algorithm_of(job).has_own_model(job)


def kind_of(query: Query) -> QueryKind:
    """A round of an algorithm that is solved from sums is a query too."""
    solved = {each.kind: each for each in ALGORITHMS.values() if isinstance(each, SumAlgorithm)}
    if (kind := QUERIES.get(query.kind) or solved.get(query.kind)) is None:
        raise CoveyError(f'this agent knows no query "{query.kind}"', "Upgrade it.")
    return kind
