"""Runs the examples, in this process or in a new one."""

import importlib
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def load(name):
    with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
        return importlib.import_module(name)


def call_main(module, *flags):
    with mock.patch.object(sys, "argv", [module.__file__, *map(str, flags)]):
        module.main()


def refusal(module, capsys, *flags):
    """What the example says about flags that it refuses."""
    with pytest.raises(SystemExit) as stopped:
        call_main(module, *flags)
    assert stopped.value.code == 2
    return capsys.readouterr().err.splitlines()[-1]


def command(name, *flags):
    return [sys.executable, str(EXAMPLES / f"{name}.py"), *map(str, flags)]


def run(name, *flags):
    """The output of a run that succeeds."""
    result = subprocess.run(command(name, *flags), capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout
