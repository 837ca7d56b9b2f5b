"""Questions about a device's data. Each file has a kind's device half and its aggregator half."""

from covey.queries.histogram import Histogram
from covey.queries.kind import QueryKind
from covey.queries.picks import Picks
from covey.queries.ranges import TensorRanges

QUERIES: dict[str, QueryKind] = {
    "histogram": Histogram(),
    "picks": Picks(),
    "ranges": TensorRanges(),
}
