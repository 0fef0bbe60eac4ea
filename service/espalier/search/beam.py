"""One pass of constrained beam search, and what a kernel must supply to run it.

A beam's *score* is the sum of the model's log-probabilities for its codes, each normalised over the
whole vocabulary before any masking. Its *bound* adds the largest bonus that an item below it can have.
Neither rises on the way down, so a beam's bound holds for every item below it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from espalier.arrays import Floats, Ints
from espalier.index.trie import Trie
from espalier.search.constraints import Constraints
from espalier.search.decoder import Decoder
from espalier.search.query import Query

_FLOAT32 = {torch.float32, np.dtype(np.float32)}
UNSCORED = -(2.0**100)
"""Stands in for NaN and -inf. Such a beam ranks last but lives on, so that the page still fills."""


Array = TypeVar("Array", Tensor, np.ndarray)


class Beams(Protocol[Array]):
    """The live prefixes of a batch of queries, one row each. They start as one root per query.

    Their arrays, and the logits that they take, are all torch's or all numpy's.
    """

    owners: Array  # int64 [rows]
    codes: Array  # int64 [rows, depth]: filled as far as the beams have come, and with any forced tail.

    def branch(self, level: int, logits: Array) -> None:
        """Move to each query's best children that have an eligible item below and reach its floor."""

    def follow(self, level: int, logits: Array) -> None:
        """Add the score of each beam's only code at `level`."""


def decode(trie: Trie, decoder: Decoder, beams: Beams[Array]) -> None:
    """Take `beams` from the root to items: a model call per branching level, and one for all the rest."""
    branching = len(trie.levels)
    calls = [range(level, level + 1) for level in range(branching)] + [range(branching, trie.depth)]
    ask: Any = decoder.arrays if isinstance(beams.owners, np.ndarray) else decoder.logits
    for levels in calls:
        rows = beams.owners.shape[0]
        if not rows or not levels:
            return
        logits = iter(ask(beams.owners, beams.codes, levels))
        for level in levels:
            step = beams.branch if level < branching else beams.follow
            # No variable keeps this level's logits, so the next level can reuse their memory, still in cache.
            step(level, _checked(next(logits), rows, trie.vocab_sizes[level]))


def _checked(logits: Any, rows: int, vocab_size: int) -> Any:
    shape = logits.shape
    if len(shape) != 2 or shape[0] != rows or shape[1] < vocab_size or logits.dtype not in _FLOAT32:
        raise ValueError(
            f"the decoder gave {logits.dtype} logits of shape {list(shape)}; "
            f"the trie needs float32 [{rows}, {vocab_size} or more]"
        )
    return logits


class Pass(NamedTuple):
    """How far to search for each query."""

    widths: Ints  # int64 [queries]: beams kept per level. A query with 0 sits this pass out.
    floors: Floats  # float32 [queries]: a prefix whose bound is lower is of no interest.


class Found(NamedTuple):
    """The items that a pass reached, each query's in turn."""

    offsets: Ints  # int64 [queries + 1]
    items: Ints  # int64
    scores: Floats  # float32
    bounds: Floats  # float32: for an item, exactly its score plus its bonuses.
    pruned: Floats  # float32 [queries]: the best bound that reached the floor but found no room, or -inf.


class Kernel(ABC):
    """Runs passes over one trie on one device."""

    def __init__(self, trie: Trie) -> None:
        self.trie = trie

    @abstractmethod
    def run(self, decoder: Decoder, queries: Sequence[Query], constraints: Constraints, reach: Pass) -> Found:
        """One pass for `queries`, which `constraints` holds in packed form."""
