import contextlib
import os
import resource

from support.live import Machine

from covey.reactor import Reactor
from covey.wire.endpoint import parse_url
from edge_agent.serving import sinks
from edge_agent.serving.places import Topic


def numbered(start, stop):
    return [b"%d" % number for number in range(start, stop)]


def test_a_file_that_cannot_be_written_gets_the_newest_once_it_can(tmp_path):
    path = tmp_path / "later" / "out"
    sink = sinks.FileSink(path)
    for second in range(3):
        sink.send(numbered(5000 * second, 5000 * second + 5000), second)
    assert "No such file" in sink.fault

    path.parent.mkdir()
    sink.send([], 10)

    assert path.read_bytes().split() == numbered(5000, 15000) and not sink.fault


def test_a_full_file_has_whole_lines_so_removing_it_tears_none(tmp_path):
    sink, before = sinks.FileSink(tmp_path / "out"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, before[1]))
    try:
        sink.send(numbered(100, 105), 0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert (tmp_path / "out").read_bytes() == b"100\n101\n" and "too large" in sink.fault

    (tmp_path / "out").unlink()
    sink.send([], 10)

    assert (tmp_path / "out").read_bytes().split() == numbered(102, 105) and not sink.fault


def test_an_event_that_could_not_be_synced_is_not_delivered(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    sink = sinks.FileSink(tmp_path / "out", durable=True)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        sink.send([b"1"], 0)
    assert not sink.delivered and "No space left" in sink.fault

    sink.send([], 10)

    assert sink.delivered and (tmp_path / "out").read_bytes() == b"1\n"


def test_a_full_pipe_never_blocks_and_never_tears_a_line(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    sink, lines, heard = sinks.FileSink(tmp_path / "pipe"), [b"x" * 998] * 200, b""

    sink.send(lines, 0)
    assert sink.waiting
    for second in range(1, 100):
        heard += os.read(reader, 1 << 20)
        sink.send([], second)

    os.close(reader)
    assert heard.split() == lines


def test_the_file_is_rotated_so_that_it_stays_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(sinks, "MAX_FILE_BYTES", 400)
    sink = sinks.FileSink(tmp_path / "out")

    lines = [b'{"release":%s}' % each for each in numbered(100, 210)]
    for line in lines:
        sink.send([line], 0)

    kept = [path.read_bytes().split() for path in sorted(tmp_path.iterdir())]
    assert kept == [lines[100:], lines[75:100]]


def test_predictions_wait_for_a_broker_in_order(processes):
    port, reactor = processes.mosquitto(), Reactor()
    topic = Topic(parse_url(f"mqtt://127.0.0.1:{port}"), "plant/predictions")
    with contextlib.closing(Machine(port)) as machine:
        sink = sinks.TopicSink(topic, reactor)
        sink.send(numbered(0, 500), 0)
        assert len(sink.waiting) == 500

        def delivered():
            reactor.wait(0)
            sink.send([], 0)
            return len(machine.predictions) == 500

        processes.until(delivered)
        assert sink.close()

    assert machine.predictions == list(range(500))
