"""`espalier probe`."""

import http.client
import ssl
from contextlib import closing
from typing import Annotated

import typer

from espalier.errors import NotReady

_SECONDS = 4.0
_EVERY_ADDRESS = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


def command(
    host: Annotated[str, typer.Option(envvar="ESPALIER_HOST", help="Where it listens.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(envvar="ESPALIER_HTTP_PORT", min=1, max=65535, help="Its port.")
    ] = 8080,
    path: Annotated[str, typer.Option(help="A builder has only /metrics.")] = "/readyz",
) -> None:
    """Exit with 0 if the worker on this machine is ready. It uses no proxy, and TLS if the worker does."""
    host = _EVERY_ADDRESS.get(host, host)
    # The certificate names the service and not this address, and nothing secret is sent or read.
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
    try:
        try:
            status = _status(http.client.HTTPConnection(host, port, _SECONDS), path)
        except (ConnectionResetError, http.client.BadStatusLine):  # How a port with TLS ends a plain request.
            status = _status(
                http.client.HTTPSConnection(host, port, timeout=_SECONDS, context=trusting), path
            )
    except (OSError, http.client.HTTPException) as error:
        raise NotReady(f"cannot reach port {port} of {host}: {error}") from None
    if status != 200:
        raise NotReady(f"{path} answered {status}")


def _status(connection: http.client.HTTPConnection, path: str) -> int:
    with closing(connection):
        connection.request("GET", path)
        return connection.getresponse().status
