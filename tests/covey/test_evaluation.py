import numpy as np
import pytest

from covey.evaluation import describe
from covey.job_file import parse_job
from covey.profile import Profile


@pytest.mark.parametrize(
    ("task", "data", "names"),
    [
        ("regress", {"target": "y"}, ["prediction"]),
        ("regress", {"labels": "labels.csv"}, ["prediction"]),
        ("forecast", {"target": "a"}, ["prediction"]),
        ("forecast", {}, ["prediction.a", "prediction.b"]),
    ],
)
def test_each_value_has_its_name(task, data, names):
    job = parse_job(
        {"name": "-", "data": {"channels": ["a", "b"], **data}, "model": {"task": task}}
    )

    def model(windows):
        return np.ones((1, len(names)))

    model.profile = Profile((0, 0), (1, 1))
    [found] = describe(model, job, np.zeros((1, 4, 2)))
    assert found.pop("target", None) == data.get("target")
    assert found == dict.fromkeys(names, 1.0)
