"""The masking protocol by itself, with real keys."""

import itertools
import random

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace
from scipy import stats

from covey.errors import CoveyError
from covey.privacy import protocol, shamir
from covey.privacy.graph import Graph
from covey.privacy.masks import MaskedVector, Shape
from covey.wire.envelope import Signer
from covey.wire.instructions import Neighbour, Share

SIGNERS = [Signer(bytes([index]) * 32) for index in range(14)]


class Group:
    def __init__(self, graph, shape):
        self.graph, self.shape, self.boxes = graph, shape, {}
        made = [protocol.advertise(signer, "fleet", 7) for signer in SIGNERS[: graph.size]]
        self.parties, self.keys = zip(*made, strict=True)

    def card(self, place):
        keys = self.keys[place]
        return Neighbour(SIGNERS[place].public, keys.sealing, keys.masking, keys.signature)

    def share(self, place, alter=lambda instruction: instruction):
        cards = tuple(map(self.card, self.graph.neighbours(place)))
        instruction = alter(Share(8, 7, self.graph.threshold, cards))
        self.boxes[place] = protocol.share(
            self.parties[place], instruction, SIGNERS[place], "fleet"
        )

    def mask(self, place, numbers, values):
        graph = self.graph
        boxes = [
            self.boxes[n][graph.slot(n, place)] if n in self.boxes else b""
            for n in graph.neighbours(place)
        ]
        tallies = MaskedVector.of(self.shape, graph.size, numbers, values)
        return protocol.mask(self.parties[place], tallies, boxes)

    def reveal(self, place, arrived):
        flags = [n in arrived for n in self.graph.neighbours(place)]
        return protocol.reveal(self.parties[place], flags)


def ready(shape=Shape(1, 4, 8), graph=Graph(4, 3, 2)):  # noqa: B008
    group = Group(graph, shape)
    for place in range(graph.size):
        group.share(place)
    return group


def adjacent(graph, a, b):
    apart = min((a - b) % graph.size, (b - a) % graph.size)
    return a != b and (graph.degree == graph.size - 1 or apart <= graph.degree // 2)


def recoverable(graph, arrived, shared, helping):
    """From the definitions alone: a search for connection, and a count of holders."""
    reached = set(list(arrived)[:1])
    while more := {b for a in reached for b in arrived - reached if adjacent(graph, a, b)}:
        reached |= more
    needed = {a for a in shared if a in arrived or any(adjacent(graph, a, b) for b in arrived)}
    kept = all(sum(adjacent(graph, a, b) for b in helping) >= graph.threshold for a in needed)
    return bool(arrived) and reached == arrived and kept


def trial(seed):
    chance, random_ = random.Random(seed), np.random.default_rng(seed)
    size = chance.randint(3, 14)
    degree = chance.choice([size - 1, *range(2, size - 1, 2)])
    graph = Graph(size, degree, chance.randint(2, max(2, degree // 2 + 1)))
    shape = Shape(chance.randint(0, 3), chance.randint(0, 40), chance.randint(5, 32))
    group, loss, reach = Group(graph, shape), chance.choice([0, 0.1, 0.2]), shape.levels(size)
    numbers = random_.integers(-(2**40), 2**40, (size, shape.words)) / 2**24
    # Often all at one extreme, which is where a sum would wrap.
    low, high = chance.choice([(-reach, reach), (reach, reach), (-reach, -reach)])
    values = random_.integers(low, high + 1, (size, shape.values))
    total, arrived, revealed = MaskedVector(shape), set(), {}
    shared = {place for place in range(size) if chance.random() >= loss}
    for place in shared:
        group.share(place)
    for place in [each for each in sorted(shared) if chance.random() >= loss]:
        if sum(adjacent(graph, place, other) for other in shared) >= graph.threshold:
            total.add(group.mask(place, numbers[place], values[place]))
            arrived.add(place)
    helping = {place for place in sorted(arrived) if chance.random() >= loss}
    if protocol.obstacle(graph, shared, arrived):
        assert not recoverable(graph, arrived, shared, arrived)
        return "stopped"
    revealed = {place: group.reveal(place, arrived) for place in helping}
    if not recoverable(graph, arrived, shared, helping):
        with pytest.raises(CoveyError, match="shares it needs"):
            protocol.unmask(total, graph, group.keys, shared, arrived, revealed)
        return "short of shares"
    protocol.unmask(total, graph, group.keys, shared, arrived, revealed)
    assert total.numbers.tolist() == numbers[sorted(arrived)].sum(0).tolist()
    assert total.values.tolist() == values[sorted(arrived)].sum(0).tolist()
    return "whole" if len(helping) == size else "recovered"


def test_the_sum_is_exact_whenever_it_can_be_recovered_and_is_otherwise_abandoned():
    outcomes = [trial(seed) for seed in range(120)]
    kinds = "stopped", "short of shares", "recovered", "whole"
    assert min(map(outcomes.count, kinds)) >= 5


def test_survivors_in_two_parts_are_not_unmasked_though_every_secret_could_be():
    graph, arrived = Graph(14, 4, 2), {0, 1, 2, 3, 4, 7, 8, 9, 10, 11}
    assert "unmasked apart" in protocol.obstacle(graph, set(range(14)), arrived)
    assert not protocol.obstacle(graph, set(range(14)), arrived | {5})


@pytest.mark.parametrize("own_mask_known", [False, True])
def test_one_masked_update_is_uniform(own_mask_known):
    """Also after the round, when the aggregator has recovered the device's own mask."""
    shape = Shape(4000, 50_000, 6)
    group, seen = ready(shape), MaskedVector(shape)
    own = group.parties[0].own
    seen.add(group.mask(0, np.ones(shape.words), np.full(shape.values, 3)))
    if own_mask_known:
        seen.mask(protocol.derive(own, b"own mask"), subtract=True)
    values = seen.values + 32
    word_bytes = np.frombuffer(seen.pack()[: 8 * shape.words], np.uint8)
    for symbols, count in (
        (values, 64),
        (values[::2] * 64 + values[1::2], 4096),
        (word_bytes, 256),
    ):
        assert stats.chisquare(np.bincount(symbols, minlength=count)).pvalue > 1e-9


def test_no_step_can_be_taken_twice_even_from_what_was_saved():
    group = ready()

    def restart():
        saved = msgspec.msgpack.encode(group.parties)
        group.parties = msgspec.msgpack.decode(saved, type=tuple[protocol.Party, ...])

    restart()
    with pytest.raises(CoveyError, match="twice"):
        group.share(0)
    group.mask(0, np.ones(1), np.ones(4))
    restart()
    with pytest.raises(CoveyError, match="have been used"):
        group.mask(0, np.zeros(1), np.zeros(4))
    group.reveal(0, {0, 1, 2, 3})
    restart()
    with pytest.raises(CoveyError, match="no shares"):
        group.reveal(0, {0, 1, 2})


def test_a_device_reveals_nothing_before_it_has_masked_or_below_the_threshold():
    group = ready()
    with pytest.raises(CoveyError, match="no shares"):
        group.reveal(0, {0, 1, 2, 3})
    group.mask(0, np.ones(1), np.ones(4))
    with pytest.raises(CoveyError, match="too few"):
        group.reveal(0, {0, 1})


@pytest.mark.parametrize(
    ("alter", "cause"),
    [
        (
            lambda t: replace(
                t, neighbours=(replace(t.neighbours[0], masking=b"m" * 32), *t.neighbours[1:])
            ),
            "not signed",
        ),
        (lambda t: replace(t, sum=6), "not signed"),
        (lambda t: replace(t, neighbours=t.neighbours[:1] * 3), "not all different"),
        (lambda t: replace(t, threshold=1), "threshold"),
    ],
)
def test_a_device_shares_only_with_distinct_neighbours_whose_keys_are_signed(alter, cause):
    with pytest.raises(CoveyError, match=cause):
        Group(Graph(4, 3, 2), Shape(1)).share(0, alter)


def test_a_false_share_abandons_the_sum():
    group, total, everyone = ready(), MaskedVector(Shape(1, 4, 8)), {0, 1, 2, 3}
    for place in everyone:
        total.add(group.mask(place, np.ones(1), np.ones(4)))
    revealed = {place: group.reveal(place, everyone) for place in everyone}
    revealed[1] = (bytes(16),) * 3
    with pytest.raises(CoveyError, match="false share"):
        protocol.unmask(total, group.graph, group.keys, everyone, everyone, revealed)


def test_what_could_wrap_is_refused():
    for numbers, values in (([1e12], [0]), ([np.nan], [0]), ([0], [32])):
        with pytest.raises(CoveyError, match="too large"):
            MaskedVector.of(Shape(1, 1, 8), 4, np.array(numbers), np.array(values))


def test_any_threshold_of_shares_gives_the_secret_and_fewer_do_not():
    assert pow(3, shamir.PRIME - 1, shamir.PRIME) == 1
    secret = shamir.new_secret()
    shares = list(enumerate(shamir.split(secret, 6, 4)))
    for count in (3, 4, 5):
        for some in itertools.combinations(shares, count):
            assert (shamir.combine(dict(some)) == secret) == (count >= 4)
