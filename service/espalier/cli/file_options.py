"""The flags that describe users' files, shared by every command that reads one."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import typer

from espalier.errors import InvalidInput

Command = Callable[..., Any]


class _Flag(NamedTuple):
    type: Any
    help: str
    metavar: str | None = "NAME"


Flags = Mapping[str, _Flag]  # By field of FileOptions.

_ANY_FILE: Flags = {
    "layout": _Flag(
        Literal["auto", "plain", "shopify", "woocommerce", "magento", "merchant", "ga4"],
        "Whose export the file is. By default, its header tells.",
        None,
    ),
    "types": _Flag(
        list[str],
        "Overrides a guess, as in size=text,tags=list. Types: number, text, boolean, time, list.",
        "NAME=TYPE",
    ),
    "encoding": _Flag(str, "The encoding of text files, if it is not UTF-8, such as cp1252."),
    "date_order": _Flag(Literal["day", "month"], "Which comes first in a date such as 01/02/2024.", None),
    "decimal": _Flag(Literal["point", "comma"], "The decimal mark, where 1,234 could mean either.", None),
}
ITEM_FLAGS: Flags = {
    "id_column": _Flag(str, "The item file's ID column, if it is not id, item_id or sku."),
    "parent_column": _Flag(str, "The column that names a variant's product, such as item_group_id."),
    "status_column": _Flag(str, "The column that says whether an item is published, or none."),
    "available_column": _Flag(str, "The column that says whether an item is in stock, or how many are."),
    **_ANY_FILE,
}
EVENT_FLAGS: Flags = {
    "user_column": _Flag(str, "The event file's user column, if it is not user_id or customer_id."),
    "item_column": _Flag(str, "The event file's item column, if it is not item_id, product_id or sku."),
    "time_column": _Flag(str, "The event file's time column, or '' to take file order for time order."),
    "quantity_column": _Flag(str, "The column in which a negative number marks a return, or '' for none."),
    "value_column": _Flag(str, "The column of each event's money value, or '' for none."),
    "order_column": _Flag(str, "The column of order numbers, if it is not order_id, or '' for none."),
    "type_column": _Flag(str, "The column of event types, if it is not event_type or event_name."),
    "event_types": _Flag(list[str], "Renames event types, as in buy=purchase,2=cart.", "NAME=TYPE"),
    "where": _Flag(str, "Keeps only the events that pass a filter, such as 'price > 0'.", "FILTER"),
    **_ANY_FILE,
}


def file_flags(*groups: Flags, environment: bool = False) -> Callable[[Command], Command]:
    """Show a command's parameter `files` as these flags, and pass them to it as one FileOptions.

    With `environment`, each is also an ESPALIER_* variable, as a service's options are.
    """
    flags = {name: flag for group in groups for name, flag in group.items()}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_flags(**arguments: Any) -> Any:
            from espalier.files import FileOptions

            given = {name: value for name in flags if (value := arguments.pop(name, None)) is not None}
            given["types"] = {
                name: kind.lower()
                for name, kind in _pairs(given.get("types", []), "--types", "size=text").items()
            }
            given["event_types"] = _pairs(given.get("event_types", []), "--event-types", "buy=purchase")
            return command(**arguments, files=FileOptions(**given))

        return expanded(with_flags, "files", [_parameter(name, flags[name], environment) for name in flags])

    return decorate


def expanded(wrapper: Command, name: str, flags: list[inspect.Parameter]) -> Command:
    """`wrapper`, in whose signature Typer finds `flags` in place of the parameter `name`."""
    parameters = [
        each for each in inspect.signature(wrapper).parameters.values() if each.name != name
    ] + flags
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper


def _parameter(name: str, flag: _Flag, environment: bool) -> inspect.Parameter:
    variable = f"ESPALIER_{name.upper()}" if environment else None
    option = typer.Option(help=flag.help, metavar=flag.metavar, envvar=variable, rich_help_panel="Files")
    annotation: Any = Annotated[flag.type | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _pairs(flags: list[str], flag: str, example: str) -> dict[str, str]:
    types = {}
    for pair in ",".join(flags).split(",") if flags else ():
        name, _, kind = pair.rpartition("=")
        if not name.strip():
            raise InvalidInput(f"{flag} takes NAME=TYPE, such as {example}, not {pair!r}")
        types[name.strip()] = kind.strip()
    return types
