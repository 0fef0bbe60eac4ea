"""The proto file and the OpenAPI document break no client of the first release, and the checks can tell."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from espalier.api import openapi
from tests.support.contract import breaking_changes

ROOT = Path(__file__).parents[2]
RELEASE = ROOT / "tests/fixtures/contract-0.1.0"
GONE = object()


def proto_breaks(folder):
    """The names of buf's rules that the proto file in `folder` breaks."""
    command = [Path(sys.executable).with_name("buf"), "breaking", folder, "--error-format=json"]
    result = subprocess.run([*command, f"--against={RELEASE / 'espalier.binpb'}"], capture_output=True)
    assert result.returncode in (0, 100), result.stderr  # 100 is for findings.
    return {(found := json.loads(line))["type"]: found["message"] for line in result.stdout.splitlines()}


def released():
    return json.loads((RELEASE / "openapi.json").read_text())


def edited(path, value):
    """The release's document, with the place at `path` set to `value`."""
    document = place = released()
    first, *rest = path.split()
    *parents, last = ["paths", first, *rest] if "/" in first else ["components", "schemas", first, *rest]
    for name in parents:
        place = place[name]
    if value is GONE:
        del place[last]
    else:
        place[last] = value
    return document


def test_the_proto_file_breaks_no_client_of_the_release():
    assert proto_breaks(ROOT / "proto") == {}


def test_the_openapi_document_breaks_no_client_of_the_release():
    assert breaking_changes(released(), json.loads(json.dumps(openapi.document()))) == []


@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [
        ("bool certified =", "bool proven =", "FIELD_SAME_NAME"),
        ("bool certified =", "string certified =", "FIELD_SAME_TYPE"),
        ("bool certified = ", "bool certified = 10", "FIELD_NO_DELETE"),
        ("rpc Explain(", "rpc Why(", "RPC_NO_DELETE"),
    ],
)
def test_a_breaking_change_to_the_proto_file_is_found(tmp_path, old, new, rule):
    folder = shutil.copytree(ROOT / "proto", tmp_path / "proto")
    file = folder / "espalier/v1/espalier.proto"
    file.write_text(file.read_text().replace(old, new))
    assert rule in proto_breaks(folder)


@pytest.mark.parametrize(
    ("path", "value", "finding"),
    [
        ("/v1/explain", GONE, "POST /v1/explain: is gone"),
        ("/v1/explain post operationId", "why", "operationId changed"),
        ("/v1/items get parameters", [], "query:limit: is gone"),
        ("/v1/export get responses 200 content", {"text/csv": {}}, "parquet: is gone"),
        ("RecommendRequest properties exclude", GONE, ".exclude: is gone"),
        ("RecommendRequest required", ["k"], ".k: is now required"),
        ("RecommendRequest properties k default", 20, ".k: default changed"),
        ("RecommendRequest properties k maximum", 100, ".k: maximum changed"),
        ("RecommendRequest properties k minimum", 2, ".k: minimum changed"),
        ("RecommendRequest properties filter anyOf", [{"type": "string"}], ".filter: no longer takes null"),
        ("RecommendRequest properties history items type", "integer", ".history[]: no longer takes string"),
        ("RecommendRequest properties params additionalProperties", {"type": "string"}, "takes number"),
        ("Changes properties items items additionalProperties", False, "no longer takes other fields"),
        ("Event properties item_id pattern", "^[a-z]+$", ".item_id: pattern changed"),
        ("Event properties item_id enum", ["A"], ".item_id: enum changed"),
        ("Page properties certified", GONE, ".certified: is gone"),
        ("Page required", [], ".items: is no longer required"),
        ("Page properties version type", "number", ".version: may now be number"),
        ("Item properties id", {"anyOf": [{"type": "string"}, {"type": "null"}]}, ".id: may now be null"),
        ("Problem properties code", GONE, ".code: is gone"),
    ],
)
def test_a_breaking_change_to_the_openapi_document_is_found(path, value, finding):
    assert any(finding in each for each in breaking_changes(released(), edited(path, value)))


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("/v1/new", {"get": {}}),
        ("RecommendRequest description", "Reworded."),
        ("RecommendRequest properties shelf", {"type": "string", "default": ""}),
        ("RecommendRequest properties k maximum", GONE),
        ("Event required", ["user_id"]),
        ("Page properties took", {"type": "number"}),
        ("Item properties score", {"type": "number"}),
    ],
)
def test_a_compatible_change_to_the_openapi_document_passes(path, value):
    assert breaking_changes(released(), edited(path, value)) == []
