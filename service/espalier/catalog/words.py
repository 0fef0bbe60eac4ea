"""Text without case or accents, and its words.

Both follow from each character alone, so one rule serves a query in Python and a whole column in Arrow.
"""

import unicodedata
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Ints
from espalier.catalog.strings import END, binary_array, buffers_of
from espalier.catalog.values import is_text
from espalier.errors import InvalidInput, LimitExceeded

MOST_QUERY_CHARACTERS = 256
# Stored words are used only under the rules that made them. Raise the first number when those change.
RULES = f"1, Unicode {unicodedata.unidata_version}"

# The combining classes of marks that spell a word: kana's voicing, viramas, and vowels and tones in Asia.
_SPELLING = {0, 8, 9, *range(84, 133)}
# How the names of characters begin, in scripts that put no spaces between words.
_UNSPACED = (
    *("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "COMBINING KATAKANA"),
    *("THAI", "LAO", "KHMER", "MYANMAR"),
)
_SEAM = "\n\t"  # What `_spaced` leaves between two such characters.
_CHUNK_BYTES = 1 << 20


class Term(NamedTuple):
    """One thing that a query asks of an item's text."""

    word: str
    is_prefix: bool


def fold(text: str) -> str:
    return "".join(map(_folded, text))


def words_of(text: str) -> list[str]:
    """Its folded runs of letters and digits. A run ABC in a script with no spaces gives A, AB, BC and C."""
    return "".join(map(_spaced, text)).replace(_SEAM, "").split()


def terms_of(query: str, last_is_prefix: bool = True) -> list[Term]:
    """The longest come first, since they are the likeliest to match nothing."""
    check_query(query, "query")
    words, terms = words_of(query), []
    for place, word in enumerate(words, 1):
        if len(word) > 1 or not _is_unspaced(word):
            terms.append(Term(word, last_is_prefix and place == len(words)))
        elif not any(len(other) == 2 and word in other for other in words):
            terms.append(Term(word, True))  # In a text, it starts a pair or ends its run.
    return sorted(dict.fromkeys(terms), key=lambda term: -len(term.word))


def check_query(query: str, field: str) -> None:
    if len(query) > MOST_QUERY_CHARACTERS:
        raise LimitExceeded(f"{field} is longer than the limit of {MOST_QUERY_CHARACTERS} characters")
    if not is_text(query):
        raise InvalidInput(f"{field} must be text")


def fold_each(strings: pa.Array) -> pa.Array:
    """`fold` for a pool's strings, as large_string. A null is empty, and a list's elements are spaced."""
    return _translated(strings, _folded)


def words_of_each(strings: pa.Array) -> pa.Array:
    """`words_of` for a pool's strings, as lists. A list may also hold empty words."""
    return pc.ascii_split_whitespace(pc.replace_substring(_translated(strings, _spaced), _SEAM, ""))


@lru_cache(1 << 15)
def _folded(character: str) -> str:
    # Upper case comes first, so that the dotless i meets its capital.
    cased = unicodedata.normalize("NFKD", character).upper().casefold()
    return "".join(map(_bare, unicodedata.normalize("NFKD", cased)))


def _bare(character: str) -> str:
    """Nothing for an accent or an invisible mark, and the plain letter for one with a stroke or a hook."""
    name = unicodedata.name(character, "")
    if name == "ZERO WIDTH SPACE":
        return " "
    invisible = unicodedata.category(character) == "Cf" or name.startswith("VARIATION SELECTOR")
    if invisible or unicodedata.combining(character) not in _SPELLING:
        return ""
    if name.startswith("LATIN") and " WITH " in name:
        with suppress(KeyError):
            return unicodedata.lookup(name.partition(" WITH ")[0]).casefold()
    return character


@lru_cache(1 << 15)
def _spaced(character: str) -> str:
    """Folded, with white space wherever a word ends."""
    if unicodedata.category(character)[0] == "S":  # Folded, a trade mark sign would add TM to its word.
        return " "
    return "".join(
        " "
        if unicodedata.category(each)[0] not in "LMN"
        else f"\t{each} {each}\n"
        if _is_unspaced(each)
        else each
        for each in _folded(character)
    )


def _is_unspaced(character: str) -> bool:
    return unicodedata.name(character, "").startswith(_UNSPACED)


@cache
def _by_byte(rule: Callable[[str], str]) -> Ints:
    table = np.arange(256, dtype=np.uint8)
    table[:128], table[END] = [ord(rule(chr(code))) for code in range(128)], ord(" ")
    return table


def _translated(strings: pa.Array, rule: Callable[[str], str]) -> pa.Array:
    """Apply `rule` to each character, in chunks that bound the memory, and mostly without the GIL."""
    _, offsets = buffers_of(strings)
    cuts = np.unique([*offsets.searchsorted(range(_CHUNK_BYTES, offsets[-1], _CHUNK_BYTES)), len(strings)])
    chunks = [_translated_chunk(strings[start:stop], rule) for start, stop in pairwise([0, *cuts.tolist()])]
    return pa.concat_arrays(chunks).view(pa.large_string())


def _translated_chunk(strings: pa.Array, rule: Callable[[str], str]) -> pa.Array:
    data, offsets = buffers_of(strings)
    data = _by_byte(rule).take(data)
    if not len(starts := np.flatnonzero(data >= 0xC0)):
        return binary_array(data, offsets)
    # The text is cut into pieces: ASCII at the even places, and one other character at each odd place.
    lengths = 2 + (data[starts] >= 0xE0) + (data[starts] >= 0xF0)
    bounds = np.concatenate([[0], np.column_stack([starts, starts + lengths]).ravel(), [len(data)]])
    pieces, places = binary_array(data, bounds), np.arange(len(bounds) - 1)
    found = pieces.take(places[1::2].copy()).dictionary_encode()
    new = pa.array([rule(each.decode()) for each in found.dictionary.to_pylist()], pa.large_binary())
    places[1::2] = len(pieces) + (codes := found.indices.to_numpy().astype(np.int64))
    growth = np.append(0, np.cumsum(pc.binary_length(new).to_numpy()[codes] - lengths))
    data, _ = buffers_of(pa.concat_arrays([pieces, new]).take(places))
    return binary_array(data, offsets + growth[starts.searchsorted(offsets)])
