import os
import sys

import pytest
from support.fleet import Fleet
from support.logs import make_job

from aggregator.commands import hosting


@pytest.mark.parametrize("terminal", [False, True])
def test_a_containers_own_command_prints_no_token(terminal, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(os, "getpid", lambda: 1)
    monkeypatch.setattr(hosting, "_is_pipe", lambda: not terminal)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    hosting.greet(tmp_path, Fleet(make_job()).core, None)
    assert capsys.readouterr().out == ""
