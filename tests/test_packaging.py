import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())

WITHOUT_EXTRAS = """
import sys
for name in ("onnx", "amqtt", "rich", "torch", "pandas"):
    sys.modules[name] = None
"""


def plain(code, *arguments):
    command = [sys.executable, "-c", WITHOUT_EXTRAS + code, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_wheel_lists_every_package():
    folders = "covey", "edge_agent", "aggregator", "edge_gateway", "simulations"
    found = {
        ".".join(path.parent.relative_to(ROOT).parts)
        for folder in folders
        for path in (ROOT / folder).rglob("*.py")
    }
    assert found | {"covey_models"} == set(PROJECT["tool"]["setuptools"]["packages"])


def test_the_agent_imports_without_the_servers_packages():
    done = plain("import edge_agent.daemon, covey.evaluation")
    assert done.returncode == 0, done.stderr


def test_help_loads_nothing_heavy_and_a_missing_extra_is_named():
    run = "from covey.cli import main; main()"
    listing = plain('sys.modules["numpy"] = sys.modules["msgspec"] = None\n' + run, "--help").stdout
    assert all(
        f"  {name} " in listing for name in PROJECT["project"]["entry-points"]["covey.commands"]
    )
    for command in (["serve", "job.toml"], ["simulate", "job.toml", "logs"], ["demo"]):
        done = plain(run, *command)
        assert done.returncode == 1 and "pip install" in done.stderr, done.stderr
