import pytest
from support.logs import write_log


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    for index in range(6):
        write_log(folder / f"pump-{index}" / "log.csv", index, rows=60 + 25 * index)
    return folder
