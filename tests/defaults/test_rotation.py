"""Logs that real `logrotate` rotates lose no row, and give none twice."""

import shutil
import subprocess

import numpy as np
import pytest
from log_samples import job_for

from covey.data import FileFollower
from covey.datasets import open_dataset

pytestmark = pytest.mark.skipif(not shutil.which("logrotate"), reason="needs logrotate")

JOB = job_for("classify", target="state", window=1, stride=1)
NOISE = np.random.default_rng(0).integers(1 << 40, size=9000).tolist()


class Logger:
    """Keeps its file open, as a daemon does, and writes a header only when it opens one."""

    def __init__(self, root, rules, mode="a"):
        self.path, self.rows, self._root, self._rules = root / "logs/log.csv", 0, root, rules
        self.path.parent.mkdir(mode=0o755)
        self._open(mode)

    def _open(self, mode):
        self.file = self.path.open(mode, buffering=1)
        self.file.write("time,x,noise,state\n")

    def write(self, rows):
        for n in range(self.rows, self.rows + rows):
            self.file.write(f"{n / 10},{n},{NOISE[n]},{'ab'[n // 100 % 2]}\n")
        self.rows += rows

    def rotate(self):
        rules = self._rules.replace("DATE", f"-2025{self.rows:04}")
        config = self._root / "logrotate.conf"
        config.write_text(f"{self.path} {{\n" + rules.replace(", ", "\n") + "\n}\n")
        config.chmod(0o644)
        subprocess.run(["logrotate", "-f", "-s", self._root / "status", config], check=True)
        if "copytruncate" not in rules:
            self.file.close()
            self._open("a")


def values(dataset):
    return sorted(x for rows in dataset.rows() for x in rows["values"][:, 0].tolist())


def last_values(follower):
    return [float(window[-1, 0]) for batch in follower.poll(0) for window in batch.windows]


@pytest.mark.parametrize("lone", [False, True])
@pytest.mark.parametrize(
    ("rules", "mode"),
    [
        ("copytruncate, rotate 1", "a"),
        ("copytruncate, rotate 1", "w"),
        ("copytruncate, rotate 2, compress", "a"),
        ("copytruncate, rotate 2, compress, delaycompress", "w"),
        ("copytruncate, rotate 2, dateext, dateformat DATE", "a"),
        ("create, rotate 2, compress", "a"),
    ],
)
def test_each_row_is_kept_and_predicted_once_through_restarts(tmp_path, rules, mode, lone):
    logger, store = Logger(tmp_path, rules, mode), tmp_path / "store"
    logs = logger.path if lone else logger.path.parent
    follower, predicted = FileFollower(logs, JOB.data), []
    last_values(follower)
    for _ in range(3):
        for rows in (3, 247):
            logger.write(rows)
            predicted += last_values(follower)
            open_dataset(logs, JOB, store).close()
        follower = FileFollower(logs, JOB.data, follower.save())
        logger.write(50)
        logger.rotate()
    logger.write(100)
    predicted += last_values(follower)
    logger.file.close()

    assert sorted(predicted) == list(range(1000)) and not follower.stopped(999)
    dataset = open_dataset(logs, JOB, store)
    assert values(dataset) == list(range(1000))
    dataset.close()
    shutil.rmtree(logger.path.parent)
    logger.path.parent.mkdir()
    edited = job_for("classify", target="state", window=1, stride=1, missing=[-1])
    assert values(open_dataset(logger.path.parent, edited, store)) == list(range(1000))


@pytest.mark.parametrize("mode", ["a", "w"])
def test_logs_that_were_rotated_before_the_first_start_are_all_read(tmp_path, mode):
    logger = Logger(tmp_path, "copytruncate, rotate 5, compress, delaycompress", mode)
    for _ in range(3):
        logger.write(300)
        logger.rotate()
    logger.write(100)
    logger.file.close()

    assert values(open_dataset(logger.path.parent, JOB)) == list(range(1000))


def test_a_copy_that_is_seen_before_its_log_is_emptied_is_not_predicted(tmp_path):
    logger = Logger(tmp_path, "")
    logger.write(300)
    follower = FileFollower(logger.path.parent, JOB.data)
    last_values(follower)

    logger.write(2)
    shutil.copy(logger.path, logger.path.with_name("log.csv.1"))
    predicted = last_values(follower)
    logger.file.truncate(0)
    logger.write(2)
    logger.file.close()

    assert predicted + last_values(follower) == [300, 301, 302, 303]


def test_rows_of_another_shape_do_not_take_a_rotations_header(tmp_path):
    (tmp_path / "log.csv.1").write_text("time,x,state\n0,0,a\n1,1,a\n")
    (tmp_path / "log.csv").write_text("2,7,2,a\n3,7,3,a\n")

    dataset = open_dataset(tmp_path, JOB)

    assert values(dataset) == [0, 1] and "log.csv has no column" in dataset.notes[0]
