import socket
from urllib.parse import urlsplit

from aggregator.console import process
from covey.reactor import Reactor


def test_a_taken_default_port_is_no_error(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(process, "_DEFAULT", taken.getsockname())
        with process.run_console(tmp_path, None, Reactor()) as console:
            address = urlsplit(console.url)
            assert address.hostname == "127.0.0.1" and address.port != taken.getsockname()[1]
    assert (tmp_path / process.TOKEN_FILE).stat().st_mode & 0o077 == 0


def test_a_console_that_cannot_start_is_tried_ever_more_slowly(tmp_path, monkeypatch):
    reactor, clock, tries = Reactor(), [0.0], []

    def spawn(*arguments, **options):
        tries.append(clock[0])
        raise OSError("out of memory")

    monkeypatch.setattr(process.children, "spawn", spawn)
    monkeypatch.setattr(process, "_DEFAULT", ("127.0.0.1", 0))
    monkeypatch.setattr(reactor, "now", lambda: clock[0])
    with (
        process.run_console(tmp_path, None, reactor) as console,
        socket.create_connection(("127.0.0.1", urlsplit(console.url).port)),
    ):
        for second in range(600):
            clock[0] = second
            console.tend(connected=True)
            reactor.wait(0)
    assert tries[:4] == [0, 1, 3, 7] and tries[-1] - tries[-2] == 60
