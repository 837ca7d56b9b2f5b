from collections import Counter

import numpy as np
import pytest
from support.logs import STATES, make_job

from covey.errors import InputError
from simulations.fleet.corpus import DataSource, read_sources
from simulations.fleet.splits import SPLITS, Partition, Split


def dealt(sources, key="train", seed=0, **split):
    partition = Partition(sources, Split(**split), seed)
    return [partition.source(index).sets[key] for index in range(len(partition.names))]


def examples(windows):
    """Each window as its readings and the name of its class, whatever table it lies in."""
    readings = windows.take(np.arange(len(windows)))
    return [
        (x.tobytes(), windows.classes[y]) for x, y in zip(readings, windows.targets, strict=True)
    ]


def rows(windows):
    return {row.tobytes() for window in windows.take(np.arange(len(windows))) for row in window}


@pytest.mark.parametrize("by", SPLITS)
@pytest.mark.parametrize("devices", [1, 2, 7])
def test_with_windows_enough_each_is_dealt_once_with_its_label(sources, by, devices):
    parts = dealt(sources, devices=devices, by=by)

    everything = Counter(x for source in sources for x in examples(source.sets["train"]))
    assert len(parts) == devices
    assert Counter(x for part in parts for x in examples(part)) == everything
    assert Partition(sources, Split(devices, by), 0).notes == []


@pytest.mark.parametrize("by", SPLITS)
def test_too_few_windows_are_drawn_again_and_still_none_trains_on_a_held_out_row(sources, by):
    train, held = (dealt(sources, key, devices=60, by=by) for key in ("train", "held_out"))

    assert {len(each) for each in train} == {32} and min(map(len, held)) > 0
    assert "with replacement" in Partition(sources, Split(60, by), 0).notes[0]
    assert not set().union(*map(rows, train)) & set().union(*map(rows, held))


@pytest.mark.parametrize("by", SPLITS)
@pytest.mark.parametrize("windows", [5, 500])
def test_each_device_gets_the_windows_asked_for(sources, by, windows):
    assert {len(each) for each in dealt(sources, devices=6, by=by, windows=windows)} == {windows}


def test_by_file_a_device_has_one_source_and_is_named_for_it(sources):
    partition = Partition(sources, Split(30), 0)
    owners = {each.name: set(examples(each.sets["train"])) for each in sources}
    for index, name in enumerate(partition.names):
        assert set(examples(partition.source(index).sets["train"])) <= owners[name[:-3]]


def test_by_time_a_device_has_one_stretch_and_holds_out_the_classes_that_it_met(sources):
    train, held = (dealt(sources[:1], key, devices=3, by="time") for key in ("train", "held_out"))

    assert np.concatenate([each.starts for each in train]).tolist() == (
        sources[0].sets["train"].starts.tolist()
    )
    for parts in (train, held):
        assert [{label for _, label in examples(each)} for each in parts] == [{s} for s in STATES]


@pytest.mark.parametrize("alpha", [0.1, 1, 10])
def test_dirichlet_class_shares_have_the_variance_that_theory_gives(sources, alpha):
    parts = dealt(sources, devices=300, by="dirichlet", alpha=alpha, windows=100)

    shares = [np.mean(np.array(part.classes)[part.targets] == "run") for part in parts]
    beta_binomial = 2 / 9 * (3 * alpha + 100) / (3 * alpha + 1) / 100
    assert np.var(shares) == pytest.approx(beta_binomial, rel=0.25)


def test_the_seed_fixes_the_deal(sources):
    a, b, c = (dealt(sources, devices=9, seed=seed)[4].starts.tolist() for seed in (1, 1, 2))
    assert a == b != c


def test_an_unreadable_source_is_left_out_with_a_note(sources):
    broken = DataSource("todo", error=InputError("it is not a log"))
    partition = Partition([broken, *sources], Split(3), 0)
    assert partition.notes == ["todo was left out: it is not a log"]
    with pytest.raises(InputError, match="not a log"):
        Partition([broken], Split(3), 0)


def test_a_task_with_no_classes_splits_by_time_but_not_by_class(pump_logs):
    sources = read_sources(pump_logs, make_job("model.task=forecast", "data.target=flow"))
    assert all(len(each) for each in dealt(sources, "held_out", devices=40, by="time"))
    with pytest.raises(InputError, match="needs classes"):
        Partition(sources, Split(4, "dirichlet"), 0)


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"devices": 0}, "from 1 to 1,000,000"),
        ({"devices": 10**9}, "from 1 to 1,000,000"),
        ({"windows": 2.5}, "whole number"),
        ({"by": "dirichelt"}, 'Did you mean "dirichlet"'),
        ({"alpha": 1}, "Add --split dirichlet"),
        ({"by": "dirichlet", "alpha": float("nan")}, "alpha is nan"),
    ],
)
def test_a_bad_split_is_explained(split, message):
    with pytest.raises(InputError, match=message):
        Split(**split)
