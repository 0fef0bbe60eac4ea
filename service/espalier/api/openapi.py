"""The OpenAPI document, made from the table of routes and the messages' own types."""

from functools import cache
from importlib.metadata import version
from typing import Any

import msgspec

from espalier.api.routes import FOR_TOKENS, ROUTES, Route
from espalier.serving.messages import Export, Problem, Refusal

PARQUET = "application/vnd.apache.parquet"
_REFERENCE = "#/components/schemas/{name}"

# What "Try it out" starts with. A made-up value in every field would be refused.
_EXAMPLES = {
    "recommend": {"history": [], "k": 5},
    "recommend_batch": {"requests": [{"k": 3}, {"k": 5, "exact": True}]},
    "explain": {"history": [], "item_id": "A"},
}


@cache
def document() -> dict[str, Any]:
    kinds = [Problem, Refusal, *(kind for route in ROUTES for kind in (route.request, route.response))]
    _, schemas = msgspec.json.schema_components(kinds, ref_template=_REFERENCE)
    paths: dict[str, dict[str, Any]] = {}
    for route in ROUTES:
        operation = _describe(route) | _inputs(route, schemas[route.request.__name__])
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Espalier", "version": version("espalier-serve")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}, {}],
    }


def _describe(route: Route) -> dict[str, Any]:
    content = {PARQUET: {}} if route.response is Export else _content("application/json", route.response)
    needs = f"Needs the scope `{route.scope}`." if route.scope else "Any key may call it."
    return {
        "operationId": route.name,
        "summary": route.summary,
        "description": f"{needs} A user token may call it too." if route.name in FOR_TOKENS else needs,
        "tags": [route.scope or "status"],
        "responses": {
            "200": {"description": "The answer", "content": content},
            "default": {"description": "A refusal", "content": _content("application/problem+json", Problem)},
        },
    }


def _inputs(route: Route, schema: dict[str, Any]) -> dict[str, Any]:
    """A field that the path names goes there. The others go in the body of a POST, or else in the query."""
    in_path = [name for name in schema["properties"] if f"{{{name}}}" in route.path]
    rest = {name: field for name, field in schema["properties"].items() if name not in in_path}
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": schema["properties"][name]}
        for name in in_path
    ]
    if route.method != "POST":
        return {
            "parameters": parameters + [{"name": name, "in": "query", "schema": rest[name]} for name in rest]
        }
    content = _content("application/json", route.request)
    if in_path:
        content["application/json"]["schema"] = schema | {"properties": rest, "required": []}
    if route.name in _EXAMPLES:
        content["application/json"]["example"] = _EXAMPLES[route.name]
    return {"parameters": parameters, "requestBody": {"content": content}}


def _content(media_type: str, kind: type) -> dict[str, Any]:
    return {media_type: {"schema": {"$ref": _REFERENCE.format(name=kind.__name__)}}}
