"""A parsed filter, with its parameters bound.

There is no NOT node: negation is pushed down to the leaves, and a leaf on a null passes nothing, negated
or not. That gives SQL's three-valued logic from plain AND and OR.
"""

import ctypes
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


_untrack = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


class _Part:
    """Hidden from the collector, which would stop every request to walk the trees that caches hold.

    A tree has no cycles, so reference counts free it. msgspec could do this, but a bare GPU host lacks it.
    """

    __slots__ = ()

    def __post_init__(self) -> None:
        _untrack(self)


@dataclass(frozen=True, slots=True)
class Moment(_Part):
    micros: int  # From the Unix epoch or, if `relative`, from now().
    relative: bool = False


Constant: TypeAlias = float | str | bool | Moment


@dataclass(frozen=True, slots=True)
class Compare(_Part):
    attribute: str
    operator: str  # One of OPERATORS.
    value: Constant


@dataclass(frozen=True, slots=True)
class CompareAttributes(_Part):
    attribute: str
    operator: str
    other: str


@dataclass(frozen=True, slots=True)
class OneOf(_Part):
    attribute: str
    values: tuple[Constant, ...]  # At least one, and none relative to now().
    negated: bool = False


@dataclass(frozen=True, slots=True)
class Contains(_Part):
    attribute: str  # A list.
    value: str
    negated: bool = False


@dataclass(frozen=True, slots=True)
class IsNull(_Part):
    attribute: str
    negated: bool = False


@dataclass(frozen=True, slots=True)
class _Connective(_Part):
    parts: tuple["Node", ...]

    def __post_init__(self) -> None:
        _untrack(self)
        _untrack(self.parts)


class And(_Connective):
    __slots__ = ()


class Or(_Connective):
    __slots__ = ()


Leaf: TypeAlias = Compare | CompareAttributes | OneOf | Contains | IsNull
Node: TypeAlias = Leaf | And | Or

ALWAYS = And(())
NEVER = Or(())


@dataclass(frozen=True, slots=True)
class Filter:
    """Filters hash and compare by `key`, so that a cache look-up never walks the tree."""

    root: Node = field(compare=False)
    key: str = field(repr=False)
    own: bool = False  # It tests a product's own values, whatever its variants and its stock.
    comparisons: int = field(default=1, compare=False)  # A list counts once more for each hundred values.

    @classmethod
    def of(cls, root: Node) -> "Filter":
        lists = sum(len(leaf.values) for leaf in leaves(root) if type(leaf) is OneOf)
        return cls(root, repr(root), comparisons=sum(1 for _ in leaves(root)) + lists // 100)

    @property
    def attributes(self) -> frozenset[str]:
        names = {leaf.attribute for leaf in leaves(self.root)}
        return frozenset(
            names | {leaf.other for leaf in leaves(self.root) if type(leaf) is CompareAttributes}
        )


def all_of(*filters: Filter | None) -> Filter | None:
    """The filter that passes what each of `filters` passes. None passes everything."""
    given = [filter for filter in filters if filter is not None]
    if len(given) <= 1:
        return given[0] if given else None
    root, key = And(tuple(part.root for part in given)), f"({' & '.join(part.key for part in given)})"
    return Filter(root, key, comparisons=sum(part.comparisons for part in given))


def equals(attribute: str, value: float | str | bool) -> Filter:
    """`attribute = value`, for a value as `Catalog.values` gives it."""
    return Filter.of(Compare(attribute, "=", value))


def own(root: Node) -> Filter:
    return Filter(root, f"own {root!r}", own=True)


def join(connective: type[And] | type[Or], parts: Iterable[Node]) -> Node:
    """`parts` under one connective, flattened, and with constants folded away."""
    flat: list[Node] = []
    for part in parts:
        flat += part.parts if isinstance(part, connective) else [part]
    deciding = NEVER if connective is And else ALWAYS
    if deciding in flat:
        return deciding
    return flat[0] if len(flat) == 1 else connective(tuple(flat))


def leaves(node: Node) -> Iterator[Leaf]:
    if isinstance(node, And | Or):
        for part in node.parts:
            yield from leaves(part)
    else:
        yield node
