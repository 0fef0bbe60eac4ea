"""HTTP and gRPC behind one method, so that a test runs on both: `transport.call(name, **fields) -> dict`."""

from urllib.parse import quote

import grpc
import httpx
from google.protobuf import json_format

from espalier.api.routes import ROUTES
from espalier.v1 import espalier_pb2, espalier_pb2_grpc

_ROUTES = {route.name: route for route in ROUTES}


class Refused(Exception):
    def __init__(self, code, detail, status, field=None, column=None):
        super().__init__(f"{code}: {detail}")
        self.code, self.detail, self.status, self.field, self.column = code, detail, status, field, column


class Http:
    name = "http"

    def __init__(self, server, key=None):
        self.key = key
        self.client = httpx.Client(base_url=server.url, timeout=60)

    def call(self, name, /, key=None, request_id=None, **fields):
        route = _ROUTES[name]
        in_path = {
            name: quote(str(fields.pop(name)), safe="") for name in [*fields] if f"{{{name}}}" in route.path
        }
        response = self.client.request(
            route.method,
            route.path.format(**in_path),
            headers=_headers(self.key if key is None else key, request_id),
            **{"json" if route.method == "POST" else "params": fields},
        )
        self.request_id = response.headers.get("x-request-id")
        if response.status_code == 200:
            return {"parquet": response.content} if name.startswith("export_") else response.json()
        problem = response.json()
        assert response.headers["content-type"] == "application/problem+json"
        assert problem["status"] == response.status_code
        raise Refused(*map(problem.get, ("code", "detail", "status", "field", "column")))

    def close(self):
        self.client.close()


class Grpc:
    """It uses the shipped stubs and protobuf's own JSON mapping, and none of the service's conversions."""

    name = "grpc"

    def __init__(self, server, key=None):
        self.key = key
        self.channel = grpc.insecure_channel(server.grpc)
        self.stub = espalier_pb2_grpc.EspalierServiceStub(self.channel)

    def call(self, name, /, key=None, request_id=None, **fields):
        rpc = _ROUTES[name].rpc
        message = json_format.ParseDict(_wrapped(fields), getattr(espalier_pb2, f"{rpc}Request")())
        metadata = list(_headers(self.key if key is None else key, request_id).items())
        try:
            response, call = getattr(self.stub, rpc).with_call(message, metadata=metadata, timeout=60)
        except grpc.RpcError as error:
            trailers = dict(error.trailing_metadata())
            self.request_id, column = trailers.get("x-request-id"), trailers.get("error-column")
            where = trailers.get("error-field"), column and int(column)
            raise Refused(trailers.get("error-code"), error.details(), error.code().name, *where) from None
        self.request_id = dict(call.trailing_metadata())["x-request-id"]
        if name.startswith("export_"):
            return {"parquet": response.parquet}
        return json_format.MessageToDict(
            response, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
        )

    def close(self):
        self.channel.close()


def _wrapped(fields):
    """The one place where the two forms differ."""
    if "requests" in fields:
        return {"requests": [_wrapped(request) for request in fields["requests"]]}
    return fields | {"candidates": {"ids": fields["candidates"]}} if "candidates" in fields else fields


def refusal(api, name, /, **fields):
    try:
        answer = api.call(name, **fields)
    except Refused as refused:
        return refused
    raise AssertionError(f"{name} was answered: {answer}")


def ids(answer):
    return [item["id"] for item in answer["items"]]


def _headers(key, request_id):
    headers = {"authorization": key and f"Bearer {key}", "x-request-id": request_id}
    return {name: value for name, value in headers.items() if value}
