"""From a filter's text and parameters to a tree that is type-checked against a schema."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache, cached

from espalier.catalog.filters import tree
from espalier.catalog.filters.grammar import Syntax, column, parameter_names, read_syntax
from espalier.catalog.filters.operands import Attribute, Given, read_operand
from espalier.catalog.filters.tree import ALWAYS, NEVER, OPERATORS, And, Filter, Moment, Node, Or, join
from espalier.catalog.schema import Kind, Schema, shown
from espalier.errors import InvalidFilter, LimitExceeded

_SPELLINGS = {"==": "=", "<>": "!="}
_NEGATED = {"=": "!=", "!=": "=", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_MIRRORED = {"=": "=", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_PLAIN_KINDS = {bool: Kind.BOOLEAN, int: Kind.NUMBER, float: Kind.NUMBER, str: Kind.TEXT}


@dataclass(frozen=True, slots=True)
class FilterLimits:
    size: int = 8192  # Bytes of text.
    depth: int = 32  # Parentheses and NOTs around any one condition.
    parameter_size: int = 262_144  # Characters of parameter values, counted at each use.


DEFAULT_LIMITS = FilterLimits()

# Both caches are weighed in characters, so that long filters cannot make them large.
_lock = threading.Lock()
_filters: Any = LRUCache(4 << 20, getsizeof=lambda entry: entry[1])
_syntaxes: Any = LRUCache(1 << 17, getsizeof=lambda entry: entry[1])


def parse(
    text: str, params: Mapping[str, object] | None, schema: Schema, limits: FilterLimits = DEFAULT_LIMITS
) -> Filter:
    """The filter that `text` spells. An attribute outside `schema` is unknown, also to the suggestions."""
    if len(text) > limits.size or len(text.encode(errors="replace")) > limits.size:
        raise LimitExceeded(f"the filter is longer than the filter size limit of {limits.size} bytes")
    params = params or {}
    arguments, size = [], 0
    for name in parameter_names(text):
        arguments.append(repr(params[name]) if name in params else "")  # By repr, 1 and true differ.
        size += len(arguments[-1])
        if size > limits.parameter_size:
            raise LimitExceeded(
                f"the filter's parameters pass the parameter size limit of {limits.parameter_size} characters"
            )
    key = (text, schema, limits.depth, *arguments)
    with _lock:
        entry: tuple[Filter, int] | None = _filters.get(key)
    if entry is None:
        filter = Filter.of(_Binder(params, schema, limits.depth).node(_syntax(text)[0], False, 0))
        entry = filter, min(len(text) + size + len(filter.key) + 256, _filters.maxsize)
        with _lock:
            _filters[key] = entry
    return entry[0]


def is_known(text: str) -> bool:
    return text in _syntaxes


@cached(_syntaxes, key=str, lock=_lock)
def _syntax(text: str) -> tuple[Syntax, int]:
    if not text.strip():
        raise InvalidFilter("the filter is empty; leave it out to allow every item", 1)
    return read_syntax(text), len(text) + 32


@dataclass(frozen=True, slots=True)
class _Binder:
    """Turns syntax into nodes. With `negate` set, each method gives the rows where its condition is false."""

    params: Mapping[str, object]
    schema: Schema
    max_depth: int

    def node(self, syntax: Syntax, negate: bool, depth: int) -> Node:
        parts: list[Any] = syntax.children
        match syntax.data:
            case "any" | "all":
                connective = And if (syntax.data == "all") != negate else Or
                return join(connective, [self.node(part, negate, depth) for part in parts])
            case "group" | "negation":
                if depth >= self.max_depth:
                    message = f"the filter nests past the filter depth limit of {self.max_depth}"
                    raise LimitExceeded(f"{message} (column {column(parts[0])})")
                return self.node(parts[1], negate != (syntax.data == "negation"), depth + 1)
            case "flag":
                return _flag(self.operand(parts[0]), negate)
            case "comparison":
                symbol = _SPELLINGS.get(parts[1], str(parts[1]))
                return _comparison(self.operand(parts[0]), symbol, self.operand(parts[2]), negate)
            case "between":
                subject, low, high = self.operand(parts[0]), self.operand(parts[2]), self.operand(parts[3])
                negate ^= parts[1] is not None
                bounds = [_comparison(subject, ">=", low, negate), _comparison(subject, "<=", high, negate)]
                return join(Or if negate else And, bounds)
            case "membership":
                return self.membership(self.operand(parts[0]), parts[2], negate ^ (parts[1] is not None))
        return _null_test(self.operand(parts[0]), negate ^ (parts[1] is not None))

    def operand(self, syntax: Syntax) -> Attribute | Given:
        return read_operand(syntax, self.params, self.schema)

    def membership(self, subject: Attribute | Given, syntax: Syntax, negate: bool) -> Node:
        listed: list[Any] = syntax.children[1:]
        if syntax.data == "values":
            options = [option for part in listed for option in _spliced(self.operand(part))]
            return _one_of(subject, options, negate)
        collection = self.operand(syntax)
        if isinstance(collection, Attribute):
            return _contains(collection, subject, negate)
        if not isinstance(collection.value, list | tuple | None):
            raise InvalidFilter("IN needs a list: ('a', 'b'), or a parameter that is one", collection.column)
        return _one_of(subject, _spliced(collection), negate)


def _spliced(operand: Attribute | Given) -> list[Attribute | Given]:
    if isinstance(operand, Given) and isinstance(operand.value, list | tuple):
        distinct = {repr(value): value for value in operand.value}.values()
        return [Given(value, operand.column, operand.parameter) for value in distinct]
    return [operand]


def _flag(operand: Attribute | Given, negate: bool) -> Node:
    if isinstance(operand, Given):
        return ALWAYS if operand.typed(Kind.BOOLEAN, "a condition") is (not negate) else NEVER
    if operand.kind is not Kind.BOOLEAN:
        raise InvalidFilter(f"{_described(operand)}, so it must be compared with something", operand.column)
    return tree.Compare(operand.name, "=", not negate)


def _null_test(operand: Attribute | Given, negate: bool) -> Node:
    if isinstance(operand, Attribute):
        return tree.IsNull(operand.name, negate)
    return ALWAYS if (operand.value is None) != negate else NEVER


def _comparison(left: Attribute | Given, symbol: str, right: Attribute | Given, negate: bool) -> Node:
    if isinstance(left, Given) and isinstance(right, Attribute):
        left, symbol, right = right, _MIRRORED[symbol], left
    symbol = _NEGATED[symbol] if negate else symbol
    if isinstance(left, Given):
        assert isinstance(right, Given)
        return ALWAYS if _holds(left, symbol, right) else NEVER
    _check_comparable(left, symbol)
    if isinstance(right, Attribute):
        if left.kind is not right.kind or left.kind is Kind.TEXT:
            rule = "attributes compare only as two numbers, two times or two booleans"
            raise InvalidFilter(f"{_described(left)} and {_described(right)}, but {rule}", right.column)
        return tree.CompareAttributes(left.name, symbol, right.name)
    if right.value is None and right.parameter is None:
        raise InvalidFilter("nothing compares with NULL; use IS NULL or IS NOT NULL", right.column)
    value = right.typed(left.kind, shown(left.name))
    return NEVER if value is None else tree.Compare(left.name, symbol, value)


def _holds(left: Given, symbol: str, right: Given) -> bool:
    """A comparison of two values, such as `:tier = 'gold'`."""
    if left.value is None or right.value is None:
        return False
    if (kind := _PLAIN_KINDS.get(type(left.value))) is None:
        raise InvalidFilter("one side of this comparison must be an attribute", left.column)
    return bool(OPERATORS[symbol](left.typed(kind, "a comparison"), right.typed(kind, "this comparison")))


def _one_of(subject: Attribute | Given, options: list[Attribute | Given], negate: bool) -> Node:
    values, others = [], []
    if isinstance(subject, Attribute):
        _check_comparable(subject, "=")
    name = shown(subject.name) if isinstance(subject, Attribute) else ""
    for option in options:
        if isinstance(subject, Attribute) and isinstance(option, Given):
            value = option.typed(subject.kind, name)
            if value is not None and not (isinstance(value, Moment) and value.relative):
                values.append(value)
                continue
        others.append(_comparison(subject, "=", option, negate))
    if isinstance(subject, Attribute) and values:
        others.append(tree.OneOf(subject.name, tuple(dict.fromkeys(values)), negate))
    return join(And if negate else Or, others)


def _contains(collection: Attribute, element: Attribute | Given, negate: bool) -> Node:
    if collection.kind is not Kind.LIST:
        raise InvalidFilter(f"IN needs a list, but {_described(collection)}", collection.column)
    if isinstance(element, Attribute):
        raise InvalidFilter(f"only a value can be looked for in {shown(collection.name)}", element.column)
    value = element.typed(Kind.TEXT, f"a search in {shown(collection.name)}")
    return tree.Contains(collection.name, value, negate) if isinstance(value, str) else NEVER


def _check_comparable(attribute: Attribute, symbol: str) -> None:
    if attribute.kind is Kind.LIST:
        hint = f"test it as in 'value' IN {attribute.name}"
        raise InvalidFilter(f"{_described(attribute)}; {hint}", attribute.column)
    if attribute.kind is Kind.BOOLEAN and symbol not in ("=", "!="):
        raise InvalidFilter(f"{_described(attribute)}, which has no order", attribute.column)


def _described(attribute: Attribute) -> str:
    return f"{shown(attribute.name)} is {'' if attribute.kind is Kind.TEXT else 'a '}{attribute.kind}"
