"""The fleet's record of its keys: the chain that leads from any earlier key to this one."""

import msgspec

from covey.errors import GarbageError, InputError
from covey.state.records import Records
from covey.wire.envelope import Ed25519
from covey.wire.roots import MAX_CHAIN_BYTES, Root, SignedRoot, follow, pack_chain
from covey.wire.token import ENROL_USER, password_of

_KEY = "keys"


class FleetKeys(msgspec.Struct, frozen=True):
    """The newest version. It holds no key's secret."""

    version: int
    root: bytes
    key: bytes
    pin: bytes = b""
    chain: list[SignedRoot] = []
    enrol_password: str = ""
    """That of the first key. It lets a device that has lost its records ask to join again."""
    moved_to: str = ""
    """Set in a state folder that the fleet has left, which now only sends devices on."""

    def password(self, secret: bytes) -> str:
        return self.enrol_password or password_of(secret, ENROL_USER)


def stored_keys(records: Records) -> FleetKeys | None:
    """None until they are first changed."""
    return records.get(_KEY, FleetKeys)


def read_keys(records: Records, key: bytes) -> FleetKeys:
    """`key` is the online one. If it was replaced by hand, the chain starts again from it."""
    keys = stored_keys(records) or FleetKeys(0, key, key)
    return keys if keys.key == key else FleetKeys(keys.version + 1, key, key)


def moved_away(keys: FleetKeys) -> InputError:
    return InputError(
        f"this fleet has moved to {keys.moved_to}", "Use the state folder that `covey move` wrote."
    )


def write_keys(records: Records, keys: FleetKeys) -> None:
    records.put(_KEY, keys)
    records.make_final()


def extend(keys: FleetKeys, link: SignedRoot, secret: bytes, scheme: Ed25519) -> FleetKeys:
    """Raises `InputError` unless devices would accept the link."""
    try:
        found: list[Root] = [*follow(pack_chain([link]), keys.version, keys.root, keys.key, scheme)]
    except GarbageError:
        raise InputError(
            "that is not the fleet's root key", "Give --root the right file."
        ) from None
    if not found or found[0].version == keys.version:
        raise InputError("the fleet's keys have changed meanwhile", "Run the command again.")
    root, chain = found[0], [*keys.chain, link]
    if len(pack_chain(chain)) > MAX_CHAIN_BYTES:
        raise InputError(
            f"the keys have been changed {len(keys.chain)} times, which is all that a chain holds",
            "Replace the key by hand (docs/security.md).",
        )
    password = keys.password(secret)
    return FleetKeys(root.version, root.root, root.key, root.pin, chain, password, root.broker)
