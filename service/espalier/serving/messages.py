"""What callers send and get back. Both transports, the OpenAPI document and the client are made from these.

The engine takes and gives its own as they are, so those are in `engine.messages` and `engine.answers`.
Likewise a status and a listed version are in `versions.messages`.
"""

from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from espalier.engine.messages import Name, Positive, Strict
from espalier.errors import InvalidInput
from espalier.events.messages import Event
from espalier.versions.messages import NAME_IN_WORDS, NAME_PATTERN, Version

Message = TypeVar("Message")


class Nothing(Strict):
    pass


def _any_of(*names: str) -> Meta:
    """Describe a field whose entries are read one by one, so that a bad one costs only itself."""
    return Meta(extra_json_schema={"anyOf": [{"$ref": f"#/components/schemas/{name}"} for name in names]})


class BatchRequest(Strict):
    requests: list[Annotated[Any, _any_of("RecommendRequest")]] = []


class BatchResponse(Struct):
    """A page or a refusal for each request, in order."""

    responses: list[Annotated[Any, _any_of("Page", "Refusal")]]


class Problem(Struct, omit_defaults=True):
    """An error, as RFC 9457 lays it out. `code` is stable. `field` and `column` locate a filter's fault."""

    title: str
    status: int
    code: str
    detail: str
    field: str | None = None
    column: int | None = None


class Refusal(Struct):
    error: Problem


class ItemQuery(Strict):
    q: Annotated[str, Meta(description="Words to find in IDs and text")] = ""
    filter: str | None = None
    cursor: str | None = None
    limit: Positive = 50


class ById(Strict):
    id: Name


class CatalogItem(Struct):
    """`state` is indexed, pending (until the next version) or unplaced (it can get no SID).

    A variant names its product as `parent`, and has its state and the fields that it leaves null.
    """

    id: str
    available: bool
    state: str
    fields: dict[str, Any]
    parent: str | None = None


class ItemList(Struct):
    items: list[CatalogItem]
    next_cursor: str | None = None


class Changes(Strict):
    """Each change is flat, and sets only the fields that it names."""

    items: list[Annotated[dict[str, Any], Meta(examples=[{"id": "A", "available": False}])]] = []


class Written(Struct):
    feed_position: str


class Changed(Struct):
    """`superseded` lists the IDs whose changes lost to newer ones, and `unknown_ids` those that were new."""

    feed_position: str
    superseded: list[str] = []
    unknown_ids: list[str] = []


class Attributes(Struct, omit_defaults=True):
    """Each attribute's kind: number, text, boolean, time or list. Availability follows `stock`."""

    attributes: dict[str, str]
    stock: str | None = None


class SchemaChange(Strict):
    """`stock` names the attribute that availability follows from now on, or is empty for none."""

    attributes: dict[str, str] = {}
    retype: bool = False
    stock: str | None = None


class ExportRequest(Strict):
    version: Positive | None = None


class Export(Struct):
    parquet: bytes


class Replaced(Strict):
    """The whole catalog has been written again since this feed position."""

    since: str


class Events(Strict):
    events: list[Event] = []


class Accepted(Struct):
    accepted: int


class Built(Struct):
    """The new version, which this worker now serves."""

    version: Version


class Versions(Struct):
    """Newest first."""

    versions: list[Version]
    data_dir: str


class Rollback(Strict):
    force: bool = False


class Activate(Strict):
    number: Positive
    force: bool = False


class Publish(Strict):
    """`model` names a model in the store, never a path."""

    model: Name
    force: bool = False


def from_json(data: bytes, kind: type[Message]) -> Message:
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError as error:
        raise _invalid(str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _invalid(f"this is not valid JSON: {error}") from None


def from_values(values: object, kind: type[Message], *, strict: bool = True) -> Message:
    """Check plain Python values. Unless `strict`, text may stand for a number, as it does in a URL."""
    try:
        return msgspec.convert(values, kind, strict=strict)
    except msgspec.ValidationError as error:
        raise _invalid(str(error)) from None


def _invalid(cause: str) -> InvalidInput:
    cause = cause.replace(f"`str` matching regex {NAME_PATTERN!r}", NAME_IN_WORDS)
    text = " ".join(cause.split())  # An unknown field's name is quoted in full, whatever it holds.
    return InvalidInput(text if len(text) <= 300 else f"{text[:297]}...")
