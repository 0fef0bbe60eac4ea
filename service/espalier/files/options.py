"""What a user can tell us about a file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """Each field is the command-line flag of the same name."""

    layout: Literal["auto", "plain", "shopify", "woocommerce", "magento", "merchant", "ga4"] = "auto"
    id_column: str | None = None
    parent_column: str | None = None
    available_column: str | None = None
    status_column: str | None = None
    user_column: str | None = None
    item_column: str | None = None
    time_column: str | None = None
    quantity_column: str | None = None
    value_column: str | None = None
    order_column: str | None = None
    type_column: str | None = None
    event_types: Mapping[str, str] = field(default_factory=dict)  # The file's name for a type, to ours.
    where: str | None = None
    types: Mapping[str, str] = field(default_factory=dict)  # Column name to kind.
    encoding: str = "utf-8"
    date_order: Literal["day", "month"] | None = None
    decimal: Literal["point", "comma"] | None = None


DEFAULTS = FileOptions()
