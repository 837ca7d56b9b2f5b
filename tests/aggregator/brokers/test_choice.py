from support.processes import need_mosquitto

from aggregator.brokers.choice import BrokerFlags, choose
from aggregator.fleet.keys import FleetKeys


def test_a_restart_with_only_a_new_address_keeps_the_broker_and_its_tls(tmp_path):
    need_mosquitto()

    def location(flags, last):
        return choose(flags, tmp_path, "fleet", bytes(32), FleetKeys(0, b"", b""), last).location

    first = location(BrokerFlags(listen="0.0.0.0:8883", advertise="a.test:8883"), None)
    moved = location(BrokerFlags(advertise="b.test:8883"), first)
    assert (moved.url, moved.pin) == ("mqtts://b.test:8883", first.pin)
    assert location(BrokerFlags(), moved) == moved
