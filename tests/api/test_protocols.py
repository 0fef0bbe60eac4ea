"""What only one of the transports has."""

import dataclasses
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import grpc
import pytest
from google.protobuf import struct_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from espalier.api import protobuf
from espalier.engine.answers import Item, Page
from espalier.v1 import espalier_pb2
from tests.support.transports import Grpc

SERVICE = "espalier.v1.EspalierService"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"histroy": []}', "unknown field `histroy`"),
        (b'{"boosts": [{"filter": "on_sale", "factor": 2, "x": 1}]}', "unknown field `x`"),
        (b'{"history": [7]}', "$.history[0]"),
        (b'{"k": 2.5}', "$.k"),
        (b'{"k": true}', "$.k"),
        (b'{"params": {"most": NaN}}', "malformed"),
        (b'{"params": {"most": 1e999}}', "out of range"),
        (b'{"history": ["\\ud800"]}', "JSON"),
        (b'{"history": ["\xff"]}', "utf-8"),
        (b"[]", "Expected `object`"),
        (b'{"k": 1', "truncated"),
        (b'{"' + b"x\\n" * 5000 + b'": 1}', "unknown field"),
    ],
    ids=range(12),
)
def test_a_bad_body_gets_a_one_line_problem(http, body, cause):
    response = http.post("/v1/recommend", content=body)
    detail = response.json()["detail"]
    assert (response.status_code, response.headers["content-type"]) == (422, "application/problem+json")
    assert cause.lower() in detail.lower() and "\n" not in detail and len(detail) <= 300


def test_deep_nesting_is_refused(http):
    nested = b"[" * 100_000 + b"]" * 100_000
    assert http.post("/v1/items", content=b'{"items": [{"id": %b}]}' % nested).status_code == 422


def test_a_body_of_no_declared_length_is_limited_too(http):
    assert http.post("/v1/recommend", content=iter([b'{"k"', b": 1}"])).status_code == 200
    assert http.post("/v1/recommend", content=iter([b" " * (1 << 20)] * 5)).status_code == 413


def test_a_field_in_the_wrong_place_is_refused_and_never_passed_over(http):
    assert http.post("/v1/recommend?filter=on_sale").status_code == 422
    assert "fliter" in http.get("/v1/items?fliter=on_sale").json()["detail"]


def test_wrong_paths_and_methods_get_problem_documents(http):
    assert http.post("/v1/recomend").json()["code"] == http.get("/nothing").json()["code"] == "not_found"
    response = http.put("/v1/items")
    assert (response.json()["code"], response.headers["allow"]) == ("wrong_method", "GET, HEAD, POST")
    assert http.get("/v1/recommend").status_code == 405


def test_server_timing_gives_each_stage(http):
    stages = dict(re.findall(r"(\w+);dur=([\d.]+)", http.post("/v1/recommend").headers["server-timing"]))
    assert list(stages) == ["queue", "filter", "model", "search", "total"]
    assert 0 < sum(map(float, list(stages.values())[:4])) <= float(stages["total"]) + 0.01


def test_the_docs_page_loads_nothing_from_elsewhere(http):
    links = re.findall(r'(?:src|href)="([^"]+)"', http.get("/docs").text)
    assert len(links) >= 2
    assert all(link.startswith("/docs/") and http.get(link).status_code == 200 for link in links)


def test_generated_requests_get_no_server_error_and_answers_fit_the_document(open_server, tmp_path):
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{open_server.url}/openapi.json"]
    options = ["--checks", checks, "--phases", "examples,fuzzing", "--max-examples", "12", "--seed", "1"]
    result = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.fixture
def channel(open_server):
    with closing(Grpc(open_server)) as api:
        yield api.channel


def test_grpc_has_standard_health_and_reflection(channel):
    for name in ("", SERVICE):
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=name))
        assert answer.status == answer.SERVING
    reflection = ProtoReflectionDescriptorDatabase(channel)
    assert SERVICE in reflection.get_services()
    assert reflection.FindFileContainingSymbol(SERVICE).name == "espalier/v1/espalier.proto"


@pytest.mark.parametrize(
    ("rpc", "data", "cause"),
    [
        ("Recommend", b"\xff\xff\xff", "not a RecommendRequest"),
        ("Recommend", espalier_pb2.ExplainRequest(item_id="a").SerializeToString(), "no field number 100"),
        (
            "WriteItems",
            espalier_pb2.WriteItemsRequest(
                items=[struct_pb2.Struct(fields={"price": struct_pb2.Value()})]
            ).SerializeToString(),
            "no kind set",
        ),
        (
            "AddEvents",
            espalier_pb2.AddEventsRequest(events=[{"time": {"seconds": 2**60}}]).SerializeToString(),
            "Timestamp",
        ),
    ],
    ids=["garbage", "unknown field", "empty value", "time"],
)
def test_a_bad_grpc_message_is_refused(channel, rpc, data, cause):
    with pytest.raises(grpc.RpcError) as raised:
        channel.unary_unary(f"/{SERVICE}/{rpc}")(data, timeout=30)
    assert raised.value.code() is grpc.StatusCode.INVALID_ARGUMENT and cause in raised.value.details()


def test_an_unknown_grpc_method_or_health_service_is_named_as_such(channel):
    for method, data, code in (
        (f"/{SERVICE}/Recomend", b"", "UNIMPLEMENTED"),
        ("/grpc.health.v1.Health/Check", b"\n\x01x", "NOT_FOUND"),
        ("/grpc.health.v1.Health/Check", b"\xff", "INVALID_ARGUMENT"),
    ):
        with pytest.raises(grpc.RpcError) as raised:
            channel.unary_unary(method)(data, timeout=30)
        assert raised.value.code().name == code


def test_a_grpc_call_with_no_message_ends(channel):
    with pytest.raises(grpc.RpcError, match="before its message"):
        channel.stream_unary(f"/{SERVICE}/Recommend")(iter(()), timeout=30)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"id": "é" * 49},
        {"id": "é" * 50},
        {"score": None},
        {"score": 0.0},
        {"fields": {"a": 1}},
        {"variant_id": "v"},
    ],
)
def test_a_page_is_encoded_as_the_library_would(change):
    # A field that an item gains must be written by `_bare_items` too, or make it stand aside.
    assert [field.name for field in dataclasses.fields(Item)] == [
        "id",
        "score",
        "boost",
        "source",
        "fields",
        "variant_id",
    ]
    item, kind = Item("a", -1.5, 2.0, "model", {}), espalier_pb2.RecommendResponse
    page = Page([item, dataclasses.replace(item, **change)], True, 1e-4, False, ["x"], [], 3, "5-0")
    assert protobuf.encode(page, kind) == kind(**dataclasses.asdict(page)).SerializeToString()
