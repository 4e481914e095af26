import sys

import pytest

from halden import cli


@pytest.fixture
def halden(capsys, monkeypatch, tmp_path):
    """Runs the command in `tmp_path`, and gives its exit code and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(*args):
        try:
            code = cli.main([str(arg) for arg in args])
        except SystemExit as stop:
            code = stop.code
        return code, "".join(capsys.readouterr())

    return run
