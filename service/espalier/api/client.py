"""A small client for the HTTP interface. It raises the errors that the service did."""

import math
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx
import msgspec

from espalier.api.problems import error_of
from espalier.engine.answers import Explanation, Page
from espalier.engine.messages import ExplainRequest, RecommendRequest
from espalier.errors import DeadlineExceeded, EspalierError, InvalidInput, NotReady
from espalier.events.messages import Event, History, Users
from espalier.experiments.messages import Experiments, Report, Results
from espalier.serving import messages as m
from espalier.versions.messages import Experiment, NewExperiment, Status, Version

Answer = TypeVar("Answer")


class Client:
    """Threads may share one. `timeout` is in seconds, and does not apply to builds, exports and reports."""

    def __init__(self, url: str, key: str | None = None, *, timeout: float = 60.0) -> None:
        if not url.startswith(("http://", "https://")):
            raise InvalidInput(f"{url!r} is not a URL: it must start with http:// or https://")
        if key and not (key.isascii() and key.isprintable()):
            raise InvalidInput("a key holds only printable ASCII")
        headers = {"content-type": "application/json"} | (
            {"authorization": f"Bearer {key.strip()}"} if key else {}
        )
        try:
            self._http = httpx.Client(base_url=url, headers=headers, timeout=timeout)
        except httpx.InvalidURL as error:
            raise InvalidInput(f"{url!r} is not a URL: {error}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def recommend(self, request: RecommendRequest) -> Page:
        return self._post("/v1/recommend", request, Page)

    def recommend_batch(self, requests: Iterable[RecommendRequest]) -> list[Page | EspalierError]:
        batch = self._post("/v1/recommend/batch", m.BatchRequest(list(requests)), m.BatchResponse)
        return [
            error_of(msgspec.convert(answer, m.Refusal).error)
            if "error" in answer
            else msgspec.convert(answer, Page)
            for answer in batch.responses
        ]

    def explain(self, request: ExplainRequest) -> Explanation:
        return self._post("/v1/explain", request, Explanation)

    def items(self, q: str = "", filter: str = "", cursor: str | None = None, limit: int = 50) -> m.ItemList:
        return self._get("/v1/items", m.ItemList, q=q, filter=filter, cursor=cursor or "", limit=limit)

    def item(self, id: str) -> m.CatalogItem:
        return self._get(f"/v1/items/{_segment(id)}", m.CatalogItem)

    def write_items(self, changes: Iterable[Mapping[str, Any]]) -> str:
        """Apply all of `changes` or none, and return the feed position from which they hold."""
        return self.change_items(changes).feed_position

    def change_items(self, changes: Iterable[Mapping[str, Any]]) -> m.Changed:
        """As `write_items`, with the whole answer: also which changes lost, and which IDs were unknown."""
        return self._post("/v1/items", {"items": list(changes)}, m.Changed)

    def export(self, version: int | None = None) -> bytes:
        """The catalog as a Parquet file."""
        params = {} if version is None else {"version": version}
        return self._send("GET", "/v1/export", params=params, timeout=None)

    def schema(self) -> dict[str, str]:
        return self._get("/v1/schema", m.Attributes).attributes

    def stock_attribute(self) -> str | None:
        return self._get("/v1/schema", m.Attributes).stock

    def change_schema(
        self, attributes: Mapping[str, str], retype: bool = False, stock: str | None = None
    ) -> str:
        change = m.SchemaChange(dict(attributes), retype, stock)
        return self._post("/v1/schema", change, m.Written).feed_position

    def close_gap(self, since: str) -> str:
        return self._post("/v1/feed/replaced", m.Replaced(since), m.Written).feed_position

    def add_events(self, events: Iterable[Event]) -> None:
        self._post("/v1/events", m.Events(list(events)), m.Accepted)

    def erase_user(self, id: str) -> None:
        self._send("DELETE", f"/v1/users/{_segment(id)}")

    def users(self, cursor: str | None = None, limit: int = 1000) -> Users:
        return self._get("/v1/users", Users, limit=limit, **({"cursor": cursor} if cursor else {}))

    def user(self, id: str) -> History:
        return self._get(f"/v1/users/{_segment(id)}", History)

    def merge_user(self, id: str, visitor: str) -> None:
        """Move the events of `visitor` to the user `id`."""
        self._post(f"/v1/users/{_segment(id)}/merge", {"from": visitor}, m.Nothing)

    def export_events(self, since: datetime | float | None = None, user: str | None = None) -> bytes:
        """The event log as a Parquet file."""
        if isinstance(since, datetime):
            since = since.replace(tzinfo=since.tzinfo or UTC).timestamp()
        params = {name: value for name, value in {"since": since, "user": user}.items() if value is not None}
        return self._send("GET", "/v1/events/export", params=params, timeout=None)

    def report(self, days: int = 7) -> Report:
        return self._read(self._send("GET", "/v1/reports", params={"days": days}, timeout=None), Report)

    def start_experiment(self, experiment: NewExperiment) -> Experiment:
        return self._post("/v1/experiments", experiment, Experiment, timeout=None)

    def experiments(self) -> list[Experiment]:
        return self._get("/v1/experiments", Experiments).experiments

    def experiment(self, name: str) -> Results:
        return self._read(self._send("GET", f"/v1/experiments/{_segment(name)}", timeout=None), Results)

    def stop_experiment(self, name: str, promote: str | None = None) -> Experiment:
        return self._post(
            f"/v1/experiments/{_segment(name)}/stop", {"promote": promote}, Experiment, timeout=None
        )

    def versions(self) -> m.Versions:
        return self._get("/v1/versions", m.Versions)

    def publish(self, model: str, force: bool = False) -> Version:
        return self._post("/v1/versions", m.Publish(model, force), m.Built, timeout=None).version

    def activate(self, number: int, force: bool = False) -> Version:
        return self._post(f"/v1/versions/{number}/activate", {"force": force}, m.Built, timeout=None).version

    def rollback(self, force: bool = False) -> Version:
        return self._post("/v1/versions/rollback", m.Rollback(force), m.Built, timeout=None).version

    def status(self) -> Status:
        return self._get("/v1/status", Status)

    def _get(self, path: str, kind: type[Answer], **params: str | int) -> Answer:
        return self._read(self._send("GET", path, params=params), kind)

    def _post(self, path: str, body: object, kind: type[Answer], **options: Any) -> Answer:
        content = msgspec.json.encode(body)
        if isinstance(body, msgspec.Struct) and b"null" in content:
            _check_finite(msgspec.to_builtins(body), "")
        return self._read(self._send("POST", path, content=content, **options), kind)

    def _send(self, method: str, path: str, **options: Any) -> bytes:
        try:
            response = self._http.request(method, path, **options)
        except httpx.ReadTimeout:
            raise DeadlineExceeded(f"{self._http.base_url} did not answer in time") from None
        except httpx.TransportError as error:
            raise NotReady(f"cannot reach {self._http.base_url}: {error}") from None
        if response.is_success:
            return response.content
        if response.headers.get("content-type") == "application/problem+json":
            raise error_of(self._read(response.content, m.Problem))
        raise EspalierError(f"{self._http.base_url} answered {response.status_code} {response.reason_phrase}")

    def _read(self, body: bytes, kind: type[Answer]) -> Answer:
        try:
            return msgspec.json.decode(body, type=kind)
        except msgspec.DecodeError as error:
            raise EspalierError(f"{self._http.base_url} did not answer as Espalier does: {error}") from None


def _check_finite(value: object, field: str) -> None:
    """JSON would spell NaN or an infinity as null, which the service takes for a field that was left out."""
    match value:
        case float() if not math.isfinite(value):
            raise InvalidInput(f"expected a finite number, got {value}").at(field.lstrip("."))
        case dict():
            for name, each in value.items():
                if name != "params":  # There NaN, as pandas has it, serves for NULL.
                    _check_finite(each, f"{field}.{name}")
        case list():
            for place, each in enumerate(value):
                _check_finite(each, f"{field}[{place}]")


def _segment(id: str) -> str:
    return quote(id, safe="").replace(".", "%2E")  # A bare ".." would be resolved before it was sent.
