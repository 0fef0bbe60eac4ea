"""The command table, and the one place where errors become one-line messages."""

import importlib
import os
import sys

import typer

from espalier.errors import EspalierError, Unauthenticated

# Each module has a function `command`, or a group `app`. They keep heavy imports inside their functions.
_COMMANDS = (
    "demo",
    "check",
    "train",
    "eval",
    "import-model",
    "serve",
    "builder",
    "trainer",
    "probe",
    "feed",
    "events",
    "versions",
    "experiments",
    "recommend",
)


def build_app(arguments: list[str]) -> typer.Typer:
    """The command line. When `arguments` name a command, only that one is loaded."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback(help="Top-k recommendations by generative retrieval.")(lambda: None)
    for name in [name for name in arguments[:1] if name in _COMMANDS] or _COMMANDS:
        module = importlib.import_module(f"espalier.cli.{name.replace('-', '_')}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command(name)(module.command)
    return app


def main() -> None:
    # By default, torch's idle threads spin 30 times as long. With another process on one of their cores,
    # that makes training ten times slower. OpenMP reads this once, as torch loads.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    try:
        build_app(sys.argv[1:])(prog_name="espalier")
    except Unauthenticated:  # The service's own words are about a header, which a command's user never sees.
        sys.exit("error: the service needs one of its keys; give it as --key, or in ESPALIER_KEY")
    except EspalierError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
