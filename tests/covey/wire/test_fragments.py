import random

from hypothesis import given, settings
from hypothesis import strategies as st

from covey.events import Publish, Received
from covey.wire import cost
from covey.wire.envelope import MAX_MESSAGE_BYTES
from covey.wire.fragments import MARK, Fragments, filler, payload_sizes

TOPIC = "cv/ffffffff/aaaaaaaaaaaa/u"


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(9, 16), st.lists(st.integers(1, MAX_MESSAGE_BYTES), max_size=3), st.integers())
def test_messages_come_through_in_any_order_and_in_packets_that_fit(power, sizes, seed):
    chance, sender, receiver = random.Random(seed), Fragments(), Fragments()
    sender.limit = 2**power
    messages, packets = [chance.randbytes(size) for size in sizes], [filler(TOPIC, 600)]
    for message in messages:
        pieces = sender.split(Publish(TOPIC, message))
        assert [len(x.payload) for x in pieces] == payload_sizes(TOPIC, len(message), sender.limit)
        assert all(cost.publish_bytes(TOPIC, len(x.payload)) <= sender.limit for x in pieces)
        packets += pieces
    chance.shuffle(packets)
    joined = [receiver.join(Received(TOPIC, each.payload)) for each in packets]
    assert sorted(each.payload for each in joined if each) == sorted(messages)
    assert receiver.shown == sender.limit * bool(messages)


def test_a_thousand_devices_may_each_be_in_mid_message():
    sender, receiver = Fragments(), Fragments()
    sender.limit = 4096
    split = [sender.split(Publish(f"{TOPIC}{n}", bytes(8000))) for n in range(1000)]
    packets = [each for turn in zip(*split, strict=True) for each in turn]
    assert sum(bool(receiver.join(Received(x.topic, x.payload))) for x in packets) == 1000


def test_junk_fragments_take_bounded_room():
    chance, receiver = random.Random(0), Fragments()
    for _ in range(20_000):
        head = bytes([MARK, chance.randrange(20)]) + chance.randbytes(chance.randrange(6))
        receiver.join(Received(TOPIC, head + bytes(400)))
    for number in range(2000):
        receiver.join(Received(TOPIC, bytes([MARK, 15, *number.to_bytes(2), 0, 2]) + bytes(32000)))
    held = sum(len(x) for each in receiver._unfinished.values() for x in each.values())
    assert 1 << 20 < held <= 32 << 20
