"""Co-visitation lists: the items that most often follow each item. They join its lookalikes on export."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from espalier.arrays import Floats, Ints
from espalier.jit import inline, kernel
from espalier.models.builtin.items import LOOKALIKES
from espalier.models.builtin.sparse import insert
from espalier.training.events import EventLog
from espalier.training.features import succession, successions

_BACKWARDS = 0.5  # What coming before an item counts for.
_CHANCE = 1.0  # A count that says nothing yet.
_PRIOR_TOTAL = 5.0
_NONE = 0.01  # A count up to this is rounding.


class Covisits(NamedTuple):
    """A count is a co-visited item's lead over the first item that missed the list, or over chance.

    So if an event's own part is taken from it, what is left is what the list would hold without that event.
    Training does that, or the counts would give every answer away.
    """

    items: Ints  # int32 [items, LOOKALIKES]
    counts: Floats  # float32 [items, LOOKALIKES], with 0 for a blank.
    log_totals: Floats  # float32 [items, 1]: of all that followed, on the list or not.

    @classmethod
    def of(cls, events: EventLog) -> Self:
        after = successions(events)
        near = (after + _BACKWARDS * after.T).tocsr()
        items = np.zeros((near.shape[0], LOOKALIKES + 1), np.int32)
        counts = np.zeros(items.shape, np.float32)
        _largest(near.indptr, near.indices, near.data, items, counts)
        leads = (counts[:, :-1] - counts[:, -1:].clip(_CHANCE)).clip(0)
        return cls(items[:, :-1].copy(), leads, np.log(near.sum(1)[:, None] + _PRIOR_TOTAL))


class CovisitWeight(nn.Module):
    """The factor on a co-visited item's odds: a learned power of its count, over one of the total."""

    def __init__(self) -> None:
        super().__init__()
        self.terms = nn.Parameter(torch.tensor([0.0, 1.0, 1.0]))

    def forward(self, counts: Tensor, log_totals: Tensor) -> Tensor:
        scale, up, down = self.terms
        return torch.exp(scale + up * counts.clamp(min=_NONE).log() - down * log_totals) * (counts > _NONE)


@inline
def own_count(orders: Ints, listing: int, listed: int) -> float:
    """What the two events at these positions add to the count of the second's item in the first's list."""
    if listing < listed:
        return succession(orders, listing, listed)
    return _BACKWARDS * succession(orders, listed, listing)


def merge(items: Tensor, likeness: Tensor, sharpness: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's strongest items, with those listed twice added up, and the similarity that says as much."""
    same = items[:, :, None] == items[:, None]
    summed = (same * likeness[:, None]).sum(2) * ~same.tril(-1).any(2)
    strongest, places = summed.topk(LOOKALIKES)
    return items.gather(1, places), torch.where(strongest > 0, 1 + strongest.log() / sharpness, 0)


@kernel
def _largest(starts: Ints, columns: Ints, values: Floats, items: Ints, counts: Floats) -> None:
    for row in range(len(items)):
        for cell in range(starts[row], starts[row + 1]):
            if values[cell] > counts[row, -1]:
                insert(items[row], counts[row], columns[cell], values[cell])
