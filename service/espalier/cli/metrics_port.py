"""The metrics port of a builder or a trainer, which have no event loop."""

from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import make_wsgi_app, start_http_server

from espalier.api.origins import check_host, is_loopback
from espalier.errors import Forbidden


def serve_metrics(host: str, port: int | None) -> int | None:
    """Serve the default registry from a thread, and return the port. The Host is checked as a worker does."""
    if port is None:
        return None
    metrics: WSGIApplication = make_wsgi_app()

    def checked(environ: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        try:
            check_host({b"host": environ.get("HTTP_HOST", "localhost").encode("latin-1")})
        except Forbidden:
            respond("403 Forbidden", [("content-type", "text/plain")])
            return [b"the Host must be localhost or a loopback address; others need --host\n"]
        return metrics(environ, respond)

    server, _ = start_http_server(port, host)
    if is_loopback(host):
        server.set_app(checked)
    return server.server_port
