"""An order whose large parts are still on their way."""

from dataclasses import dataclass

from covey.state.records import Records
from covey.wire.chunks import Download, discard_chunks, handle_of
from covey.wire.envelope import GarbageError
from covey.wire.fields import Blob, Ref
from covey.wire.messages import Chunk, Order
from edge_agent.core.condition import Condition
from edge_agent.core.holdings import Holdings

_PREFIX = "chunk/"


def refs_of(order: Order) -> tuple[Ref, ...]:
    return tuple(dict.fromkeys(blob for blob in order.blobs if isinstance(blob, Ref)))


@dataclass(slots=True)
class Arrival:
    complete: bool = True
    """If not, the device must call for the rest."""
    moved: bool = False
    """It holds new weights."""
    fault: str = ""


class Delivery:
    def __init__(self, records: Records, order: Order) -> None:
        self.order = order
        self._records = records
        refs = refs_of(order)
        if refs:  # Chunks of these same objects are kept: the transfer resumes.
            discard_chunks(records, _PREFIX, keep=refs)
        self._downloads = {ref: Download(records, _PREFIX, ref) for ref in refs}

    @property
    def current(self) -> Download | None:
        """The object being fetched; None once all are here."""
        return next((each for each in self._downloads.values() if not each.complete), None)

    def expects(self, chunk: Chunk) -> Download | None:
        download = self.current
        return download if download and handle_of(download.ref) == chunk.digest else None

    def unload(self, holdings: Holdings, condition: Condition) -> Arrival:
        """Hand over all that the order brought."""
        order, arrival = self.order, Arrival()
        try:
            if order.brief is not None and holdings.take("brief", self._content(order.brief)):
                condition.look_again(forget=True)
            if order.kit is not None and holdings.take("kit", self._content(order.kit)):
                condition.look_again(forget=False)
            for path in order.paths:
                if holdings.can_follow(path):
                    holdings.follow(path, self._content(path.data))
                    arrival.moved = True
                else:
                    arrival.complete = bool(holdings.fault)
        except GarbageError as error:
            arrival.fault, arrival.complete = str(error), False
        if self._downloads:
            discard_chunks(self._records, _PREFIX)
        return arrival

    def _content(self, blob: Blob) -> bytes:
        return self._downloads[blob].content() if isinstance(blob, Ref) else blob
