"""A masked sum, as in Bonawitz et al. (CCS 2017): the device's half, then the aggregator's.

1. Advertise: each device makes fresh secrets, and signs two public keys.
2. Share: it splits the secrets of its own mask and of its pairwise masks among its neighbours.
3. Mask: it adds its own mask, and one for each neighbour that cancels against that neighbour's.
4. Unmask: for each neighbour it reveals one share: of the own mask if that neighbour's vector
   arrived, and otherwise of the pairwise secret. Never both, so a late vector stays hidden.

A device forgets each secret in the step that uses it, so no step can be taken twice.
"""

from collections.abc import Mapping, Sequence, Set

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from covey.errors import CoveyError, GarbageError
from covey.privacy import shamir
from covey.privacy.graph import Graph
from covey.privacy.masks import MaskedVector, agree, derive, key_from, public_of
from covey.privacy.shamir import SECRET_BYTES
from covey.wire.answers import Keys
from covey.wire.envelope import ED25519, Ed25519, Signer
from covey.wire.instructions import Neighbour, Share

BOX_BYTES = 2 * SECRET_BYTES + 16
_NONCE = bytes(12)  # Each key seals one box.


class Party(msgspec.Struct, array_like=True):
    """What a device keeps between the steps of one sum."""

    own: bytes
    pairwise: bytes
    sealing: bytes
    threshold: int = 0
    masking_keys: tuple[bytes, ...] = ()
    opening_keys: tuple[bytes, ...] = ()
    boxes: tuple[bytes, ...] = ()


def _signed(fleet: str, number: int, sealing: bytes, masking: bytes) -> bytes:
    return b"covey keys\0" + fleet.encode() + b"\0" + number.to_bytes(8) + sealing + masking


def _check_of(own: bytes) -> bytes:
    return derive(own, b"check")[:SECRET_BYTES]


def _is_signed(neighbour: Neighbour, fleet: str, number: int, scheme: Ed25519 = ED25519) -> bool:
    content = _signed(fleet, number, neighbour.sealing, neighbour.masking)
    try:
        scheme.verify(neighbour.identity, neighbour.signature, content)
    except GarbageError:
        return False
    return True


def is_sound(neighbour: Neighbour, fleet: str, number: int, scheme: Ed25519 = ED25519) -> bool:
    """One weak key would make all its neighbours leave, so the aggregator passes none on."""
    probe = key_from(b"", b"probe")
    try:
        for key in (neighbour.sealing, neighbour.masking):
            agree(probe, key, b"probe")
    except ValueError:
        return False
    return _is_signed(neighbour, fleet, number, scheme)


def _refusal(cause: str) -> CoveyError:
    return CoveyError(f"it left a masked sum: {cause}")


def advertise(signer: Signer, fleet: str, number: int) -> tuple[Party, Keys]:
    party = Party(shamir.new_secret(), shamir.new_secret(), shamir.new_secret())
    sealing = public_of(key_from(party.sealing, b"sealing"))
    masking = public_of(key_from(party.pairwise, b"masking"))
    signature = signer.sign(_signed(fleet, number, sealing, masking))
    return party, Keys(number, sealing, masking, signature, _check_of(party.own))


def share(party: Party, instruction: Share, signer: Signer, fleet: str) -> tuple[bytes, ...]:
    """A box for each neighbour, which only that neighbour can open."""
    identity = signer.public
    neighbours, count = instruction.neighbours, len(instruction.neighbours)
    if not party.sealing:
        raise _refusal("it was asked twice for its shares")
    if len({identity, *(each.identity for each in neighbours)}) <= count:
        raise _refusal("its neighbours are not all different devices")
    if not 2 <= instruction.threshold <= count:
        raise _refusal("the threshold is out of range")
    if not all(_is_signed(each, fleet, instruction.sum, signer.scheme) for each in neighbours):
        raise _refusal("a neighbour's keys are not signed")
    key = key_from(party.sealing, b"sealing")
    try:
        channels = [agree(key, each.sealing, b"channel") for each in neighbours]
    except ValueError:
        raise _refusal("a neighbour's key is weak") from None
    party.sealing, party.threshold = b"", instruction.threshold
    party.masking_keys = tuple(each.masking for each in neighbours)
    pairs = list(zip(channels, neighbours, strict=True))
    party.opening_keys = tuple(derive(channel, b"from " + each.identity) for channel, each in pairs)
    halves = (
        shamir.split(each, count, instruction.threshold) for each in (party.own, party.pairwise)
    )
    return tuple(
        ChaCha20Poly1305(derive(channel, b"from " + identity)).encrypt(_NONCE, own + pair, None)
        for channel, own, pair in zip(channels, *halves, strict=True)
    )


def _mask_pairwise(tallies: MaskedVector, secret: bytes, others: Sequence[bytes]) -> None:
    key = key_from(secret, b"masking")
    own = public_of(key)
    for other in others:
        tallies.mask(agree(key, other, b"pairwise mask"), subtract=own > other)


def mask(party: Party, tallies: MaskedVector, boxes: Sequence[bytes]) -> bytes:
    """`boxes` is empty for each neighbour that has dropped out."""
    if not party.own:
        raise _refusal("its masks have been used")
    if len(boxes) != len(party.masking_keys) or not 0 < party.threshold <= sum(map(bool, boxes)):
        raise _refusal("too few of its neighbours are left")
    others = [key for key, box in zip(party.masking_keys, boxes, strict=True) if box]
    try:
        _mask_pairwise(tallies, party.pairwise, others)
    except ValueError:
        raise _refusal("a neighbour's key is weak") from None
    tallies.mask(derive(party.own, b"own mask"))
    party.own, party.pairwise, party.masking_keys, party.boxes = b"", b"", (), tuple(boxes)
    return tallies.pack()


def reveal(party: Party, arrived: Sequence[bool]) -> tuple[bytes, ...]:
    """One share for each neighbour; an empty one where it holds none."""
    boxes, keys = party.boxes, party.opening_keys
    if not boxes:
        raise _refusal("it has no shares to reveal")
    present = sum(bool(box) and here for box, here in zip(boxes, arrived, strict=False))
    if len(arrived) != len(boxes) or present < party.threshold:
        raise _refusal("too few of its neighbours are left")
    party.boxes = party.opening_keys = ()
    return tuple(
        _opened(key, box)[:SECRET_BYTES] if here else _opened(key, box)[SECRET_BYTES:]
        for key, box, here in zip(keys, boxes, arrived, strict=True)
    )


def _opened(key: bytes, box: bytes) -> bytes:
    try:
        return ChaCha20Poly1305(key).decrypt(_NONCE, box, None)
    except InvalidTag:
        return b""


def _needed(graph: Graph, shared: Set[int], arrived: Set[int]) -> list[int]:
    """The places whose masks are in the sum."""
    return [p for p in sorted(shared) if p in arrived or arrived & {*graph.neighbours(p)}]


def obstacle(graph: Graph, shared: Set[int], arrived: Set[int]) -> str:
    """Why no share may be asked for, if none may. The sets are of places on the ring."""
    if not arrived or not graph.connects(arrived):
        return "so many dropped out that parts of the group could be unmasked apart"
    left = (len(arrived & {*graph.neighbours(each)}) for each in _needed(graph, shared, arrived))
    if min(left) < graph.threshold:
        return f"a device has fewer than {graph.threshold} of its {graph.degree} neighbours left"
    return ""


def unmask(
    tallies: MaskedVector,
    graph: Graph,
    keys: Sequence[Keys],
    shared: Set[int],
    arrived: Set[int],
    revealed: Mapping[int, Sequence[bytes]],
) -> None:
    """In place. Raises `CoveyError` if some secret can't be recovered."""
    for place in _needed(graph, shared, arrived):
        neighbours = graph.neighbours(place)
        shares = [
            (slot, piece)
            for slot, holder in enumerate(neighbours)
            if holder in revealed and (piece := revealed[holder][graph.slot(holder, place)])
        ]
        if len(shares) < graph.threshold:
            raise CoveyError(f"a secret has {len(shares)} of the {graph.threshold} shares it needs")
        secret = shamir.combine(dict(shares[: graph.threshold]))
        if place in arrived and _check_of(secret) == keys[place].check:
            tallies.mask(derive(secret, b"own mask"), subtract=True)
        elif (
            place not in arrived and public_of(key_from(secret, b"masking")) == keys[place].masking
        ):
            # The masks that it would have added cancel those that its neighbours did.
            _mask_pairwise(tallies, secret, [keys[n].masking for n in neighbours if n in arrived])
        else:
            raise CoveyError("a device revealed a false share")
