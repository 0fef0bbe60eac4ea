from dataclasses import fields

import typer
from typer.testing import CliRunner

from espalier.cli.file_options import EVENT_FLAGS, ITEM_FLAGS, file_flags
from espalier.errors import InvalidInput
from espalier.files import FileOptions


def run(arguments, variables=None, environment=False):
    app, calls = typer.Typer(), []

    @app.command()
    @file_flags(ITEM_FLAGS, EVENT_FLAGS, environment=environment)
    def command(name: str, *, files: FileOptions) -> None:
        calls.append((name, files))

    return CliRunner().invoke(app, ["shop", *arguments], env=variables).exception or calls[0]


def test_every_option_has_a_flag():
    assert {*ITEM_FLAGS, *EVENT_FLAGS} == {field.name for field in fields(FileOptions)}


def test_flags_arrive_as_one_object():
    arguments = ["--types", "size=text, tags=List", "--types", "a=time", "--date-order", "day"]
    types = {"size": "text", "tags": "list", "a": "time"}
    assert run(arguments) == ("shop", FileOptions(types=types, date_order="day"))


def test_variables_count_only_where_a_command_asks():
    variables = {"ESPALIER_ID_COLUMN": "SKU", "ESPALIER_TYPES": "size=text,a=time"}
    assert run([], variables)[1] == FileOptions()
    expected = FileOptions(id_column="SKU", types={"size": "text", "a": "time"})
    assert run([], variables, environment=True)[1] == expected


def test_a_malformed_type_is_refused():
    assert isinstance(run(["--types", "size"]), InvalidInput)
