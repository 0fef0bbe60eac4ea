"""The command line, in the test's own process."""

from typer.testing import CliRunner

from espalier.cli.main import build_app


def in_process(*arguments):
    arguments = list(map(str, arguments))
    result = CliRunner().invoke(build_app(arguments), arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
