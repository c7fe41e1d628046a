import os
import sys
import warnings

import pytest

from sb3_extra.cli import main
from tests.zoo.toys import Hooked


@pytest.fixture
def hook(monkeypatch):
    """Sets what ``Hooked-v0`` calls at each step."""

    def set_hook(function):
        monkeypatch.setattr(Hooked, "steps", 0)
        monkeypatch.setattr(Hooked, "hook", function)

    return set_hook


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder, checks its exit status, and gives its output, or its errors if it failed.

    The warnings of the last command are in ``cli.warned``.
    """
    monkeypatch.setenv("OMP_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", "1"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "orig_argv", sys.orig_argv)

    def run(command, *more, status=0):
        words = [*command.split(), *map(str, more)]
        monkeypatch.setattr(sys, "argv", ["sb3-extra", *words])
        capsys.readouterr()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            try:
                returned = main()
            except SystemExit as stop:
                returned = stop.code
        output = capsys.readouterr()
        run.warned = "\n".join(str(each.message) for each in caught if each.category is UserWarning)
        run.printed, run.errors = output
        assert returned == status, output.err
        return output.err if status else output.out

    return run
