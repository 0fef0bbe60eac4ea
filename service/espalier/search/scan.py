"""The scan for any model: each eligible item's whole SID is scored, in one call."""

from collections.abc import Sequence

import numpy as np
import torch

from espalier.arrays import Floats, Ints
from espalier.index.trie import END
from espalier.search.beam import UNSCORED
from espalier.search.decoder import Decoder
from espalier.search.query import Query, Result


def scan(
    decoder: Decoder, sids: Ints, queries: Sequence[Query], tie_ranks: Ints, device: str
) -> list[Result]:
    """As `beam_search`, for a trie whose items have `sids`. It suits queries that allow few items."""
    eligible = [_eligible(query, len(sids)) for query in queries]
    owners = np.repeat([query.owner for query in queries], list(map(len, eligible)))
    steps = level_scores(decoder, owners, sids[np.concatenate(eligible)], device)
    totals = np.zeros(len(steps), np.float32)
    for step in steps.T:  # In the beam's order, so that both round alike.
        totals += np.minimum(step, 0)
    totals = np.fmax(totals, np.float32(UNSCORED))

    results, ends = [], np.cumsum(list(map(len, eligible)))
    for query, items, scores in zip(queries, eligible, np.split(totals, ends[:-1]), strict=True):
        bonuses = np.zeros(len(items), np.float32)
        for members, bonus in query.bonuses:
            bonuses[members.holds(items)] += bonus
        best = np.lexsort((tie_ranks[items], -(scores + bonuses)))[: query.k]
        finite = [score if score > UNSCORED else None for score in scores[best].tolist()]
        results.append(Result(items[best].tolist(), finite, len(finite) - finite.count(None)))
    return results


def level_scores(decoder: Decoder, owners: Ints, sids: Ints, device: str) -> Floats:
    """float32 [rows, depth]: the log-probability of each code of `sids`, and 0 past a short SID's end."""
    if not len(sids):
        return np.zeros(sids.shape, np.float32)
    whose, codes = (torch.tensor(array, dtype=torch.int64, device=device) for array in (owners, sids))
    steps = [
        (logits if decoder.normalized else logits.log_softmax(1)).gather(1, chosen[:, None].clamp(min=0))
        for logits, chosen in zip(decoder.logits(whose, codes, range(sids.shape[1])), codes.T, strict=True)
    ]
    return torch.cat(steps, 1).masked_fill(codes == END, 0).detach().cpu().numpy()


def _eligible(query: Query, size: int) -> Ints:
    if query.candidates is None:
        items = np.arange(size) if query.mask is None else query.mask.members()
    else:
        items = np.unique(np.fromiter(query.candidates, np.int64))
        items = items[(items >= 0) & (items < size)]
        items = items if query.mask is None else items[query.mask.holds(items)]
    return items[~np.isin(items, list(query.exclude))]
