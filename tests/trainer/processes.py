"""The command line, as a user runs it."""

import subprocess
import sys

from typer.testing import CliRunner

from espalier.cli.main import build_app


def espalier(*arguments):
    command = [sys.executable, "-m", "espalier", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400)


def in_process(*arguments):
    arguments = list(map(str, arguments))
    result = CliRunner().invoke(build_app(arguments), arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
