import os
import platform
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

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


def test_a_plain_install_has_the_agent_the_model_and_the_client():
    done = plain("import covey; covey.Agent, covey.Model, covey.Client")
    assert done.returncode == 0, done.stderr


def run(*command, folder, **environment):
    done = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    """A repository of its own, as a build leaves files behind."""
    project = PROJECT["tool"]["setuptools"]
    folder, unwanted = tmp_path / "covey", shutil.ignore_patterns("__pycache__")
    for name in {project["package-dir"].get(x, x).partition(".")[0] for x in project["packages"]}:
        shutil.copytree(ROOT / name, folder / name, ignore=unwanted)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    commit = "git -c user.name=t -c user.email=t@example.com commit -qm all"
    run("sh", "-c", f"git init -q && git add . && {commit}", folder=folder)
    return folder


def environment_in(folder):
    run(sys.executable, "-m", "venv", folder, folder=folder.parent)
    return folder / "bin"


def test_every_extra_installs_from_a_wheel_and_from_a_git_url(checkout, tmp_path):
    extras = ",".join(set(PROJECT["project"]["optional-dependencies"]) - {"test"})
    scripts = environment_in(tmp_path / "venv")
    run(scripts / "pip", "wheel", "--no-deps", "-w", tmp_path, checkout, folder=tmp_path)
    (wheel,) = tmp_path.glob("covey-*.whl")
    (work := tmp_path / "work").mkdir()
    for source in (f"{wheel}[{extras}]", f"covey[{extras}] @ git+file://localhost{checkout}"):
        run(scripts / "pip", "install", "--no-compile", source, folder=work)
        modules = "covey_models.cnn, distributed, mlflow, openpyxl, PIL, soundfile, soxr"
        run(scripts / "python", "-c", f"import {modules}", folder=work)
        run(scripts / "covey", "samples", "activity", folder=work)
        assert "console/static/index.html" in run(
            scripts / "pip", "show", "-f", "covey", folder=work
        )
        run(scripts / "pip", "uninstall", "-y", "covey", folder=work)


def test_a_device_installs_offline_as_the_manual_says(checkout, tmp_path):
    page = (ROOT / "docs" / "deploy.md").read_text().partition("### With no internet")[2]
    gather, install = re.findall(r"(?s)```sh\n(.*?)```", page)[:2]
    scripts = environment_in(tmp_path / "venv")
    path = f"{scripts}{os.pathsep}{os.environ['PATH']}"
    run("sh", "-ec", gather, folder=checkout, PATH=path)
    assert [*checkout.glob("wheels/onnxruntime-*aarch64.whl")]

    here = gather.replace("aarch64", platform.machine()).replace("3.11", platform.python_version())
    run("sh", "-ec", here, folder=checkout, PATH=path)
    (device := tmp_path / "device").mkdir()
    shutil.move(checkout / "wheels", device)
    run(
        "sh",
        "-ec",
        install,
        folder=device,
        PATH=path,
        PIP_FIND_LINKS="",
        PIP_CONFIG_FILE=os.devnull,
    )
    run(scripts / "python", "-c", "import covey; covey.Agent, covey.Model", folder=device)
    assert "--join" in run(scripts / "covey", "agent", "--help", folder=device)
