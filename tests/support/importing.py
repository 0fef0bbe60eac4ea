"""`espalier import-model`, in a working folder that holds `checkpoint` and `sids.index.json`."""

from typer.testing import CliRunner

from espalier.cli.main import build_app


def run(*flags):
    """All that it prints. A flag that is given again overrides the usual one."""
    usual = ["--checkpoint", "checkpoint", "--sids", "sids.index.json", "--out", "model", "--head", "dense"]
    arguments = ["import-model", *usual, "--device", "cpu", *flags]
    result = CliRunner().invoke(build_app(arguments), arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output
