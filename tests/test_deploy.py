"""The files under deploy/, and what a shell sees of the command."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support.console import need_program

from covey.cli import root

DEPLOY = Path(__file__).parents[1] / "deploy"
SCRIPTS = Path(sys.executable).parent


@pytest.mark.parametrize("name", [each.name for each in sorted(DEPLOY.glob("systemd/*"))])
def test_systemd_accepts_the_unit_and_rates_it_as_confined(name, tmp_path):
    analyze, text = (
        need_program("systemd-analyze", "systemd"),
        (DEPLOY / "systemd" / name).read_text(),
    )
    unit = tmp_path / name
    unit.write_text(text.replace("/opt/covey/bin/covey", str(SCRIPTS / "covey")))
    verified = subprocess.run([analyze, "verify", unit], capture_output=True, text=True)
    assert verified.returncode == 0 and name not in verified.stderr, verified.stderr
    rating = [analyze, "security", "--offline=true", "--threshold=20", unit]
    rated = subprocess.run(rating, capture_output=True, text=True)
    assert rated.returncode == 0, rated.stdout + rated.stderr

    line = re.search("ExecStart=(.*)", text)[1]
    _, command, *words = shlex.split(
        line.replace("$COVEY_FLAGS", re.search('FLAGS=(.*)[",]', text)[1])
    )
    context = root.get_command(None, command).make_context(command, words)
    assert context.params["state"] == Path("/var/lib", re.search("StateDirectory=(.*)", text)[1])


def test_bash_completes_commands_and_flags():
    script = """
        eval "$(_COVEY_COMPLETE=bash_source covey)"
        offer() {
            COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)) COMPREPLY=()
            _covey_completion covey; echo "${COMPREPLY[@]}"
        }
        offer covey do; offer covey status --w
    """
    environment = os.environ | {"PATH": f"{SCRIPTS}:{os.environ['PATH']}"}
    offered = subprocess.check_output(["bash", "-c", script], env=environment, text=True)
    assert offered.split() == ["doctor", "--watch"]


def test_the_images_builder_gets_every_package():
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["tool"]["setuptools"]
    folders = {project["package-dir"].get(p, p).partition(".")[0] for p in project["packages"]}
    let_in = (DEPLOY / "docker" / "Dockerfile.dockerignore").read_text().splitlines()
    assert {f"!{folder}" for folder in folders} <= set(let_in)
