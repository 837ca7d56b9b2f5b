"""Picks the broker that the flags ask for, and sets it up."""

import random
import socket
import sys
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from aggregator.brokers import certificate, mosquitto
from aggregator.brokers.logins import AGGREGATOR_USER, Links, write_acl, write_logins
from aggregator.brokers.supervisor import Supervisor, port_fault
from aggregator.fleet.keys import FleetKeys
from aggregator.fleet.roster import Device
from covey.errors import InputError
from covey.wire.endpoint import WILDCARDS, Access, Endpoint, is_loopback, parse_address, parse_url
from covey.wire.token import password_of

_COVEYS_OWN = None, "embedded", "mosquitto"


@dataclass(frozen=True)
class BrokerFlags:
    """What the command line says of the broker."""

    broker: str | None = None
    listen: str | None = None
    advertise: str | None = None
    broker_access: Access = field(default_factory=Access)


class BrokerLocation(msgspec.Struct, frozen=True):
    """How devices reach the fleet: stored, for `covey token` and for the next start."""

    url: str
    pin: bytes = b""
    port: int = 0
    """Where a broker of Covey's own listened."""
    flags: tuple[str | None, str | None, str | None] = (None, None, None)
    """Its --broker (with no password), --listen and --advertise, for a start that omits any."""


@dataclass(frozen=True)
class Broker:
    """The fleet's broker: how to reach it, and if Covey runs it, its process."""

    endpoint: Endpoint
    """How the aggregator itself connects."""
    location: BrokerLocation
    supervisor: Supervisor | None = None
    logins_folder: Path | None = None
    fleet: str = ""

    def set_logins(
        self, secret: bytes, enrol: str, devices: Collection[Device], links: Links = ()
    ) -> None:
        """On reloading, Mosquitto also drops each client whose login has gone."""
        if self.supervisor and self.logins_folder:
            write_logins(self.logins_folder, secret, enrol, devices)
            write_acl(self.logins_folder, self.fleet, links)
            self.supervisor.reload()


def choose(
    flags: BrokerFlags,
    state: Path,
    fleet: str,
    secret: bytes,
    keys: FleetKeys,
    last: BrokerLocation | None,
) -> Broker:
    flags = _completed(flags, last) if last else flags
    given = flags.broker, flags.listen, flags.advertise
    advertised = parse_address(flags.advertise, "--advertise") if flags.advertise else None
    if flags.broker not in _COVEYS_OWN:
        if flags.listen:
            raise InputError(
                "--listen is for a broker that Covey runs", "Leave it or --broker out."
            )
        endpoint = parse_url(flags.broker or "")
        endpoint = replace(endpoint, access=flags.broker_access)
        given = endpoint.url, None, flags.advertise
        return Broker(endpoint, BrokerLocation(_public(endpoint, advertised).url, flags=given))
    if flags.broker_access:
        raise InputError(
            "--broker-ca and the flags like it are for a broker of your own",
            "Give its URL with --broker, or leave them out.",
        )
    port = last.port if last and last.port else None
    host, port = (
        parse_address(flags.listen, "--listen")
        if flags.listen
        else ("127.0.0.1", port or _free_port())
    )
    folder, local = state / "broker", WILDCARDS.get(host, host)
    folder.mkdir(exist_ok=True)
    user, password = AGGREGATOR_USER, password_of(secret, AGGREGATOR_USER)
    if flags.broker != "mosquitto" and is_loopback(host):
        endpoint = Endpoint("mqtt", host, port, "", user, password)
        bind = f"{host}:{port}"  # amqtt would take brackets for a part of the name.
        command = [sys.executable, "-P", "-m", "aggregator.brokers.embedded", bind]
        location = BrokerLocation(_public(endpoint, advertised).url, port=port, flags=given)
        return Broker(
            endpoint, location, Supervisor(command, folder, (host, port), local), folder, fleet
        )
    if flags.broker == "embedded":
        raise InputError(
            f"the embedded broker is for loopback only, not {host}", "Use --broker mosquitto."
        )
    command = [mosquitto.find_program(), "-c", mosquitto.CONFIG_FILE]
    advertised = advertised or (socket.gethostname() if host in WILDCARDS else host, port)
    pin = certificate.issue(
        folder / mosquitto.KEY_FILE,
        folder / mosquitto.CERTIFICATE_FILE,
        advertised[0],
        secret,
        keys,
    )
    mosquitto.write_config(folder, fleet, host, port)
    endpoint = Endpoint("mqtts", local, port, "", user, password, pin)
    location = BrokerLocation(_public(endpoint, advertised).url, pin, port, given)
    advice = mosquitto.confinement_advice(folder)
    return Broker(
        endpoint, location, Supervisor(command, folder, (host, port), local, advice), folder, fleet
    )


def _completed(flags: BrokerFlags, last: BrokerLocation) -> BrokerFlags:
    """What is left out is as at the last start, unless what is given names another broker."""
    if not (last.port or flags.broker or flags.listen):
        raise InputError(  # The URL may have held a password, which was not kept.
            f"this fleet uses the broker at {last.url}",
            "Give --broker again, or --broker embedded to leave that one.",
        )
    broker, listen, advertise = last.flags
    given = flags.broker if flags.broker in _COVEYS_OWN else parse_url(flags.broker or "").url
    stays = broker in _COVEYS_OWN and given in (None, "mosquitto")
    if not stays and (given not in (None, broker) or (flags.listen and not last.port)):
        return flags
    if flags.listen and advertise and advertise.endswith(f":{last.port}"):  # It was the same port.
        advertise = f"{advertise.rpartition(':')[0]}:{parse_address(flags.listen, '--listen')[1]}"
    return replace(
        flags,
        broker=flags.broker or broker,
        listen=flags.listen or listen,
        advertise=flags.advertise or advertise,
    )


def _public(endpoint: Endpoint, advertised: tuple[str, int] | None) -> Endpoint:
    return replace(endpoint, host=advertised[0], port=advertised[1]) if advertised else endpoint


def _free_port() -> int:
    """Under the range that the kernel lends to outgoing connections, so it is free next time."""
    ports = random.sample(range(20000, 30000), 100)
    return next((port for port in ports if port_fault("127.0.0.1", port) is None), ports[0])
