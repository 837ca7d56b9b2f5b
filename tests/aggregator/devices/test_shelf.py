from aggregator.devices.shelf import Shelf

from covey.wire.chunks import handle_of


def test_what_is_offered_can_be_fetched_after_its_twin_has_gone():
    shelf, content = Shelf(), bytes(20_000)
    shelf.offer("from the seed", lambda: content, 0)
    for number in range(10):
        now = 1000 * (number + 1)
        ref = shelf.offer("from round 1", lambda: content, now)
        shelf.offer(number, lambda n=number: bytes([n + 1]) * 20_000, now)
        assert shelf.fetch(handle_of(ref), now) == content
