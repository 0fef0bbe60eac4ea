"""A file's cells before they are given a meaning, and the messages that point into them."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools, Ints
from espalier.catalog.schema import shown, suggestion
from espalier.errors import InvalidInput
from espalier.files.options import FileOptions

log = logging.getLogger("espalier.files")

_RECBOLE_TYPE = re.compile(r":(?:token|float)(?:_seq)?$")


class Origin(Enum):
    """How a file was written, as far as that bears on what its cells mean."""

    DELIMITED = auto()
    SEMICOLONS = auto()  # What spreadsheets write where the decimal mark is a comma.
    XML = auto()
    STRUCTURED = auto()  # JSON or Parquet: text is exact.
    EXPORTED = auto()  # Our own Parquet: types are exact too.


@dataclass(frozen=True)
class Role:
    """A column that a reader looks for: the one that the user named, or else the first of `usual`."""

    flag: str
    given: str | None
    usual: Sequence[str]

    def find(self, headers: Sequence[str]) -> str | None:
        if self.given in headers:
            return self.given
        by_letters = {letters(header): header for header in reversed(headers)}
        names = self.usual if self.given is None else [self.given]
        return next((by_letters[key] for key in map(letters, names) if key and key in by_letters), None)


@dataclass(frozen=True)
class Sheet:
    path: Path
    options: FileOptions
    origin: Origin
    headers: Sequence[str]  # All that the file has; `cells` may hold only the columns that were asked for.
    cells: pa.Table
    rows: Ints  # Each row's number in the file, from 1, as a spreadsheet shows it.
    omitted: Mapping[str, Ints] = field(default_factory=dict)  # By key, the JSON rows that lack it.
    skipped: Counter[str] = field(default_factory=Counter)  # Rows, by the reason that was shown.

    def column(self, header: str) -> "SheetColumn":
        return SheetColumn(self, header, self.cells[header])

    def named(self, *names: str) -> "SheetColumn | None":
        """The first of these columns that the file has, in any case or spacing."""
        return self.optional(Role("", None, names))

    def having(self, columns: Mapping[str, pa.ChunkedArray]) -> Self:
        """With these columns added or replaced."""
        cells = dict(zip(self.cells.column_names, self.cells.columns, strict=True)) | dict(columns)
        return replace(self, headers=list(dict.fromkeys([*self.headers, *columns])), cells=pa.table(cells))

    def take(self, places: Ints) -> Self:
        return replace(self, cells=self.cells.take(places), rows=self.rows[places])

    def optional(self, role: Role) -> "SheetColumn | None":
        if role.given is None and role.find(self.headers) is None:
            return None
        return self.required(role)

    def required(self, role: Role) -> "SheetColumn":
        if (header := role.find(self.headers)) is not None:
            return self.column(header)
        found = f"its columns are {listed(map(shown, self.headers), 12)}"
        if role.given is None:
            usual = listed(role.usual, 3)
            raise self.error(f"no column is named {usual}; name one with {role.flag} ({found})")
        nearest = suggestion(role.given, self.headers) or f"; {found}"
        raise self.error(f"{role.flag} names {shown(role.given)}, which is not a column{nearest}")

    def keep(self, kept: Bools) -> Self:
        return self if kept.all() else replace(self, cells=self.cells.filter(kept), rows=self.rows[kept])

    def skip(self, skipped: Bools, reason: str) -> Self:
        """This sheet without some rows, which are counted and shown."""
        if not skipped.any():
            return self
        self.notice(f"skipped {counted(self.rows[skipped], reason)}")
        return replace(self.keep(~skipped), skipped=self.skipped + Counter({reason: int(skipped.sum())}))

    def error(self, problem: str) -> InvalidInput:
        return InvalidInput(f"{self.path}: {problem}")

    def notice(self, text: str) -> None:
        log.warning("%s: %s", self.path, text)


@dataclass(frozen=True)
class SheetColumn:
    sheet: Sheet
    header: str
    cells: pa.ChunkedArray

    @property
    def name(self) -> str:
        return snake_case(self.header)

    def holding(self, cells: pa.ChunkedArray) -> Self:
        return replace(self, cells=cells)

    def place(self, index: int) -> str:
        return f"{self.sheet.path}, row {self.sheet.rows[index]}, column {shown(self.header)}"

    def about(self, wrong: Bools, problem: str) -> str:
        """A message on the first cell that `wrong` marks."""
        index = int(wrong.argmax())
        return f"{self.place(index)}: {shown(self.cells[index].as_py())} {problem}"

    def refuse(self, wrong: Bools, problem: str) -> None:
        if wrong.any():
            raise InvalidInput(self.about(wrong, problem))

    def point_out(self, odd: Bools, problem: str) -> None:
        if odd.any():
            log.warning("%s", self.about(odd, problem))

    def notice(self, text: str) -> None:
        log.warning("%s, column %s: %s", self.sheet.path, shown(self.header), text)


def not_text(path: Path, encoding: str) -> InvalidInput:
    return InvalidInput(
        f"{path} is not {encoding} text; name its encoding, such as --encoding cp1252 or utf-16"
    )


def snake_case(header: str) -> str:
    """`In stock?` becomes `in_stock`, `InvoiceNo` `invoice_no`, and RecBole's `rating:float` `rating`.

    Letters of any script are kept.
    """
    header = _RECBOLE_TYPE.sub("", header)
    spaced = re.sub(
        r"(?<=[a-z0-9])(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", header
    )
    text = unicodedata.normalize("NFKC", spaced).lower()
    return "_".join("".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in text).split())


def letters(header: str) -> str:
    """What two spellings of one column name have in common."""
    return snake_case(header).replace("_", "")


def flags(mask: pa.ChunkedArray) -> Bools:
    """An Arrow mask in NumPy, with null as false."""
    return np.asarray(pc.fill_null(mask, False).to_numpy(), dtype=np.bool_)


def matches(text: pa.ChunkedArray, pattern: str) -> Bools:
    return flags(pc.match_substring_regex(text, f"(?i)^(?:{pattern})$"))


def blank(text: pa.ChunkedArray) -> Bools:
    return ~flags(pc.not_equal(pc.utf8_trim_whitespace(text), ""))


def places_in(values: pa.ChunkedArray, among: pa.ChunkedArray) -> Ints:
    """Where each value first is in `among`, or -1. Null is nowhere."""
    return np.asarray(pc.index_in(values, among, skip_nulls=True).fill_null(-1).to_numpy(), np.int64)


def taken(cells: pa.ChunkedArray, places: Ints) -> pa.ChunkedArray:
    """The cells at `places`, with null for -1."""
    return cells.take(pa.array(places, mask=places < 0))


def only_where(kept: Bools, cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return cells if kept.all() else taken(cells, np.where(kept, np.arange(len(kept)), -1))


def counted(rows: Ints, what: str) -> str:
    """Such as `2 rows with no ID (rows 4, 9)`."""
    noun = "row" if len(rows) == 1 else "rows"
    return f"{len(rows):,} {noun} {what} ({noun} {listed(map(str, rows[:4]), 3)})"


def listed(words: Iterable[str], most: int) -> str:
    every = list(words)
    return ", ".join(every[:most] + ["..."] * (len(every) > most))
