"""Events for a shop that has none yet: short walks from each item to others with similar content."""

import numpy as np
import pyarrow as pa

from espalier.models.builtin.content import Content
from espalier.models.builtin.items import LOOKALIKES

_STEPS = 4
_WALKS_PER_ITEM, _LEAST_WALKS, _MOST_WALKS = 4, 4000, 100_000
_SHARPNESS = 6.0  # A step's odds grow with the exponential of this times the cosine.


def walks(ids: pa.ChunkedArray, content: Content, seed: int) -> pa.Table:
    """An event table in which each walk is a user. One ends early where it has no lookalike left to visit."""
    rng, (lookalikes, cosines) = np.random.default_rng(seed), content.lookalikes(LOOKALIKES)
    count = int(np.clip(_WALKS_PER_ITEM * len(ids), _LEAST_WALKS, _MOST_WALKS))
    visited = np.resize(rng.permutation(len(ids)), (count, 1))
    for _ in range(_STEPS):
        here = visited[:, -1]
        is_open = (cosines[here] > 0) & (here >= 0)[:, None]
        is_open &= (lookalikes[here][:, :, None] != visited[:, None]).all(2)
        drawn = np.where(is_open, _SHARPNESS * cosines[here] + rng.gumbel(size=is_open.shape), -np.inf)
        visited = np.column_stack([visited, np.where(is_open.any(1), lookalikes[here, drawn.argmax(1)], -1)])
    return pa.table({"user": np.nonzero(visited >= 0)[0], "item": ids.take(visited[visited >= 0])})
