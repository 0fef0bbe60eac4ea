"""Items that arrive after training: where they sit, and how a history points to them.

Each history item has a fixed allowance for new lookalikes, and what they leave of it goes to a SID that no
item has. So a new item never changes the score of a known one.
"""

from collections.abc import Set
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch

from espalier.arrays import Bools, Floats, Ints, frozen, spread
from espalier.errors import Damaged
from espalier.models.base import Placement
from espalier.models.builtin.content import MAX_TERMS, Content
from espalier.models.builtin.items import LOOKALIKES, SPARE_SHARES, KnownItems
from espalier.models.builtin.network import Network
from espalier.models.builtin.sparse import LEAST_WEIGHT, SparseRows

_NEW_LOOKALIKES = 8  # New items that one history item points to.
LIST_LENGTH = _NEW_LOOKALIKES + 1  # Those, and the free SID.
_ALLOWANCE = 0.5  # Their likeness in all, where an identical item has 1.

# What a row of `BuiltinPlacement.vectors` holds, bit for bit: a new item's nearest known items and its terms.
_PROFILE = np.dtype(
    [
        ("neighbours", np.int32, LOOKALIKES),
        ("cosines", np.float32, LOOKALIKES),
        ("terms", np.int32, MAX_TERMS),
        ("weights", np.float32, MAX_TERMS),
    ]
)
PROFILE_WIDTH = _PROFILE.itemsize // 4


@dataclass(frozen=True, eq=False)
class BuiltinPlacement(Placement):
    """Adds how each row is read in a history."""

    inputs: Ints  # int32 [rows]: i >= 0 is the known item i, -1 is nothing, and i <= -2 is vectors[-2 - i].
    vectors: Floats  # float32 [new items, PROFILE_WIDTH]

    def take(self, rows: Ints) -> Self:
        """The placement of `rows`, holding only the vectors that they use."""
        inputs = self.inputs[rows]
        new = inputs <= -2
        vectors = self.vectors[-2 - inputs[new]]
        inputs[new] = -2 - np.arange(len(vectors))
        return replace(super().take(rows), inputs=inputs, vectors=vectors)

    def extend(self, other: Self) -> Self:
        shifted = np.where(other.inputs <= -2, other.inputs - len(self.vectors), other.inputs)
        inputs, vectors = (
            np.concatenate([self.inputs, shifted]),
            np.concatenate([self.vectors, other.vectors]),
        )
        return replace(super().extend(other), inputs=inputs, vectors=vectors)

    def spread(self, at: Bools) -> Self:
        return replace(super().spread(at), inputs=spread(self.inputs, at))

    def nearest(self, rows: Ints) -> tuple[Ints, Floats]:
        """For new items: the most similar known item and the cosine with it, or -1 and 0."""
        nearest, cosines = np.full(len(rows), -1), np.zeros(len(rows), np.float32)
        if (alike := self.inputs[rows] <= -2).any():
            profiles = self.profiles(rows[alike])
            nearest[alike], cosines[alike] = profiles["neighbours"][:, 0], profiles["cosines"][:, 0]
        return nearest, cosines

    def profiles(self, rows: Ints) -> np.ndarray:
        """For new items that are like a known one."""
        return self.vectors[-2 - self.inputs[rows]].view(_PROFILE)[:, 0]

    def check(self, known: int, vocabulary: int) -> None:
        """A placement is stored apart from its model, and kernels follow its indexes unchecked."""
        inputs = self.inputs
        if len(inputs) != len(self.sids) or self.vectors.shape[1] != PROFILE_WIDTH:
            raise Damaged("the index's placement was not made by this model")
        profiles = np.ascontiguousarray(self.vectors).view(_PROFILE)[:, 0]
        neighbours, terms, weights = profiles["neighbours"], profiles["terms"], profiles["weights"]
        if not (
            ((inputs >= -1 - len(profiles)) & (inputs < known)).all()
            and ((neighbours >= 0) & (neighbours < known)).all()
            and ((terms >= 0) & (terms < vocabulary)).all()
            and ((weights == 0) | (weights >= LEAST_WEIGHT)).all()
        ):
            raise Damaged("the index's placement refers to an item or a term that the model lacks")


class Links(NamedTuple):
    """What each row of a placement means in a history."""

    items: Ints  # int32 [rows]: the known item that it is read as, or -1.
    sids: Ints  # int32 [rows, depth]: its own SID, for a repeat.
    lists: Ints  # int32 [rows]: its list of new lookalikes. List 0 is empty.
    list_sids: Ints  # int32 [lists, LIST_LENGTH, depth]
    list_likeness: Floats  # float32 [lists, LIST_LENGTH]: each row sums to the allowance.


def profile(content: Content, terms: SparseRows) -> tuple[Floats, Ints]:
    """New items' profiles, and their nearest known items. -1 means nothing similar."""
    profiles = np.zeros(len(terms.starts) - 1, _PROFILE)
    neighbours, cosines = profiles["neighbours"], profiles["cosines"] = content.nearest(terms, LOOKALIKES)
    filled = np.arange(MAX_TERMS) < np.diff(terms.starts)[:, None]
    profiles["terms"][filled], profiles["weights"][filled] = terms.columns, terms.weights
    nearest = np.where(cosines[:, 0] > 0, neighbours[:, 0], -1)
    return profiles.view(np.float32).reshape(-1, PROFILE_WIDTH), nearest


def terms_of(profiles: np.ndarray) -> SparseRows:
    filled = profiles["weights"] > 0
    starts = np.append(0, filled.sum(1).cumsum())
    return SparseRows(starts, profiles["terms"][filled], profiles["weights"][filled])


def used_spares(known: KnownItems, sids: Ints) -> set[bytes]:
    return {sid.tobytes() for sid in sids[sids[:, -1] >= known.stride].astype(np.int32)}


def spare_sids(known: KnownItems, nearest: Ints, taken: Set[bytes]) -> Ints:
    """The first spare SID of each of these known items that is not taken, or else its last."""
    sids = np.where(nearest[:, None] < 0, known.free_sid, known.sids[nearest])
    used = set[bytes]()
    for sid in sids:
        for _ in SPARE_SHARES:
            sid[-1] += known.stride
            if sid.tobytes() not in used and sid.tobytes() not in taken:
                break
        used.add(sid.tobytes())
    return sids


def link(placement: BuiltinPlacement, known: KnownItems, content: Content, network: Network) -> Links:
    new = np.flatnonzero(placement.inputs <= -2)
    profiles = placement.profiles(new)
    items = placement.inputs.astype(np.int32)
    items[new] = profiles["neighbours"][:, 0]

    # Sources are numbered with known items first, then new ones.
    sources, targets, cosines = _pairs(profiles, content, len(known.sids))
    order = np.lexsort((-cosines, sources))
    listed, firsts, lists = np.unique(sources[order], return_index=True, return_inverse=True)
    ranks = np.arange(len(order)) - firsts[lists]
    kept = ranks < _NEW_LOOKALIKES
    cells = 1 + lists[kept], ranks[kept]

    list_sids = np.tile(known.free_sid, (1 + len(listed), LIST_LENGTH, 1))
    list_sids[cells] = placement.sids[new[targets[order[kept]]]]
    list_likeness = np.zeros(list_sids.shape[:2], np.float32)
    list_likeness[cells] = network.likeness(torch.from_numpy(cosines[order[kept]])).numpy()
    list_likeness *= _ALLOWANCE / list_likeness.sum(1, keepdims=True).clip(_ALLOWANCE)
    list_likeness[:, -1] = (_ALLOWANCE - list_likeness.sum(1)).clip(0)

    list_of_source = np.zeros(len(known.sids) + len(new), np.int32)
    list_of_source[listed] = 1 + np.arange(len(listed))
    list_of_row = list_of_source[items]
    list_of_row[new] = list_of_source[len(known.sids) :]
    return Links(items, frozen(placement.sids), list_of_row, list_sids, list_likeness)


def _pairs(profiles: np.ndarray, content: Content, known: int) -> tuple[Ints, Ints, Floats]:
    """(item, new item, cosine) for each new item with its nearest known items, and its nearest new ones."""
    if not len(profiles):
        return np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.float32)
    others, their_cosines = replace(content, known=terms_of(profiles)).lookalikes(_NEW_LOOKALIKES)
    own = np.arange(len(profiles))
    sources = np.concatenate([profiles["neighbours"].ravel(), known + own.repeat(_NEW_LOOKALIKES)])
    targets = np.concatenate([own.repeat(LOOKALIKES), others.ravel()])
    cosines = np.concatenate([profiles["cosines"].ravel(), their_cosines.ravel()])
    return sources[cosines > 0], targets[cosines > 0], cosines[cosines > 0]
