from covey.events import Publish
from covey.reactor import Reactor
from covey.wire import cost
from covey.wire.endpoint import parse_url
from covey.wire.link import Dial, Link


def connected(processes):
    reactor = Reactor()
    link = Link(reactor)
    link.want(Dial(parse_url(f"mqtt://127.0.0.1:{processes.mosquitto()}"), (), 30))
    give_up = reactor.now() + 30
    while link.poll() is not None and not link.connected:
        assert reactor.now() < give_up
        reactor.wait(reactor.now() + 0.05)
    return link


def test_a_long_connection_that_is_lost_is_one_failure_with_its_own_cause(processes):
    link = connected(processes)
    link._dialled_at -= 1000
    link._client._last_msg_in = link._client._ping_t = 1e-9  # Its last ping was never answered.
    events = link.poll()
    assert link.failures == 1 and "closed the connection" in link.fault.cause
    assert cost.FAILED_ATTEMPT not in events


def test_closing_says_whether_everything_was_sent(processes):
    for seconds, sent in ((10, True), (0, False)):
        link = connected(processes)
        link.publish(Publish("predictions", b"1"))
        assert link.close(seconds) is sent
