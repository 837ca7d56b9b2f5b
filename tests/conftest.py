import os
import signal

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# A shell ignores SIGINT in a background job, and the processes that tests interrupt would too.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def processes(tmp_path):
    from support.processes import Processes

    started = Processes(tmp_path)
    yield started
    started.stop()


@pytest.fixture(scope="session")
def pump_logs(tmp_path_factory):
    """Three devices' logs, for `support.logs.make_job`. They are shared: only read them."""
    from support.logs import write_fleet

    return write_fleet(tmp_path_factory.mktemp("pumps"))
