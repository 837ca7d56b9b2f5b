import os
import sys
from types import SimpleNamespace

from aggregator.commands import hosting


def test_a_containers_own_command_prints_no_token_even_on_a_terminal(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(os, "getpid", lambda: 1)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    hosting.greet(SimpleNamespace(has_moved=False, folder=tmp_path), None)
    assert capsys.readouterr().out == ""
