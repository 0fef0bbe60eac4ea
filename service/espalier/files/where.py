"""`--where`: the filter language, over the columns of an event file."""

import pyarrow as pa

from espalier.arrays import Bools
from espalier.catalog.filters.evaluate import evaluate
from espalier.catalog.filters.parser import parse
from espalier.catalog.schema import BUILT_IN, VARIANT_ID, Kind, Schema
from espalier.errors import InvalidFilter
from espalier.files.cells import as_kind
from espalier.files.kinds import typed
from espalier.files.sheet import Sheet, letters, snake_case


def mentions(where: str | None, header: str) -> bool:
    """Whether a filter may name this column. Typing a column is costly, so the others are left alone."""
    return where is not None and letters(header) in letters(where)


def passing(sheet: Sheet, where: str, known: dict[str, Kind]) -> Bools:
    """The rows that pass. A column goes by its header or its snake-case name; `known` kinds are by header."""
    headers = {name: header for header in sheet.headers for name in (snake_case(header), header)}
    values = {
        header: as_kind(sheet.column(header), known[header])
        if header in known
        else typed(sheet.column(header), snake_case(header), {})
        for header in sheet.headers
        if mentions(where, header)
    }
    kinds = {
        name: Kind.of(values[header].type) if header in values else None
        for name, header in headers.items()
        if name and name not in BUILT_IN and not name.startswith("_")
    }
    try:
        filter = parse(where, None, Schema({name: kind or Kind.TEXT for name, kind in kinds.items()}))
    except InvalidFilter as error:
        raise InvalidFilter(f"{sheet.path}: --where: {error}") from None
    # The filter language knows these names without a schema.
    for attribute, name in (("id", "id"), (VARIANT_ID, "variant_id")):
        if attribute in filter.attributes and name not in headers:
            raise InvalidFilter(f"{sheet.path}: --where names {name}, which is not a column")
    columns = {name: values[headers[name]] for name in filter.attributes}
    if "id" in columns:
        columns["id"] = as_kind(sheet.column(headers["id"]), Kind.TEXT)
    return evaluate(filter, pa.table(columns or {"row": sheet.rows}))
