import os
import re
import signal
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# A shell ignores SIGINT in a background job, and the processes that tests interrupt would too.
signal.signal(signal.SIGINT, signal.default_int_handler)

HERE = Path(__file__).resolve().parent
SLOW = set(re.sub(r"#.*", "", (HERE / "slow.txt").read_text()).split())


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: listed in tests/slow.txt, for `make test-slow`")
    asked = {(config.invocation_params.dir / each).resolve() for each in config.args}
    if asked & {HERE, HERE.parent}:
        # From the sources, since a file that is skipped or ignored has no collected tests.
        names = set()
        for path in HERE.rglob("test_*.py"):
            names |= {path.name, *re.findall(r"(?m)^\s*def (test_\w+)", path.read_text("utf-8"))}
        if stale := sorted(SLOW - names):
            raise pytest.UsageError(
                f"tests/slow.txt lists what is no test: {', '.join(stale)}. Rename or remove each."
            )


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if {item.path.name, item.name.partition("[")[0]} & SLOW:
            item.add_marker(pytest.mark.slow)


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
