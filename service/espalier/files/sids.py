"""SID maps: `*.index.json` as research code publishes it, or a table."""

import re
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from espalier.catalog.schema import shown
from espalier.errors import InvalidInput
from espalier.files.cells import trimmed
from espalier.files.ids import as_ids, id_role, item_rows
from espalier.files.options import DEFAULTS, FileOptions
from espalier.files.sheet import Origin, Role, Sheet, SheetColumn, blank, flags, matches
from espalier.files.sources import as_cell, read_json_object, read_sheet

_MAX_DEPTH = 64
_GAP = r"""[\s,;|"'\[\]()]"""
_TOKEN = r"<[^<>\s]*[^<>\s\d]\d{1,9}\|?>|<\d{1,9}>|\d{1,9}"
# Tokens around a SID, such as <|sid_begin|>, belong to the prompt template. A final -1 is padding.
_NOT_CODES = rf"^{_GAP}*<[^<>\d]*>|(?:<[^<>\d]*>|(?:{_GAP}+-1)+){_GAP}*$"
_SID = Role("", None, ("sid", "semantic_id", "codes", "tokens", "sids"))
_LEVEL = re.compile(r"(?:sid|code|level|token|c|l)_?(\d+)")


@dataclass(frozen=True)
class SidMap:
    ids: list[str]
    codes: NDArray[np.int32]  # [items, depth], padded with -1.
    spellings: list[dict[int, str]]  # For each level, code to token. Empty where the file has bare numbers.


def read_sids(path: Path, options: FileOptions = DEFAULTS) -> SidMap:
    key, column = _read_index(path, options) or _read_table(path, options)
    if not len(key.cells):
        raise InvalidInput(f"{path} holds no SIDs")
    ids = as_ids(key)
    key.refuse(blank(ids), "is not an ID")
    key.refuse(pc.index_in(ids, ids).to_numpy() != np.arange(len(ids)), "has a SID in an earlier row too")
    tokens = _tokens(column).combine_chunks()
    lengths = pc.fill_null(pc.list_value_length(tokens), 0).to_numpy()
    column.refuse((lengths == 0) | (lengths > _MAX_DEPTH), f"is not a SID of 1 to {_MAX_DEPTH} codes")
    used = np.arange(lengths.max()) < lengths[:, None]
    distinct = tokens.flatten().dictionary_encode()
    spelled = np.full(used.shape, -1, np.int32)  # Which distinct token stands at each place.
    spelled[used] = distinct.indices.to_numpy()
    words = distinct.dictionary.to_pylist()
    codes = np.append(_numbers(distinct.dictionary).to_numpy(), np.int32(-1))
    spellings = [_spellings(column, words, codes, level) for level in spelled.T]
    return SidMap(ids.to_pylist(), codes[spelled], spellings if any(spellings) else [])


def codes_in(column: SheetColumn) -> pa.ChunkedArray:
    """A column of SIDs as lists of codes, null where it is blank."""
    tokens = _tokens(column).combine_chunks()
    return pa.chunked_array(
        [pa.ListArray.from_arrays(tokens.offsets, _numbers(tokens.values), mask=tokens.is_null())]
    )


def _read_index(path: Path, options: FileOptions) -> tuple[SheetColumn, SheetColumn] | None:
    if not path.name.lower().removesuffix(".gz").endswith(".json"):
        return None
    if (pairs := read_json_object(path, options.encoding)) is None:
        return None
    columns = {"id": [id for id, _ in pairs], "sid": [as_cell(sid) for _, sid in pairs]}
    try:
        cells = pa.table({name: pa.array(values, pa.string()) for name, values in columns.items()})
    except UnicodeError:
        raise InvalidInput(f"{path} holds half of a Unicode surrogate pair, which is not text") from None
    sheet = Sheet(path, options, Origin.STRUCTURED, list(columns), cells, np.arange(1, len(pairs) + 1))
    return sheet.column("id"), sheet.column("sid")


def _read_table(path: Path, options: FileOptions) -> tuple[SheetColumn, SheetColumn]:
    """IDs, with SIDs in one column or in a numbered column for each level."""
    role = id_role(options)
    role = replace(role, usual=(*role.usual, "pid"))  # OpenOneRec's name.
    key = item_rows(read_sheet(path, options, [role]), role)
    sheet = key.sheet
    if (column := sheet.optional(_SID)) is not None:
        return key, column
    every = map(sheet.column, sheet.headers)
    by_level = {int(found[1]): column for column in every if (found := _LEVEL.fullmatch(column.name))}
    if not by_level:
        raise sheet.error("no column is named sid, or code_1, code_2 and so on")
    levels = [trimmed(by_level[level]) for level in sorted(by_level)]
    for upper, lower in pairwise(levels):
        lower.refuse(flags(pc.and_(upper.cells.is_null(), lower.cells.is_valid())), "follows a blank code")
    for level in levels:
        level.refuse(
            flags(level.cells.is_valid()) & ~matches(level.cells, rf"(?:{_TOKEN})(?:\.0)?"), "is not a code"
        )
    # A data frame writes 7.0 in a column that has blanks.
    parts = [pc.replace_substring_regex(pc.fill_null(level.cells, ""), r"\.0$", "") for level in levels]
    return key, levels[0].holding(pc.binary_join_element_wise(*parts, " "))


def _tokens(column: SheetColumn) -> pa.ChunkedArray:
    """Each cell's tokens, from `<a_1><b_2>`, `1 2`, `1|2`, `1-2` or a JSON list."""
    text = pc.replace_substring_regex(trimmed(column).cells, _NOT_CODES, "")
    text = pc.replace_substring_regex(text, r"(\d)-", r"\1 ")
    text = pc.replace_substring_regex(text, "(<[^<>]*>)", r" \1 ")
    wrong = flags(text.is_valid()) & ~matches(text, f"{_GAP}*(?:(?:{_TOKEN})(?:{_GAP}+|$))*")
    column.refuse(wrong, "is not a SID, such as <a_12><b_7> or 12|7")
    spaced = pc.replace_substring_regex(text, f"{_GAP}*({_TOKEN}){_GAP}*", r"\1 ")
    return pc.utf8_split_whitespace(
        pc.if_else(matches(text, f"{_GAP}*"), None, pc.utf8_trim_whitespace(spaced))
    )


def _numbers(tokens: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(tokens, r"^(?:.*\D)?(\d+)\D*$", r"\1").cast(pa.int32())


def _spellings(
    column: SheetColumn, words: list[str], codes: NDArray[np.int32], level: NDArray[np.int32]
) -> dict[int, str]:
    """One level's tokens by code. Two tokens with one number would merge different SIDs."""
    spellings: dict[int, str] = {}
    for word in np.unique(level[level >= 0]):
        if (
            not words[word].isdigit()
            and (first := spellings.setdefault(int(codes[word]), words[word])) != words[word]
        ):
            column.refuse(
                level == word, f"has {shown(words[word])} at a level where others have {shown(first)}"
            )
    return spellings
