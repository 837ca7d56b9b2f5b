import numpy as np
import pytest
from support.logs import make_job

from covey.algorithms.class_means import pack_means, read_means
from covey.data import Windows
from covey.data.view import MemoryTable
from covey.profile import Profile
from covey.solver.swaps import ClassMeans, find_swaps
from covey.tasks.task import Examples

CLASSES = "a", "b", "c", "d"
CENTRES = np.outer([0, 6, 12, 18], np.ones(6))


def device(labels=(0, 1, 2, 3), truth=None, means=CENTRES):
    return ClassMeans(np.array(labels), means[list(truth or labels)], np.ones(means.shape[1]))


def named(*fleet):
    return find_swaps(dict(enumerate(fleet)), fleet, CLASSES)


@pytest.mark.parametrize(("truth", "words"), [((0, 2, 1, 3), "b, c,"), ((1, 2, 3, 0), "a, b, c")])
def test_one_of_three_is_named_with_its_classes(truth, words):
    found = named(device(), device(truth=truth), device())
    assert [*found] == [1] and words in found[1]


def test_one_against_one_shows_nothing():
    assert not named(device(), device(truth=(1, 0, 2, 3)), device((2, 3)))


@pytest.mark.parametrize("means", [CENTRES + 6, CENTRES * 3, CENTRES / 3, CENTRES * 0 + 9])
def test_a_machine_that_is_only_unusual_is_kept(means):
    assert not named(*[device()] * 9, device(means=means))


@pytest.mark.parametrize("features", [3, 18])
@pytest.mark.parametrize("devices", [3, 30])
def test_uneven_classes_that_the_features_hardly_tell_apart_are_no_swap(features, devices):
    random = np.random.default_rng(0)
    for _ in range(50):
        centres = random.normal(0, 0.5, (4, features))
        own = (random.permutation(4)[: random.integers(1, 5)] for _ in range(devices))
        assert not named(*(device(x, means=random.normal(centres, 0.7)) for x in own))


@pytest.mark.parametrize("channels", [2, 500])
def test_a_class_with_under_five_windows_stays_on_the_device(channels):
    labels, profile = np.repeat([0, 2], [5, 4]), Profile((0,) * channels, (1,) * channels, CLASSES)
    table = MemoryTable(np.full((72, channels), np.sinh(2), np.float32))
    windows = Windows(table, np.arange(0, 72, 8), 8, CLASSES, labels)

    content = pack_means(make_job(), profile, Examples(windows, np.arange(9), labels)).content

    means = read_means(content, profile)
    assert means.labels.tolist() == [0] and means.means[0, [0, -1]].tolist() == [2, 0]
    assert len(content) <= 1024 and read_means(content[2:], profile) is None
