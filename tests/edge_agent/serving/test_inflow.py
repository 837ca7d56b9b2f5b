"""A payload that is too large, and a flood, cost little memory and are counted."""

import contextlib
import io
import itertools
import random
import subprocess
import sys
import time
import tracemalloc

import pytest

from covey.faults import Code
from edge_agent.serving.connection import subscribe
from edge_agent.serving.inflow import FloodWatch, PacketLimit
from edge_agent.serving.places import parse_sensors
from edge_agent.serving.recording import Recording
from edge_agent.serving.sources import Subscription

PUBLISH = """
import sys, paho.mqtt.publish
port, qos, *sizes = map(int, sys.argv[1:])
messages = [("plant", b"1" * size, qos) for size in sizes]
paho.mqtt.publish.multiple(messages, "127.0.0.1", port)
"""


class Listener:
    def __init__(self, processes):
        self.port = processes.mosquitto("allow_anonymous true", "log_type subscribe")
        self.recording, self.sizes = Recording(None, processes.folder, lambda *_: None), []
        topic = parse_sensors(f"mqtt://127.0.0.1:{self.port}/plant")
        self.topic, self._processes = (
            Subscription(subscribe(topic, bool), self.recording),
            processes,
        )
        processes.says("mosquitto", " plant")

    def publish(self, sizes, qos=1):
        words = map(str, (self.port, qos, *sizes))
        return subprocess.Popen([sys.executable, "-c", PUBLISH, *words])

    def hear_until(self, condition):
        def heard():
            self.topic.poll(time.time(), False)
            self.sizes += [len(payload) for _, payload in self.topic.messages]
            self.recording.inbox.take()
            return condition()

        self._processes.until(heard, 30)

    @property
    def told(self):
        return {each.code: each.count for each in self.recording.losses.faults}


@pytest.fixture
def listener(processes):
    listener = Listener(processes)
    yield listener
    listener.topic.close(time.time(), False)


def test_huge_payloads_are_never_held_and_those_around_them_arrive(listener):
    sizes = [5, 40_000_000, 6, *[1 << 20] * 30, 1 + (1 << 20), 7]
    tracemalloc.start()
    try:
        assert listener.publish(sizes).wait(60) == 0
        listener.hear_until(lambda: 7 in listener.sizes)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert listener.sizes == [size for size in sizes if size <= 1 << 20]
    assert listener.told == {Code.PAYLOADS_TOO_LARGE: 2} and peak < 20e6


def test_each_payload_that_the_broker_drops_is_counted(listener):
    assert listener.publish([1] * 8000).wait(60) == 0  # Nothing is taken in the meantime.
    listener.hear_until(lambda: len(listener.sizes) > 1000)
    assert listener.publish([2]).wait(60) == 0
    listener.hear_until(lambda: 2 in listener.sizes)

    assert listener.told[Code.READINGS_DROPPED] == 8001 - len(listener.sizes) > 0


def test_a_flood_with_no_ids_is_told_as_a_risk(listener):
    assert listener.publish([1] * 8000, qos=0).wait(60) == 0

    listener.hear_until(lambda: listener.told)

    assert listener.told == {Code.FLOODED: 0}


@pytest.mark.parametrize(
    ("ids", "dropped"),
    [
        ([*range(1, 200), *range(210, 220)], 10),
        ([*range(65_000, 65_536), 1, 2], 0),
        ([*range(1, 60_000), 5000], 10_535),
        ([*range(1, 200), *range(1, 200)], 0),
        (random.Random(0).sample(range(1, 65_536), 5000), 0),
    ],
    ids=["a gap", "wrapping round", "a gap that wraps round", "ids used again", "random ids"],
)
def test_only_a_gap_in_ids_that_count_up_is_a_loss(ids, dropped):
    assert sum(map(FloodWatch().dropped_before, ids)) == dropped


def test_packets_pass_unchanged_when_the_socket_blocks_at_every_byte():
    packets = b"\xd0\x00" + b"\x30\x82\x01" + bytes(range(130)) + b"\x40\x02\x00\x01"
    stream, blocks, given = io.BytesIO(packets), itertools.cycle([True, False]), b""

    def receive(size):
        if next(blocks):
            raise BlockingIOError
        return stream.read(1)

    limit = PacketLimit(receive)
    for _ in range(3 * len(packets)):
        with contextlib.suppress(BlockingIOError):
            given += limit.receive(1000)

    assert given == packets
