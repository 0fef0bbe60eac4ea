"""The filter language's syntax, and what to tell someone who got it wrong."""

import re
from typing import TypeAlias

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken

from espalier.catalog.schema import shown
from espalier.errors import InvalidFilter

Syntax: TypeAlias = Tree[Token]

_GRAMMAR = r"""
?any: all (_OR all)*
?all: term (_AND term)*
?term: NOT term                                       -> negation
     | OPEN any _CLOSE                                -> group
     | operand                                        -> flag
     | operand OPERATOR operand                       -> comparison
     | operand [NOT] _BETWEEN operand _AND operand    -> between
     | operand [NOT] _IN (values | operand)           -> membership
     | operand _IS [NOT] NULL                         -> null_test
values: OPEN (operand (_COMMA operand)*)? _CLOSE
operand: [SIGN] (NAME | QUOTED_NAME | NUMBER | TEXT | PARAMETER | BOOLEAN | NULL | NOW) shift*
shift: SIGN (NUMBER | PARAMETER)

_OR.1: /or\b/i
_AND.1: /and\b/i
NOT.1: /not\b/i
_BETWEEN.1: /between\b/i
_IN.1: /in\b/i
_IS.1: /is\b/i
NULL.1: /null\b/i
BOOLEAN.1: /(true|false)\b/i
NOW.1: /now\s*\(\s*\)/i
NAME: /[^\W\d]\w*/
QUOTED_NAME: /`([^`]|``)+`/
NUMBER: /([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?\w*/
TEXT: /'([^']|'')*'/ | /"([^"]|"")*"/
PARAMETER: /:\w+/
OPERATOR: /<=|>=|<>|!=|==|[=<>]/
SIGN: /[+-]/
OPEN: "("
_CLOSE: ")"
_COMMA: ","
%ignore /\s+/
"""
_PARSER = Lark(_GRAMMAR, start="any", parser="lalr", lexer="basic")

_STRAY_HINTS = {
    "'\"`": "this quote is never closed",
    "‘’“”": "use straight quotes, as in 'red'",  # noqa: RUF001
    "&": "write AND",
    "|": "write OR",
    "!": "write NOT or !=",
    "[]": "a list goes in parentheses, as in ('a', 'b')",
    ":$?@": "a parameter is written :name",
}
_WANTED = {
    "NAME": "an attribute or a value",
    "NULL": "NULL",
    "NUMBER": "a duration such as 7d",
    "_BETWEEN": "IN or BETWEEN",
    "_COMMA": "a comma or ')'",
    "_AND": "AND",
}


def read_syntax(text: str) -> Syntax:
    try:
        return _PARSER.parse(text)
    except UnexpectedCharacters as error:
        hint = "".join(f": {hint}" for marks, hint in _STRAY_HINTS.items() if error.char in marks)
        raise InvalidFilter(f"unexpected {shown(error.char)}{hint}", (error.pos_in_stream or 0) + 1) from None
    except UnexpectedToken as error:
        if (
            (start := error.token.start_pos)
            and error.token.type != "$END"
            and (bare := _bare_text(text, start))
        ):
            raise InvalidFilter(
                f"if {shown(bare[0])} is text, put it in single quotes", bare.start() + 1
            ) from None
        accepted = error.interactive_parser.accepts()  # type: ignore[no-untyped-call]
        wanted = _wanted(accepted or {"$END"})  # Lark lists nothing once the filter is complete.
        if error.token.type == "$END":
            raise InvalidFilter(f"the filter ends early: expected {wanted}", len(text.rstrip()) + 1) from None
        raise InvalidFilter(
            f"expected {wanted}, got {shown(str(error.token))}", column(error.token)
        ) from None


def column(token: Token) -> int:
    """Where a token starts, counting characters from 1 through any line breaks."""
    return (token.start_pos or 0) + 1


def unquoted(token: Token) -> str:
    quote = token[0]
    return token[1:-1].replace(quote * 2, quote)


def parameter_names(text: str) -> list[str]:
    """Every parameter that `text` uses, and perhaps a few words from inside its quotes."""
    return re.findall(r":(\w+)", text)


def _bare_text(text: str, at: int) -> re.Match[str] | None:
    """The unquoted value with a hyphen, such as t-shirt, within which the parser stopped."""
    found = (each for each in re.finditer(r"\w[\w-]*", text) if each.start() < at < each.end())
    return next((each for each in found if "-" in each[0]), None)


def _wanted(accepted: set[str]) -> str:
    if accepted & {"$END", "_CLOSE"} and not accepted & {"NAME", "_COMMA"}:
        start = "an operator, " if "OPERATOR" in accepted else ""
        return f"{start}AND, OR or " + ("')'" if "_CLOSE" in accepted else "the end")
    return next((words for terminal, words in _WANTED.items() if terminal in accepted), "something else")
