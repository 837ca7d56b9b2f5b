from aggregator.monitoring.journal import Round, read_rounds, write_round
from covey.state.records import MemoryStore, Records


def test_the_newest_rounds_are_all_kept_and_older_ones_are_thinned():
    records = Records(MemoryStore())
    for number in range(1, 1501):
        write_round(records, Round(number, 0.0, 1.0, 3, 3, 0, 0))
    assert [each.round for each in read_rounds(records)] == [100, 200, 300, 400, *range(500, 1501)]
    assert [each.round for each in read_rounds(records, after=1498)] == [1499, 1500]
