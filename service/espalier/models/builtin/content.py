"""Items' content as weighted terms, by which one item is like another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Floats, Ints
from espalier.errors import InvalidInput
from espalier.models.builtin.sparse import (
    LEAST_WEIGHT,
    SparseRows,
    find_nearest,
    row_numbers,
    take_rows,
    transpose,
)

_MAX_CHARACTERS = 2000  # Read from one cell.
MAX_TERMS = 48  # Kept for one item: its weightiest.
_SHORT_CELL = (
    16  # Words. A longer cell counts for no more in all, so that a description cannot drown a title.
)
_MARKUP = r"<[^<>]*>|&#?\w+;|https?://\S+"
_BETWEEN_NUMBERS = r"[\s,;|\[\]]+"
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_UNSPACED = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}])"  # Scripts in which each character is a term.
_DIRECTIONS, _DIRECTIONS_KEPT = 2048, 32  # An embedding's terms are the fixed directions that it is nearest.
_CHUNK = 20_000


class _Uses(NamedTuple):
    """Each use of a term by an item, and how much it counts."""

    rows: Ints
    words: pa.Array
    counts: Floats


@dataclass(frozen=True)
class ContentColumns:
    """Which columns of an item table are content."""

    text_columns: Sequence[str] = ()
    embedding_column: str | None = None
    embedding_width: int = 0

    def embeddings(self, items: pa.Table) -> Floats:
        """float32 [items, width], of length 1. A cell that is not `width` finite numbers gives zeros."""
        result = np.zeros((len(items), self.embedding_width), np.float32)
        if self.embedding_column not in items.column_names:
            return result
        for number, chunk in enumerate(_chunks(items)):
            rows, words = _split(_as_text(chunk[self.embedding_column]), _BETWEEN_NUMBERS)
            values = (
                pc.if_else(pc.match_substring_regex(words, _NUMBER), words, "nan")
                .cast(pa.float32())
                .to_numpy()
            )
            whole = np.bincount(rows, minlength=len(chunk)) == self.embedding_width
            result[number * _CHUNK + np.flatnonzero(whole)] = values[whole[rows]].reshape(
                -1, self.embedding_width
            )
        result[~np.isfinite(result).all(1)] = 0
        result /= np.linalg.norm(result, axis=1, keepdims=True).clip(1e-12)
        return result

    def terms(self, items: pa.Table, directions: Floats) -> _Uses:
        found = []
        for name in self.text_columns:
            if name in items.column_names:
                rows, words = _words(_as_text(items[name]))
                found.append(_Uses(rows, words, np.minimum(1, _SHORT_CELL / np.bincount(rows)[rows])))
        embeddings = self.embeddings(items)
        rows = np.flatnonzero(embeddings.any(1))
        closeness = embeddings[rows] @ directions
        nearest = np.argpartition(-closeness, _DIRECTIONS_KEPT)[:, :_DIRECTIONS_KEPT]
        spelled = pa.array(-1 - nearest.ravel()).cast(pa.large_string())  # No word has a minus sign.
        found.append(_Uses(rows.repeat(_DIRECTIONS_KEPT), spelled, np.ones(nearest.size)))
        rows_of, words_of, counts_of = zip(*found, strict=True)
        return _Uses(np.concatenate(rows_of), pa.concat_arrays(words_of), np.concatenate(counts_of))


@dataclass(frozen=True)
class Content:
    """The TF-IDF vectors of a model's known items, and all that is needed to make one for a new item."""

    source: ContentColumns
    directions: Floats  # float32 [embedding width, directions]
    vocabulary: pa.Array
    idf: Floats  # float32 [terms]: inverse document frequency.
    known: SparseRows

    @classmethod
    def fit(cls, items: pa.Table, source: ContentColumns) -> Self:
        directions = np.random.default_rng(0).standard_normal(
            (source.embedding_width, _DIRECTIONS), np.float32
        )
        uses = [source.terms(chunk, directions) for chunk in _chunks(items)]
        vocabulary = pc.unique(pa.chunked_array([chunk.words for chunk in uses]))
        counts = _count(uses, vocabulary, len(items))
        frequency = np.bincount(counts.columns, minlength=len(vocabulary))
        idf = (np.log((1 + len(items)) / (1 + frequency)) + 0.1).astype(np.float32)
        return cls(source, directions, vocabulary, idf, _weigh(counts, idf))

    def check(self, items: int) -> None:
        """Raise ValueError unless the search kernel can read these arrays safely."""
        starts, columns, weights = self.known
        if [starts.dtype, columns.dtype, weights.dtype] != [np.int64, np.int32, np.float32]:
            raise ValueError("the items' terms have the wrong type")
        if (
            len(starts) != items + 1
            or (np.diff(starts, prepend=0) < 0).any()
            or not starts[-1] == len(columns) == len(weights)
        ):
            raise ValueError("the items' terms do not add up")
        if len(self.idf) != len(self.vocabulary) or ((columns < 0) | (columns >= len(self.vocabulary))).any():
            raise ValueError("a term is not in the vocabulary")
        if not ((weights >= LEAST_WEIGHT).all() and (self.idf > 0).all()):
            raise ValueError("a term has no weight")
        if not all(isinstance(name, str) for name in self.source.text_columns):
            raise ValueError("a text column has no name")
        if self.directions.shape != (self.source.embedding_width, _DIRECTIONS):
            raise ValueError("the directions do not fit the embedding")

    def vectors(self, items: pa.Table) -> SparseRows:
        uses = [self.source.terms(chunk, self.directions) for chunk in _chunks(items)]
        return _weigh(_count(uses, self.vocabulary, len(items)), self.idf)

    def nearest(self, queries: SparseRows, count: int) -> tuple[Ints, Floats]:
        """For each query, the most similar known items and their cosines, best first. A blank is item 0 at 0.

        Candidates come from a query's weightiest terms, within a budget that keeps the time linear.
        """
        size = len(self.known.starts) - 1
        budget = int(np.clip(4e8 / size, 1000, 20_000))
        items = np.zeros((len(queries.starts) - 1, count), np.int32)
        cosines = np.zeros(items.shape, np.float32)
        find_nearest(queries, self.known, self._postings, budget, items, cosines)
        return items, cosines

    def lookalikes(self, count: int) -> tuple[Ints, Floats]:
        """As `nearest`, for each known item among the others."""
        items, cosines = self.nearest(self.known, count + 1)
        itself = items == np.arange(len(items))[:, None]
        cosines[itself] = 0
        others = np.argsort(itself, axis=1, kind="stable")[:, :count]
        return np.take_along_axis(items, others, 1), np.take_along_axis(cosines, others, 1)

    def take(self, rows: Ints) -> Self:
        """With these of the known items, in this order. Row -1 is an item with no content."""
        with_blank = self.known._replace(starts=np.append(self.known.starts, self.known.starts[-1]))
        return replace(
            self, known=take_rows(with_blank, np.where(rows < 0, len(self.known.starts) - 1, rows))
        )

    @cached_property
    def _postings(self) -> SparseRows:
        return SparseRows(*transpose(self.known, len(self.vocabulary)))


def embedding_width(items: pa.Table, column: str) -> int:
    """How many numbers each cell of `column` holds. Every cell that is not blank must agree."""
    lengths = np.concatenate(
        [
            np.bincount(_split(_as_text(chunk[column]), _BETWEEN_NUMBERS)[0], minlength=len(chunk))
            for chunk in _chunks(items)
        ]
    )
    if not lengths.any():
        raise InvalidInput(f"the embedding column {column} is blank")
    width = int(np.bincount(lengths[lengths > 0]).argmax())
    usable = ContentColumns((), column, width).embeddings(items).any(1)
    if len(wrong := np.flatnonzero((lengths > 0) & ~usable)):
        item = items["id"][wrong[0]].as_py()
        raise InvalidInput(
            f"the embedding of item {item!r} in {column} is not {width} numbers, or they are all 0"
        )
    return width


def _chunks(items: pa.Table) -> list[pa.Table]:
    return [items.slice(start, _CHUNK) for start in range(0, max(len(items), 1), _CHUNK)]


def _as_text(column: pa.ChunkedArray) -> pa.Array:
    if pa.types.is_list(column.type):
        column = pc.binary_join(column.cast(pa.list_(pa.string())), " ")
    return column.cast(pa.large_string()).combine_chunks()


def _words(text: pa.Array) -> tuple[Ints, pa.Array]:
    text = pc.utf8_lower(pc.utf8_normalize(pc.utf8_slice_codeunits(text, 0, _MAX_CHARACTERS), "NFKC"))
    text = pc.replace_substring_regex(text, _MARKUP, " ")
    return _split(pc.replace_substring_regex(text, _UNSPACED, r" \1 "), r"[^\pL\pN\pM]+")


def _split(text: pa.Array, separator: str) -> tuple[Ints, pa.Array]:
    lists = pc.split_pattern_regex(text.fill_null(""), separator)
    words = lists.flatten()
    filled = pc.not_equal(words, "")
    return pc.list_parent_indices(lists).filter(filled).to_numpy(), words.filter(filled)


def _count(uses: list[_Uses], vocabulary: pa.Array, size: int) -> SparseRows:
    """How much each item uses each term of the vocabulary, from the uses in each chunk of items."""
    rows = np.concatenate([chunk.rows + number * _CHUNK for number, chunk in enumerate(uses)])
    terms = _numbers(pa.chunked_array([chunk.words for chunk in uses]), vocabulary)
    pairs, pair_of_use = np.unique((rows << 32 | terms)[terms >= 0], return_inverse=True)
    counts = np.bincount(pair_of_use, np.concatenate([chunk.counts for chunk in uses])[terms >= 0])
    return SparseRows(
        np.searchsorted(pairs >> 32, np.arange(size + 1)), pairs.astype(np.int32), counts.astype(np.float32)
    )


def _numbers(words: pa.ChunkedArray, vocabulary: pa.Array) -> Ints:
    """Each word's place in the vocabulary, or -1. The smaller of the two is the one that is hashed."""
    if len(words) < len(vocabulary):
        met = np.flatnonzero(pc.is_in(vocabulary, words))
        return np.asarray(
            np.append(met, -1)[pc.index_in(words, vocabulary.take(met)).fill_null(-1).to_numpy()]
        )
    return np.asarray(pc.index_in(words, vocabulary).fill_null(-1).to_numpy())


def _weigh(counts: SparseRows, idf: Floats) -> SparseRows:
    """TF-IDF rows of length 1, each with its weightiest terms first."""
    rows, weights = row_numbers(counts), np.sqrt(counts.weights) * idf[counts.columns]
    order = np.lexsort((-weights, rows))
    kept = order[np.arange(len(rows)) - counts.starts[rows] < MAX_TERMS]
    rows, weights = rows[kept], weights[kept]
    weights /= np.sqrt(np.bincount(rows, weights**2))[rows]
    return SparseRows(np.searchsorted(rows, np.arange(len(counts.starts))), counts.columns[kept], weights)
