"""The items that are like some anchors, or that go with them, as rows of one placement's catalog."""

import copy
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from espalier.arrays import Floats, Ints
from espalier.errors import InvalidInput
from espalier.models.base import Related
from espalier.models.builtin.arrivals import BuiltinPlacement, terms_of
from espalier.models.builtin.content import Content
from espalier.models.builtin.items import LOOKALIKES, KnownItems
from espalier.models.builtin.sparse import SparseRows, row_numbers, take_rows

_ALIKE = 100  # The nearest items that the anchors list between them. Each lists at least LOOKALIKES.
# An anchor with no companions has its lookalikes, at this share of their likeness.
_LOOKALIKE_WEIGHT = 0.1
# An anchor that the others speak for repeats them. At this weight from them, its own count 1 / sqrt(2).
_REDUNDANT = 0.3


class _Part(NamedTuple):
    """A placement, or the newcomers beside it. Its new items are searched apart from the known ones."""

    placement: BuiltinPlacement
    new_rows: Ints  # int64: the catalog's rows for the items of `new`.
    new: Content

    @classmethod
    def of(cls, placement: BuiltinPlacement, rows: Ints, content: Content) -> Self:
        places = np.flatnonzero(placement.inputs <= -2)
        new = replace(content, known=terms_of(placement.profiles(places)))
        _prepare(new)
        # A copy, since the model keeps this for as long as the placement itself lives.
        return cls(replace(placement), rows[places], new)


class BuiltinRelated(Related):
    def __init__(
        self, known: KnownItems, content: Content, sharpness: float, placement: BuiltinPlacement
    ) -> None:
        self._known, self._content, self._sharpness = known, content, sharpness
        _prepare(content)
        self._parts = [_Part.of(placement, np.arange(len(placement.inputs)), content)]
        self._rows = np.full(len(known.ids), -1, np.int32)  # Of each known item, if the placement has it.
        self._rows[placement.inputs[placement.inputs >= 0]] = np.flatnonzero(placement.inputs >= 0)
        self._newcomers: Ints = np.zeros(0, np.int64)

    def admitting(self, rows: Ints, placed: BuiltinPlacement) -> Self:
        """With these newcomers too. Their `rows` are ascending, and after the placement's."""
        other = copy.copy(self)
        other._parts, other._newcomers = [self._parts[0], _Part.of(placed, rows, self._content)], rows
        return other

    def similar(self, anchors: Ints) -> tuple[Ints, Floats]:
        """The mean cosine with the anchors' content, for the items that are among the nearest to one."""
        if not len(self._content.vocabulary):
            raise InvalidInput(
                "similar compares items' content, and this model has none. "
                "Train it with --items that have text or an embedding"
            )
        items, profiles = self._read(anchors)
        old, new = take_rows(self._content.known, items), terms_of(profiles)
        queries = SparseRows(
            np.append(old.starts, old.starts[-1] + new.starts[1:]),
            np.append(old.columns, new.columns),
            np.append(old.weights, new.weights),
        )
        if not len(queries.columns):
            return np.zeros(0, np.int64), np.zeros(0)
        described = int(np.count_nonzero(np.diff(queries.starts)))
        terms, weights = _sums(queries.columns, self._evened(queries) / described)

        def nearest(content: Content) -> tuple[Ints, Floats]:
            found, cosines = content.nearest(queries, max(LOOKALIKES, _ALIKE // described))
            found = np.unique(found[cosines > 0])
            theirs = take_rows(content.known, found)
            at = terms.searchsorted(theirs.columns).clip(max=len(terms) - 1)
            products = self._evened(theirs) * weights[at] * (terms[at] == theirs.columns)
            return found, np.add.reduceat(products, theirs.starts[:-1])

        lists = [self._in_catalog(*nearest(self._content))]
        for part in self._parts:
            if len(part.new_rows):
                found, cosines = nearest(part.new)
                lists.append((part.new_rows[found], cosines))
        return np.concatenate([rows for rows, _ in lists]), np.concatenate([each for _, each in lists])

    def together(self, anchors: Ints) -> tuple[Ints, Floats]:
        """The sum of the weights that the anchors give to each of their companions, and its base."""
        known, companions = self._known, self._known.companions
        items, profiles = self._read(anchors)
        has_some = companions.counts(items) > 0
        sources, shares = items[has_some], np.ones(np.count_nonzero(has_some))
        own = len(sources)
        found: list[Ints] = []
        weights: list[Floats] = []
        if len(profiles) or not has_some.all():
            alike = np.vstack([known.lookalikes[items[~has_some]], profiles["neighbours"]])
            cosines = np.vstack([known.similarity[items[~has_some]], profiles["cosines"]]).astype(np.float64)
            found.append(alike.ravel())
            weights.append(
                (_LOOKALIKE_WEIGHT * np.exp(self._sharpness * (cosines - 1)) * (cosines != 0)).ravel()
            )
            # Such an anchor also borrows the companions of its nearest lookalike that has any.
            cosines = cosines.clip(0, 1) * (companions.counts(alike) > 0)
            lends = np.flatnonzero(cosines.any(1))
            cells = lends, cosines[lends].argmax(1)
            sources, shares = np.append(sources, alike[cells]), np.append(shares, cosines[cells])
        theirs = take_rows(SparseRows(companions.starts, companions.items, companions.weights), sources)
        lengths = np.diff(theirs.starts)
        if own > 1:
            firsts = slice(theirs.starts[own])
            shares[:own] /= np.sqrt(
                1 + _given(sources[:own], theirs.columns[firsts], theirs.weights[firsts]) / _REDUNDANT
            )
        found.append(theirs.columns)
        weights.append(theirs.weights * shares.repeat(lengths))
        items, sums = _sums(np.concatenate(found), np.concatenate(weights))
        items, sums = items[sums > 0], sums[sums > 0]
        return self._in_catalog(items, sums + companions.bases[items] if len(companions.bases) else sums)

    def _evened(self, rows: SparseRows) -> Floats:
        """The weights of unit rows in which a term's rarity counts only by its root.

        The rarest words name a brand or a range, whose other items are complements. Others name a kind.
        """
        weights = rows.weights / np.sqrt(self._content.idf[rows.columns], dtype=np.float64)
        numbers = row_numbers(rows)
        return np.asarray(weights / np.sqrt(np.bincount(numbers, weights**2))[numbers])

    def _read(self, anchors: Ints) -> tuple[Ints, np.ndarray]:
        """The known items among `anchors`, and the profiles of the new ones that have any."""
        is_later = anchors >= len(self._parts[0].placement.inputs)
        places = anchors[~is_later], self._newcomers.searchsorted(anchors[is_later])
        items, profiles = [], []
        for part, at in zip(self._parts, places, strict=False):
            inputs = part.placement.inputs[at]
            items.append(inputs[inputs >= 0])
            profiles.append(part.placement.profiles(at[inputs <= -2]))
        return np.concatenate(items), profiles[0] if len(profiles) == 1 else np.concatenate(profiles)

    def _in_catalog(self, items: Ints, values: Floats) -> tuple[Ints, Floats]:
        """From ascending known items to rows. A known item may have come as a newcomer, or be absent."""
        rows = self._rows[items].astype(np.int64)
        if len(self._newcomers) and (rows < 0).any():
            inputs = self._parts[1].placement.inputs
            back = np.isin(inputs, items[rows < 0])
            rows[items.searchsorted(inputs[back])] = self._newcomers[back]
        return rows[rows >= 0], values[rows >= 0]


def _prepare(content: Content) -> None:
    """Its first search builds an index of its terms, which no request should wait for."""
    if len(content.known.columns):
        content.nearest(take_rows(content.known, np.zeros(1, np.int64)), 1)


def _given(items: Ints, keys: Ints, values: Floats) -> Floats:
    """For each of `items`, the sum of the values that have it as their key, or 0 if that is more."""
    distinct, sums = _sums(keys, values)
    at = distinct.searchsorted(items)
    return np.asarray(np.append(sums, 0)[at].clip(0) * (np.append(distinct, -1)[at] == items))


def _sums(keys: Ints, values: Floats) -> tuple[Ints, Floats]:
    """The distinct keys, ascending, and the sum of each one's values."""
    if keys.max(initial=0) < 8 * len(keys):  # Then counting is faster than sorting.
        sums = np.asarray(np.bincount(keys, values), np.float64)
        return np.flatnonzero(sums), sums[sums != 0]
    distinct, places = np.unique(keys, return_inverse=True)
    return distinct, np.asarray(np.bincount(places, values, len(distinct)), np.float64)
