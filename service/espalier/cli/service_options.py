"""The flags by which a command reaches a running service."""

from typing import Annotated

import typer

DEFAULT_URL = "http://127.0.0.1:8080"

UrlFlag = Annotated[str, typer.Option("--url", envvar="ESPALIER_URL", help="The service's HTTP address.")]
KeyFlag = Annotated[
    str | None, typer.Option("--key", envvar="ESPALIER_KEY", help="An API key, if it has keys.")
]
