import pytest
from support.logs import make_job

from simulations import api
from simulations.engine.pools import Pool
from simulations.fleet.corpus import read_sources


@pytest.fixture(scope="session")
def sources(pump_logs):
    return read_sources(pump_logs, make_job())


class InPlace(Pool):
    """Runs a sweep's trials in this process, which spares a test the start of another."""

    workers, limit = 1, None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def share(self, value):
        return value

    def each(self, function, tasks):
        for index, task in enumerate(tasks):
            if index == self.limit:
                raise KeyboardInterrupt
            yield index, function(*task)


@pytest.fixture
def pool_in_place(monkeypatch):
    pool = InPlace()
    monkeypatch.setattr(api, "open_pool", lambda *_: pool)
    return pool
