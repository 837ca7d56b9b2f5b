import itertools

from aggregator.jobs.journal import Round, read_rounds, write_round
from covey.state.records import MemoryStore, Records


def test_the_newest_rounds_are_all_kept_and_older_ones_are_thinned():
    records = Records(MemoryStore())
    for number in range(1, 1501):
        write_round(records, Round(number, 0.0, 1.0, 3, 3, 0, 0), number - 1)
    assert [each.round for each in read_rounds(records)] == [100, 200, 300, 400, *range(500, 1501)]
    assert [each.round for each in read_rounds(records, after=1498)] == [1499, 1500]


def test_a_gateway_that_sits_most_rounds_out_thins_its_journal_too():
    records, rounds = Records(MemoryStore()), [0, *range(7, 3000, 7)]
    for before, number in itertools.pairwise(rounds):
        write_round(records, Round(number, 0.0, 1.0, 3, 3, 0, 0), before)
    kept = [each for each in rounds[1:] if each > rounds[-1] - 1000 or each % 100 == 0]
    assert [each.round for each in read_rounds(records)] == kept
