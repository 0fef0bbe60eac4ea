"""The flags that `serve`, `builder` and `trainer` share. Each is also an ESPALIER_* variable."""

import re
from enum import StrEnum
from typing import Annotated, Any

import typer

from espalier.errors import InvalidInput

STORE = "Store"
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_LONGEST = 366 * _UNITS["d"]


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def flag(name: str, help: str, panel: str, **options: Any) -> Any:
    variable = f"ESPALIER_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=variable, help=help, rich_help_panel=panel, **options)


def seconds_of(text: str) -> float:
    """The length of a period such as `24h`. A bare number is refused, since its unit would be a guess."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([smhd])", text.strip())
    if not match or not 1 <= (seconds := float(match[1]) * _UNITS[match[2]]) <= _LONGEST:
        raise InvalidInput(f"{text!r} is not a period from 1s to 366d, such as 30m, 24h or 7d")
    return seconds


NamespaceFlag = Annotated[str, flag("namespace", "The prefix of this store's Redis keys.", STORE)]
VolatileFlag = Annotated[
    bool, flag("allow-volatile-redis", "Accept a Redis that can lose acknowledged writes.", STORE)
]
DataDirFlag = Annotated[str, flag("data-dir", "Where versions and models live.", STORE)]
MetricsPortFlag = Annotated[
    int | None, flag("metrics-port", "Serve Prometheus metrics here.", "Metrics", min=0, max=65535)
]
MetricsHostFlag = Annotated[str, flag("host", "The address for metrics.", "Metrics")]
LogLevelFlag = Annotated[LogLevel, flag("log-level", "The least that is logged.", "Options")]
