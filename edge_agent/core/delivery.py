"""An order whose large parts are still on their way."""

from covey.state.records import Records
from covey.wire.chunks import Download, discard_chunks, handle_of
from covey.wire.messages import Blob, Chunk, Order, Ref

_PREFIX = "chunk/"


def refs_of(order: Order) -> tuple[Ref, ...]:
    return tuple(dict.fromkeys(blob for blob in order.blobs if isinstance(blob, Ref)))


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

    def content(self, blob: Blob) -> bytes:
        return self._downloads[blob].content() if isinstance(blob, Ref) else blob

    def clear(self) -> None:
        if self._downloads:
            discard_chunks(self._records, _PREFIX)
