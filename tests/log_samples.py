"""Small logs and jobs for the tests of reading and windowing."""

import itertools

import numpy as np
from msgspec.structs import force_setattr

from covey.job_file import parse_job
from covey.logs.reader import Log


def job_for(task="anomaly", held_out=0, **data):
    data = {"channels": ["x"], "window": 4, "stride": 2, **data}
    job = parse_job({"name": "test", "data": data, "model": {"task": task}})
    # A job that trains must hold rows out, but reading is easier to check with none.
    force_setattr(job.data, "held_out", held_out)
    return job


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def append(path, text):
    with path.open("a", encoding="utf-8") as file:
        file.write(text)


def ramp(start, stop, label=None):
    """Lines in which x equals the time."""
    return [f"{at},{at}" + (f",{label}" if label is not None else "") for at in range(start, stop)]


def everything(windows):
    return windows.take(np.arange(len(windows)))


def first_values(windows):
    return everything(windows)[:, 0, 0].tolist()


class Read:
    """A whole log, read."""

    def __init__(self, path, **data):
        self.log = log = Log(path, job_for(**{"channels": ["-"], **data}).data)
        self.frames = list(itertools.chain(log.frames(), log.last_line()))
        self.names = list(self.frames[0].columns) if self.frames else []

    def numbers(self, name):
        values = np.concatenate([frame.numbers(name) for frame in self.frames]).tolist()
        return [None if value != value else value for value in values]

    def texts(self, name):
        found = (frame.categories(name) for frame in self.frames)
        return [texts[code] for texts, codes in found for code in codes]

    @property
    def times(self):
        clock = self.log.place.clock
        return clock and [clock.show(t) for frame in self.frames for t in frame.times.tolist()]

    @property
    def skipped(self):
        return {reason: skip.count for reason, skip in self.log.place.tally.skips.items()}
