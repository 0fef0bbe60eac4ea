"""Cheaper later passes for a kernel that computes every row of a beam, whether or not it is filled.

A later pass opens only the prefixes that the k-th item does not beat, and they seldom fill it. So it is
first tried at the width that it is likely to need. Only a query which that leaves unproved gets all of it.
"""

from collections.abc import Sequence

import numpy as np

from espalier.arrays import Bools, Floats, Ints
from espalier.search.beam import UNSCORED, Found, Kernel, Pass
from espalier.search.constraints import Constraints
from espalier.search.decoder import Decoder
from espalier.search.query import Query

# Probabilities fall about as 1 / rank, so if the best pruned prefix is n times as likely as the k-th item,
# about n beams' worth of prefixes beat that item. A guess that is too low costs a pass, hence the margin.
_MARGIN = 1.5


class Narrowing(Kernel):
    """For one call of `beam_search`, since each pass is guessed from the one before."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel.trie)
        self._kernel = kernel
        self._last: tuple[Ints, Floats] | None = None  # Its widths, and the best bounds that it pruned.

    def run(self, decoder: Decoder, queries: Sequence[Query], constraints: Constraints, reach: Pass) -> Found:
        widths = reach.widths if self._last is None else _guess(*self._last, reach, queries, constraints)
        found = self._kernel.run(decoder, queries, constraints, reach._replace(widths=widths))
        if (again := widths < reach.widths).any() and (again := again & ~_is_proved(found, queries)).any():
            full = reach._replace(widths=reach.widths * again)
            found = _replaced(found, self._kernel.run(decoder, queries, constraints, full), again)
        self._last = reach.widths, found.pruned
        return found


def _guess(
    last: Ints, pruned: Floats, reach: Pass, queries: Sequence[Query], constraints: Constraints
) -> Ints:
    """Powers of two, as the graphs' widths are."""
    with np.errstate(all="ignore"):  # With no floor yet, or nothing pruned, there is no guess.
        likely = last * np.maximum(_MARGIN * np.exp(pruned - reach.floors.astype(float)), 2)
    # Each kept prefix has an eligible item of its own below it.
    sizes = {mask: np.inf if mask is None else len(mask) for mask in {query.mask for query in queries}}
    eligible = np.where(constraints.only, np.diff(constraints.offsets), [sizes[one.mask] for one in queries])
    likely = np.maximum(np.fmin(likely, eligible), 1)
    return np.asarray(np.minimum(2 ** np.ceil(np.log2(likely)), reach.widths), np.int64)


def _is_proved(found: Found, queries: Sequence[Query]) -> Bools:
    """Whether k items beat all that was pruned, or nothing was, so that a wider pass has nothing to add."""
    numbers = np.repeat(np.arange(len(queries)), np.diff(found.offsets))
    sure = numbers[found.bounds > np.maximum(found.pruned, UNSCORED)[numbers]]
    enough = np.bincount(sure, minlength=len(queries)) >= [query.k for query in queries]
    return np.asarray(enough | (found.pruned == -np.inf))


def _replaced(old: Found, new: Found, chosen: Bools) -> Found:
    """What `new` has for the `chosen` queries, and `old` for the others."""
    counts = np.where(chosen, np.diff(new.offsets), np.diff(old.offsets))
    starts = np.where(chosen, len(old.items) + new.offsets[:-1], old.offsets[:-1])
    offsets = np.append(0, counts.cumsum())
    rows = np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])
    items, scores, bounds = (np.concatenate(pair)[rows] for pair in zip(old[1:4], new[1:4], strict=True))
    return Found(offsets, items, scores, bounds, np.where(chosen, new.pruned, old.pruned))
