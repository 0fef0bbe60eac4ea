"""Other ways to run one beam search. Each maker returns a function that gives SIDs [batch, beam, depth]."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from benchmarks.shapes import BATCH, BEAM, dict_trie
from espalier.search.decoder import Decoder

Search = Callable[[], object]
_OWNER_STEP = 97  # Sets the histories of a batch apart.


class TableModel(Decoder):
    """The model of every contender: a row of logits looked up by the last code and the history."""

    def __init__(self, vocab_size: int) -> None:
        rows = vocab_size + _OWNER_STEP * BATCH
        self.table = 2 * torch.randn(rows, vocab_size, generator=torch.Generator().manual_seed(0))

    def logits(self, owners: Tensor, codes: Tensor, levels: range) -> Iterator[Tensor]:
        first = owners * _OWNER_STEP
        for level in levels:
            yield self.table.index_select(0, first + codes[:, level - 1] if level else first)


def with_dict_trie(sids: np.ndarray, model: TableModel) -> Search:
    """The usual way: nested dicts say which codes are legal, and torch scores all beams at once."""
    root = dict_trie(sids)

    def one(owner: int) -> Tensor:
        nodes, scores = [root], torch.zeros(1)
        codes = torch.empty(1, 0, dtype=torch.int64)
        for level in range(sids.shape[1]):
            (logits,) = model.logits(torch.full((len(nodes),), owner), codes, range(level, level + 1))
            parents = torch.from_numpy(np.repeat(np.arange(len(nodes)), [len(node) for node in nodes]))
            legal = torch.from_numpy(np.fromiter((code for node in nodes for code in node), np.int64))
            children = scores[parents] + logits.log_softmax(1)[parents, legal]
            scores, best = children.topk(min(BEAM, len(children)))
            parents, legal = parents[best], legal[best]
            nodes = [
                nodes[parent][code] for parent, code in zip(parents.tolist(), legal.tolist(), strict=True)
            ]
            codes = torch.cat([codes[parents], legal[:, None]], 1)
        return codes

    return lambda: [one(owner) for owner in range(BATCH)]


def with_authors_torch(index: tuple, depth: int, model: TableModel, compiled: bool) -> Search:
    from static_decoding.decoding_pt import sparse_transition_torch

    packed, indptr, branches, *dense = index
    tensors = [torch.from_numpy(array) for array in (packed, indptr, *dense)]
    firsts = {rows: torch.from_numpy(first) for rows, first in _first_rows().items()}

    def look_up(last: Tensor) -> Tensor:
        return model.table.index_select(0, firsts[len(last)] + last[:, 0])[:, None]

    search = torch.compile(sparse_transition_torch, dynamic=False) if compiled else sparse_transition_torch
    shape = (BATCH, BEAM, BEAM, 0, depth, model.table.shape[1], tuple(map(int, branches)))
    return lambda: search(look_up, *shape, *tensors, torch.device("cpu"))


def with_authors_jax(index: tuple, depth: int, model: TableModel) -> Search:
    import jax
    from static_decoding.decoding_jax import sparse_transition_jax

    packed, indptr, branches, *dense = index
    arrays = [jax.numpy.asarray(array) for array in (packed, indptr, *dense)]
    table, firsts, key = jax.numpy.asarray(model.table.numpy()), _first_rows(), jax.random.PRNGKey(0)

    def look_up(last: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        return table[firsts[len(last)] + last[:, 0]][:, None], key

    shape = (BATCH, BEAM, BEAM, 0, depth, table.shape[1], tuple(map(int, branches)))
    return lambda: sparse_transition_jax(look_up, key, *shape, *arrays).block_until_ready()


def _first_rows() -> dict[int, np.ndarray]:
    """The authors' model is not told whose beams it scores, but the number of rows gives that away."""
    return {BATCH * beams: np.arange(BATCH).repeat(beams) * _OWNER_STEP for beams in (1, BEAM)}
