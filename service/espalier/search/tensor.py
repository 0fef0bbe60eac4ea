"""STATIC's step in plain torch, for any device: the reference that faster kernels are checked against.

Every beam gathers as many edges as its level's largest fan-out, and masks the padding. Shapes depend
only on the trie and the batch, and nothing is read back before the end, so a pass can be compiled.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from espalier.arrays import Ints
from espalier.index.trie import END, Trie
from espalier.search.beam import UNSCORED, Found, Kernel, Pass, decode
from espalier.search.constraints import Constraints
from espalier.search.decoder import Decoder
from espalier.search.mask_pool import MaskPool, count_members
from espalier.search.query import Query

_NONE = -torch.inf  # The score of a row that holds no beam.
_MOST_CELLS = 1 << 25  # Children in one step, over all of its queries.


class TensorLevel(NamedTuple):
    """A `Level` on a device."""

    offsets: Tensor
    codes: Tensor
    starts: Tensor
    dense: Tensor


class TensorBatch(NamedTuple):
    """`Constraints` and a `Pass` on a device, padded to rectangles."""

    owners: Tensor  # int64 [queries]
    widths: Tensor  # int64 [queries]
    floors: Tensor  # float32 [queries]
    masks: Tensor  # int64 [queries]: rows of the mask pool.
    listed: Tensor  # int64 [queries, most listed], padded with the number of items.
    only: Tensor  # bool [queries]
    bonus_masks: Tensor  # int64 [queries, rules]: rows of the mask pool.
    bonuses: Tensor  # float32 [queries, rules], padded with 0.


class TensorKernel(Kernel):
    def __init__(self, trie: Trie, device: str = "cpu") -> None:
        super().__init__(trie)
        self.device = device
        self.levels = [TensorLevel(*map(self._upload, level)) for level in trie.levels]
        self.tails = self._upload(trie.tails)
        self.pool = MaskPool(trie.size, device)

    def run(self, decoder: Decoder, queries: Sequence[Query], constraints: Constraints, reach: Pass) -> Found:
        reached = [np.empty((3, 0))] * len(queries)
        pruned = np.full(len(queries), -np.inf, np.float32)
        for group in self._groups(reach.widths):
            batch = self.batch(group, queries, constraints, reach)
            plain = all(_unconstrained(queries[number]) for number in group)
            beams = TensorBeams(self, batch, int(reach.widths[group].max()), decoder.normalized, plain)
            decode(self.trie, decoder, beams)
            pruned[group] = beams.pruned.cpu().numpy()
            rows = torch.stack([beams.nodes.double(), beams.scores.double(), beams.bounds.double()], 1)
            for number, columns in zip(group, rows.cpu().numpy(), strict=True):
                reached[number] = columns[:, columns[1] > _NONE]
        items, scores, bounds = np.concatenate(reached, axis=1)
        offsets = np.cumsum([0, *(columns.shape[1] for columns in reached)])
        return Found(
            offsets, items.astype(np.int64), scores.astype(np.float32), bounds.astype(np.float32), pruned
        )

    def _groups(self, widths: Ints) -> list[Ints]:
        """Queries of like width, since all in a group are padded to its widest."""
        buckets = np.ceil(np.log2(widths, where=widths > 0, out=np.full(len(widths), -1.0))).astype(int)
        groups: list[Ints] = []
        for bucket in np.unique(buckets[widths > 0]):
            members = np.flatnonzero(buckets == bucket)
            most = max(1, _MOST_CELLS // (2 ** int(bucket) * max(*self.trie.fanouts, *self.trie.vocab_sizes)))
            groups += [members[start : start + most] for start in range(0, len(members), most)]
        return groups

    def batch(
        self, group: Ints, queries: Sequence[Query], constraints: Constraints, reach: Pass
    ) -> TensorBatch:
        lengths = np.diff(constraints.offsets)[group]
        listed = np.full((len(group), max(1, lengths.max())), self.trie.size)
        bitmaps = []
        rules = constraints.bonuses.shape[1]
        for row, number in enumerate(group):
            listed[row, : lengths[row]] = constraints.listed[constraints.offsets[number] :][: lengths[row]]
            boosted = [members for members, _ in queries[number].bonuses]
            bitmaps += [queries[number].mask, *boosted, *[None] * (rules - len(boosted))]
        pool_rows = np.reshape(self.pool.rows(bitmaps), (len(group), 1 + rules))
        columns = (
            constraints.owners[group],
            reach.widths[group],
            reach.floors[group],
            pool_rows[:, 0],
            listed,
            constraints.only[group] > 0,
            pool_rows[:, 1:],
            constraints.bonuses[group],
        )
        return TensorBatch(*map(self._upload, columns))

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.device)


def _unconstrained(query: Query) -> bool:
    return query.mask is None and query.candidates is None and not len(query.exclude) and not query.bonuses


class TensorBeams:
    """`nodes`, `scores` and `bounds` are [queries, beams]. An empty row sits on node 0 with a score of -inf.

    With `plain`, no query has a constraint or a bonus, and the step is STATIC's own.
    """

    def __init__(
        self, kernel: TensorKernel, batch: TensorBatch, width: int, normalized: bool, plain: bool = False
    ) -> None:
        self._kernel, self._batch, self._width = kernel, batch, width
        self._normalized, self._plain = normalized, plain
        queries = len(batch.owners)
        self.owners = batch.owners
        self.codes = batch.owners.new_zeros(queries, kernel.trie.depth)
        self.nodes = batch.owners.new_zeros(queries, 1)
        self.scores = self.bounds = batch.floors.new_zeros(queries, 1)
        self.pruned = batch.floors.new_full((queries,), _NONE)

    def branch(self, level: int, logits: Tensor) -> None:
        batch, edges = self._batch, self._kernel.levels[level]
        on_items = level == len(self._kernel.levels) - 1
        nodes, exists, steps = self._children(level, self._log_softmax(logits))
        fanout = nodes.shape[2]
        exists = (exists & (self.scores > _NONE)[..., None]).flatten(1)
        nodes = nodes.flatten(1)
        scores = bounds = _add(self.scores[..., None], steps).flatten(1)
        if not self._plain:
            nodes = nodes.clamp(min=0)
            low, high = (nodes, nodes + 1) if on_items else (edges.starts[nodes], edges.starts[nodes + 1])
            exists = exists & self._live(low.long(), high.long())
            bounds = scores + self._bonus(low.long(), high.long())
        bounds = torch.where(exists, bounds, _NONE)

        # One more than the beam, to learn the best that is pruned. Items that share a SID tie, so
        # their level takes a stable sort, which keeps the first of them.
        take = min(self._width + 1, bounds.shape[1])
        bounds, picks = bounds.sort(stable=True, descending=True) if on_items else bounds.topk(take)
        bounds = torch.where(bounds[:, :take] >= batch.floors[:, None], bounds[:, :take], _NONE)
        fits = torch.arange(take, device=bounds.device) < batch.widths[:, None]
        self.pruned = torch.maximum(self.pruned, torch.where(fits, _NONE, bounds).amax(1))

        width = min(self._width, take, len(edges.codes))
        picks, self.bounds = picks[:, :width], torch.where(fits, bounds, _NONE)[:, :width]
        kept = self.bounds > _NONE
        self.nodes = torch.where(kept, nodes.gather(1, picks), 0).long()
        self.scores = torch.where(kept, scores.gather(1, picks), _NONE)

        # An empty row repeats the codes of the first, which spares a model that caches by prefix.
        parents = torch.where(kept, picks // fanout, 0)
        codes = self.codes.view(len(picks), -1, self.codes.shape[1])
        codes = codes.gather(1, parents[..., None].expand(-1, -1, codes.shape[2]))
        codes[..., level] = edges.codes[self.nodes]
        if on_items:
            codes[..., level + 1 :] = self._kernel.tails[self.nodes]
        self.codes = torch.where(kept[..., None], codes, codes[:, :1]).flatten(0, 1)
        self.owners = batch.owners[:, None].expand(-1, width).flatten()

    def follow(self, level: int, logits: Tensor) -> None:
        steps = _gather(self._log_softmax(logits), self.codes[:, level].view(*self.nodes.shape, 1))[..., 0]
        kept = self.scores > _NONE
        self.scores = torch.where(kept, _add(self.scores, steps), _NONE)
        self.bounds = torch.where(kept, _add(self.bounds, steps), _NONE)

    def _log_softmax(self, logits: Tensor) -> Tensor:
        """[queries, beams, vocabulary], normalised before anything is masked."""
        logits = logits.detach().reshape(*self.nodes.shape, -1)
        return logits.clamp(max=0) if self._normalized else logits.log_softmax(-1)

    def _children(self, level: int, log_probs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each beam's slots [queries, beams, fan-out]: the node, whether it exists, and its step."""
        edges = self._kernel.levels[level]
        if len(edges.dense):
            nodes = torch.nn.functional.embedding(self.nodes, edges.dense)
            return nodes, nodes >= 0, log_probs[..., : nodes.shape[2]]
        slots = torch.arange(self._kernel.trie.fanouts[level], device=log_probs.device)
        nodes = edges.offsets[self.nodes][..., None] + slots
        exists = nodes < edges.offsets[self.nodes + 1][..., None]
        nodes = nodes.clamp(max=len(edges.codes) - 1)
        return nodes, exists, _gather(log_probs, edges.codes[nodes].long())

    def _live(self, low: Tensor, high: Tensor) -> Tensor:
        batch = self._batch
        allowed = count_members(self._kernel.pool.words, batch.masks, low, high)
        listed = torch.searchsorted(batch.listed, high) - torch.searchsorted(batch.listed, low)
        return torch.where(batch.only[:, None], listed > 0, allowed > listed)

    def _bonus(self, low: Tensor, high: Tensor) -> Tensor:
        """The most that an item in each range can gain: a gain if any has it, a loss if all do."""
        total = torch.zeros_like(low, dtype=torch.float32)
        for masks, bonus in zip(self._batch.bonus_masks.T, self._batch.bonuses.T[..., None], strict=True):
            members = count_members(self._kernel.pool.words, masks, low, high)
            total += torch.where(torch.where(bonus > 0, members > 0, members == high - low), bonus, 0)
        return total


def _gather(log_probs: Tensor, codes: Tensor) -> Tensor:
    return torch.where(codes == END, 0, log_probs.gather(2, codes.clamp(min=0)))


def _add(scores: Tensor, steps: Tensor) -> Tensor:
    return (scores + steps).nan_to_num(UNSCORED).clamp(min=UNSCORED)
