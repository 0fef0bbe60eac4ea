"""Numbers as shops write them: 12.50, 1.299,00, 12.50 USD, $5."""

import re
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools
from espalier.catalog.values import EXACT_BELOW
from espalier.files.sheet import Origin, SheetColumn, flags, matches

_CURRENCY = (
    "(?:US|CA?|AU?|NZ|HK|R)?[$€£¥₹₩₽₺₪฿]|zł|Kč|kr\\.?|AED|ARS|AUD|BRL|CAD|CHF|CLP|CNY|CZK|DKK|EUR|GBP|HKD|HUF|IDR"
    "|ILS|INR|JPY|KRW|MXN|MYR|NGN|NOK|NZD|PHP|PLN|RON|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|USD|VND|ZAR"
)
_UNIT = r"[a-zµμ%°]{1,6}\.?"


def _digits(mark: str, grouping: str) -> str:
    """Digits with one decimal mark. Groups are of three or, as in India, of two before the last."""
    groups = rf"(?:(?:[{grouping} '\x{{2019}}]\d{{3}})+|(?:[{grouping}]\d\d)+[{grouping}]\d{{3}})"
    return rf"(?:(?:\d+|[1-9]\d{{0,2}}{groups})(?:[{mark}]\d+)?|[{mark}]\d+)(?:e[-+]?\d+)?"


_WITH_POINT, _WITH_COMMA = _digits(".", ","), _digits(",", ".")
_DIGITS = f"(?:{_WITH_POINT}|{_WITH_COMMA})"
_AMOUNT = rf"(?:(?:{_CURRENCY}) ?-?{_DIGITS}|{_DIGITS}(?: ?(?:{_CURRENCY}))?)"
_NUMBER = rf"[-+]?{_AMOUNT}|{_AMOUNT}-|\({_AMOUNT}\)"
_MEASURE = rf"[-+]?{_DIGITS} ?{_UNIT}"
_PLAIN = r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?"


def looks_like_number(text: pa.ChunkedArray) -> Bools:
    return matches(_tidy(text), _NUMBER)


def looks_like_measure(text: pa.ChunkedArray) -> Bools:
    """A number with a unit, such as `50 ml`."""
    return matches(_tidy(text), _MEASURE)


def looks_like_code(text: pa.ChunkedArray) -> Bools:
    """Digits that a number would not keep: a leading zero, or more than a float holds."""
    return matches(text, r"0\d+|[-+]?(?:\d{16,}(?:\.0+)?|\d{1,3}(?:[,. ']\d{3}){5,})")


def parse_numbers(column: SheetColumn) -> pa.ChunkedArray:
    """A column of trimmed text as float64. All of it must have one decimal mark, and one currency or unit."""
    given = flags(column.cells.is_valid())
    if (matches(column.cells, _PLAIN) == given).all():
        negative = flags(pc.starts_with(column.cells, "-"))
        digits = pc.utf8_ltrim(column.cells, "-")
    else:
        text = _tidy(column.cells)
        column.refuse(given & ~matches(text, f"{_NUMBER}|{_MEASURE}"), "is not a number")
        parts = pc.extract_regex(text, r"(?i)^(?P<before>(?:kr\.|[^\d.,])*)(?P<digits>.*\d)(?P<after>\D*)$")
        before, digits, after = parts.flatten()
        around = pc.binary_join_element_wise(before, after, "")
        negative = flags(pc.match_substring_regex(around, "[-(]"))
        _check_one_unit(column, pc.utf8_lower(pc.replace_substring_regex(around, "[-+(). ]", "")))
    mark = _decimal_mark(column, digits, given)
    bare = pc.replace_substring_regex(digits, rf"[^-+\deE{re.escape(mark)}]", "")
    sizes = pc.replace_substring(bare, ",", ".").cast(pa.float64())
    column.refuse(flags(pc.is_inf(sizes)), "is too large a number")
    refuse_rounded(column, bare, sizes)
    return pc.if_else(negative, pc.negate(sizes), sizes)


def refuse_rounded(column: SheetColumn, written: pa.ChunkedArray, numbers: pa.ChunkedArray) -> None:
    """Two long IDs could otherwise become one number."""
    rounded = flags(pc.greater_equal(pc.abs(numbers), EXACT_BELOW)).copy()
    for index in np.flatnonzero(rounded):
        whole = re.fullmatch(r"(-?\d+)(?:[.,]0*)?", str(written[index]))
        rounded[index] = whole is not None and Decimal(whole[1]) != Decimal(numbers[index].as_py())
    column.refuse(rounded, "has more digits than a number holds exactly")


def _tidy(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Full-width digits, no-break spaces and the typographic minus become their ASCII forms."""
    if flags(pc.invert(pc.string_is_ascii(text))).any():
        return pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "\N{MINUS SIGN}", "-")
    return text


def _check_one_unit(column: SheetColumn, units: pa.ChunkedArray) -> None:
    named = flags(pc.not_equal(units, ""))
    if named.any():
        first = units[int(named.argmax())]
        other = named & flags(pc.not_equal(units, first))
        column.refuse(
            other, f"is not in {first.as_py()!r} like the rows above it, so they cannot be compared"
        )


def _decimal_mark(column: SheetColumn, digits: pa.ChunkedArray, given: Bools) -> str:
    """The mark that fits every cell. `1,234` fits both, so other cells or the user must settle it."""
    point, comma = matches(digits, _WITH_POINT), matches(digits, _WITH_COMMA)
    if (given & ~comma).any():
        column.refuse(given & ~point, "has a decimal comma, but other rows have a decimal point")
        return "."
    if (given & ~point).any():
        return ","
    if column.sheet.options.decimal is not None:
        return "." if column.sheet.options.decimal == "point" else ","
    doubtful = ".*[.,].*" if column.sheet.origin is Origin.SEMICOLONS else ".*,.*"
    column.refuse(matches(digits, doubtful), "may have decimals or thousands; pass --decimal point or comma")
    return "."
