"""The attributes that a catalog has, and the kind of each."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from itertools import islice
from typing import Self

import pyarrow as pa

from espalier.errors import InvalidInput

BUILT_IN = ("id", "available")
PARENT = "_parent"  # The field of a change, and the column of a table, that names a variant's product.
VARIANT_ID = "_variant_id"  # What a filter's `variant_id` reads, unless an attribute has that name.
STOCK_KEY = b"espalier.stock"  # Arrow metadata that names a table's stock attribute.


class Kind(StrEnum):
    NUMBER = "number"
    TEXT = "text"
    BOOLEAN = "boolean"
    TIME = "time"
    LIST = "list"

    @property
    def arrow(self) -> pa.DataType:
        """The type of this kind's columns in an Arrow table of items."""
        return _ARROW_TYPES[self]

    @property
    def can_give_stock(self) -> bool:
        return self not in (Kind.TIME, Kind.LIST)

    @classmethod
    def of(cls, type: pa.DataType) -> "Kind | None":
        """The kind whose values an Arrow type holds, if there is one."""
        if pa.types.is_dictionary(type):
            return cls.of(type.value_type)
        if pa.types.is_list(type) or pa.types.is_large_list(type):
            return cls.LIST if cls.of(type.value_type) is cls.TEXT else None
        if pa.types.is_string(type) or pa.types.is_large_string(type):
            return cls.TEXT
        if pa.types.is_floating(type) or pa.types.is_integer(type):
            return cls.NUMBER
        if pa.types.is_timestamp(type):
            return cls.TIME
        return cls.BOOLEAN if pa.types.is_boolean(type) else None


_ARROW_TYPES = {
    Kind.NUMBER: pa.float64(),
    Kind.TEXT: pa.string(),
    Kind.BOOLEAN: pa.bool_(),
    Kind.TIME: pa.timestamp("us", "UTC"),
    Kind.LIST: pa.list_(pa.string()),
}


class Schema(Mapping[str, Kind]):
    """An ordered, immutable map from attribute name to kind. `id` and `available` are not attributes.

    `stock` names the attribute from which availability follows, if there is one.
    """

    def __init__(self, kinds: Mapping[str, str] | None = None, stock: str | None = None) -> None:
        self._kinds: dict[str, Kind] = {}
        for name, kind in (kinds or {}).items():
            if not name or name in BUILT_IN or name.startswith("_"):
                raise InvalidInput(f"{shown(name)} is reserved, and cannot name an attribute")
            if kind not in list(Kind):
                raise InvalidInput(f"{shown(name)} has the kind {shown(kind)}; use {', '.join(Kind)}")
            self._kinds[name] = Kind(kind)
        if stock is not None and not self.kind(stock).can_give_stock:
            raise InvalidInput(f"{shown(stock)} is a {self[stock]}, so it cannot give the stock")
        self.stock = stock
        self._hash = hash((frozenset(self._kinds.items()), stock))

    @classmethod
    def of(cls, table: pa.Table) -> Self:
        kinds: dict[str, Kind] = {}
        for field in table.schema:
            if field.name in (*BUILT_IN, PARENT):
                continue
            if (kind := Kind.of(field.type)) is None:
                raise InvalidInput(f"column {shown(field.name)} holds {field.type}, which no attribute can")
            if field.name in kinds:
                raise InvalidInput(f"two columns are named {shown(field.name)}")
            kinds[field.name] = kind
        stock = (table.schema.metadata or {}).get(STOCK_KEY, b"").decode()
        return cls(kinds, stock if stock in kinds else None)

    def to_json(self) -> dict[str, str]:
        return {name: kind.value for name, kind in self._kinds.items()}

    @property
    def arrow(self) -> pa.Schema:
        """The columns of an Arrow table of items."""
        attributes = [(name, kind.arrow) for name, kind in self._kinds.items()]
        return pa.schema([("id", pa.string()), ("available", pa.bool_()), *attributes], self.metadata)

    @property
    def metadata(self) -> dict[bytes, bytes]:
        return {STOCK_KEY: self.stock.encode()} if self.stock else {}

    def extended(self, kinds: Mapping[str, str]) -> Self:
        """With these attributes added or retyped."""
        merged = {**self, **type(self)(kinds)}
        return type(self)(merged, self.stock if self.stock and merged[self.stock].can_give_stock else None)

    def only(self, names: Iterable[str] | None) -> Self:
        """The schema as a key with this attribute list sees it. None is no restriction."""
        if names is None:
            return self
        allowed = set(names)
        kinds = {name: kind for name, kind in self._kinds.items() if name in allowed}
        return type(self)(kinds, self.stock if self.stock in kinds else None)

    def kind(self, name: str) -> Kind:
        """The kind of an attribute that a user named, or an error that gives the nearest name."""
        if name not in self._kinds:
            raise InvalidInput(f"unknown attribute {shown(name)}{suggestion(name, self._kinds)}")
        return self._kinds[name]

    def __getitem__(self, name: str) -> Kind:
        return self._kinds[name]

    def __contains__(self, name: object) -> bool:
        return name in self._kinds

    def __iter__(self) -> Iterator[str]:
        return iter(self._kinds)

    def __len__(self) -> int:
        return len(self._kinds)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Schema):
            return (self._kinds, self.stock) == (other._kinds, other.stock)
        return self._kinds == other

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"Schema({self.to_json()}, {self.stock!r})"


def shown(value: object) -> str:
    """A user's value as a message quotes it: on one line, and short."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def suggestion(name: str, names: Iterable[str]) -> str:
    """The end of a message that points from a mistyped name to the nearest of `names`, if one is near."""
    by_folded = {known[:100].casefold(): known for known in islice(names, 500)}  # The names may be a user's.
    nearest = difflib.get_close_matches(name[:100].casefold(), by_folded, n=1, cutoff=0.55)
    return f"; did you mean {shown(by_folded[nearest[0]])}?" if nearest else ""
