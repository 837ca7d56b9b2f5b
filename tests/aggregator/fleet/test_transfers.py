from aggregator.fleet.transfers import ObjectCache
from covey.events import Clock
from covey.wire.chunks import handle_of


def test_what_is_offered_can_be_fetched_after_its_twin_has_gone():
    clock = Clock(0)
    cache, content = ObjectCache(clock), bytes(20_000)
    cache.offer("from the seed", lambda: content, "weights")
    for number in range(10):
        clock.now = 1000 * (number + 1)
        ref = cache.offer("from round 1", lambda: content, "weights")
        cache.offer(number, lambda n=number: bytes([n + 1]) * 20_000, "weights")
        assert cache.fetch(handle_of(ref)).content == content
