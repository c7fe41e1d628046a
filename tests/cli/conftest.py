import sys

import pytest

import tests.zoo.toys  # noqa: F401
from sb3_extra.cli import main


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder, checks its exit status, and gives its output, or its errors if it failed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "orig_argv", sys.orig_argv)

    def run(command, *more, status=0):
        words = [*command.split(), *map(str, more)]
        monkeypatch.setattr(sys, "argv", ["sb3-extra", *words])
        capsys.readouterr()
        try:
            returned = main()
        except SystemExit as stop:
            returned = stop.code
        output = capsys.readouterr()
        assert returned == status, output.err
        return output.err if status else output.out

    return run
