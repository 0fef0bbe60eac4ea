"""The proto file, its shipped stubs and the HTTP messages all say the same."""

import dataclasses
import os
import subprocess
import sys
import typing
from pathlib import Path

import grpc
import msgspec
import pytest

from espalier import errors
from espalier.api.problems import TABLE
from espalier.api.routes import ROUTES
from espalier.api.rpc import SERVICE

ROOT = Path(__file__).parents[2]


def test_the_proto_file_passes_the_standard_lint():
    result = subprocess.run(
        [Path(sys.executable).with_name("buf"), "lint", ROOT / "proto"], capture_output=True
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


def test_the_shipped_stubs_are_what_the_proto_file_generates(tmp_path):
    subprocess.run(
        [ROOT / "proto/generate.sh", tmp_path], env=os.environ | {"PYTHON": sys.executable}, check=True
    )
    generated = {path.name: path.read_text() for path in (tmp_path / "espalier/v1").iterdir()}
    shipped = {path.name: path.read_text() for path in (ROOT / "service/espalier/v1").glob("*_pb2*")}
    assert len(generated) == 3 and shipped == generated


def test_every_route_is_an_rpc():
    assert sorted(route.rpc for route in ROUTES) == sorted(SERVICE.methods_by_name)


def nested_message(annotation):
    if isinstance(annotation, type) and (
        issubclass(annotation, msgspec.Struct) or dataclasses.is_dataclass(annotation)
    ):
        return annotation
    return next(filter(None, map(nested_message, typing.get_args(annotation))), None)


def assert_mirrors(descriptor, kind):
    annotations = {name.removesuffix("_"): each for name, each in typing.get_type_hints(kind).items()}
    in_batches_only = {"error"} if descriptor.name == "RecommendResponse" else set()
    assert set(descriptor.fields_by_name) == set(annotations) | in_batches_only
    for name, annotation in annotations.items():
        if nested := nested_message(annotation):
            assert_mirrors(descriptor.fields_by_name[name].message_type, nested)


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.name)
def test_messages_mirror_each_other_field_for_field(route):
    method = SERVICE.methods_by_name[route.rpc]
    assert_mirrors(method.input_type, route.request)
    assert_mirrors(method.output_type, route.response)


def test_every_error_has_a_row_in_the_table():
    classes = [
        each for each in vars(errors).values() if isinstance(each, type) and issubclass(each, Exception)
    ]
    assert {each.code for each in classes} == set(TABLE)
    assert all(row.grpc in grpc.StatusCode.__members__ for row in TABLE.values())
