"""The search's view of a checkpoint: prefixes become nodes of a forest, and each node is computed once."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from espalier.arrays import Floats, Ints
from espalier.models.heads.dense import Head, OutputLayer, Partition
from espalier.models.hf.attention import Packing, with_room
from espalier.models.hf.batches import Batch, Step
from espalier.models.hf.layout import Layout
from espalier.search.decoder import Decoder

_TOKENS_AT_ONCE = 512  # Bounds the memory of one forward pass, however wide the beams.


class ForestDecoder(Decoder):
    """Node i of the first few is request i's prompt. Any other node is one token after its parent."""

    normalized = True

    def __init__(
        self, batch: Batch, layout: Layout, levels: Sequence[OutputLayer], head: Head, exact: Sequence[bool]
    ) -> None:
        """`levels` holds the output rows of each level's codes."""
        self._batch, self._layout, self._levels, self._head = batch, layout, levels, head
        self.counts: Counter[str] = Counter()
        self._exact = exact
        self._trails: dict[tuple[int, ...], tuple[int, ...]] = {}  # What `_trail` has given.
        self._owners = list(range(len(exact)))
        self._tokens = [-1] * len(exact)
        self._paths: list[tuple[int, ...]] = [()] * len(exact)  # Its ancestors and itself, less the prompt.
        self._computed = len(exact)  # The nodes before this one have run through the network.
        # The interval around log Z, for the nodes that have one. Its lower end understates no score.
        self._log_z: dict[int, float] = {}
        self._widths: dict[int, float] = {}
        weight = head.layer.weight
        self._device = weight.device
        self._states = (
            weight.new_empty(0, weight.shape[1]) if batch.last_states is None else batch.last_states.float()
        )

    @torch.inference_mode()
    def logits(self, owners: Tensor, codes: Tensor, levels: range) -> Iterator[Tensor]:
        by_level = list(zip(*self._trails_of(owners, codes[:, : levels[-1]]), strict=True))[levels.start :]
        self._run_network()
        self._run_heads({node for nodes in by_level for node in nodes})
        for level, nodes in zip(levels, by_level, strict=True):
            log_z = self._sent(np.array([[self._log_z[node]] for node in nodes], np.float32))
            yield self._levels[level].logits(self._states_of(nodes)).sub_(log_z).clamp_(max=0)

    def tolerance(self, owner: int, sids: Ints) -> float:
        trails = self._trails_of(np.full(len(sids), owner), sids[:, :-1])
        scored = map(compress, trails, (sids >= 0).tolist())
        # A node that was never scored, or whose state is not finite, gave the search no score to overstate.
        return max((sum(self._widths.get(node, 0.0) for node in nodes) for nodes in scored), default=0.0)

    def states(self, owners: Ints, sids: Ints) -> Tensor:
        """The distinct states from which `sids` are scored, for calibrating a head."""
        nodes = np.array(self._trails_of(owners, sids[:, :-1]))
        self._run_network()
        return self._states_of(np.unique(nodes[sids >= 0]).tolist())

    def _trails_of(self, owners: Tensor | Ints, prefixes: Tensor | Ints) -> list[tuple[int, ...]]:
        return [
            self._trail((owner, *codes))
            for owner, codes in zip(owners.tolist(), prefixes.tolist(), strict=True)
        ]

    def _trail(self, key: tuple[int, ...]) -> tuple[int, ...]:
        """For an owner and codes, the node before each and after the last. It stays put at a SID's end."""
        if (trail := self._trails.get(key)) is not None:
            return trail
        if len(key) == 1:
            trail = (reduce(self._child, self._layout.start, key[0]),)
        else:
            trail = self._trail(key[:-1])
            token = self._layout.tokens[len(key) - 2][key[-1]] if key[-1] >= 0 else -1
            trail = (*trail, self._child(trail[-1], token) if token >= 0 else trail[-1])
        self._trails[key] = trail
        return trail

    def _child(self, parent: int, token: int) -> int:
        node = len(self._owners)
        self._owners.append(self._owners[parent])
        self._tokens.append(token)
        self._paths.append((*self._paths[parent], node))
        return node

    def _run_heads(self, wanted: set[int]) -> None:
        unscored = sorted(node for node in wanted if node not in self._log_z)
        for exact, partition_of in ((False, self._head.log_partition), (True, self._head.exact_partition)):
            nodes = [node for node in unscored if self._exact[self._owners[node]] == exact]
            for i in range(0, len(nodes), _TOKENS_AT_ONCE):
                self._run_head(partition_of, nodes[i : i + _TOKENS_AT_ONCE])

    def _run_head(self, partition_of: Callable[[Tensor], Partition], nodes: list[int]) -> None:
        lows, highs, opened, fell_back = (field.tolist() for field in partition_of(self._states_of(nodes)))
        for node, low, high in zip(nodes, lows, highs, strict=True):
            self._log_z[node], self._widths[node] = low, high - low if high > low else 0.0
        self.counts["head_states"] += len(nodes)
        self.counts["head_rows_opened"] += sum(opened)
        self.counts["head_fallbacks"] += sum(fell_back)

    def _states_of(self, nodes: Sequence[int]) -> Tensor:
        return self._states.index_select(0, self._sent(np.array(nodes)))

    def _sent(self, array: Ints | Floats) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    @torch.inference_mode()
    def _run_network(self) -> None:
        # The sort is stable and a parent is numbered before its children, so it never runs after them.
        new = sorted(range(self._computed, len(self._owners)), key=self._owners.__getitem__)
        self._computed = len(self._owners)
        if self._computed > len(self._states):
            self._states = with_room(self._states, 2 * self._computed + 64)
        for i in range(0, len(new), _TOKENS_AT_ONCE):
            step = self._step(new[i : i + _TOKENS_AT_ONCE])
            self._states.index_copy_(0, step.paths[:, -1], self._batch.run(step).float())

    def _step(self, nodes: list[int]) -> Step:
        paths = [self._paths[node] for node in nodes]
        longest = max(map(len, paths))
        owners = np.array([self._owners[node] for node in nodes])
        rows = [
            (self._tokens[node], len(path) - 1, *path, *[node] * (longest - len(path)))
            for node, path in zip(nodes, paths, strict=True)
        ]
        sent = self._sent(np.column_stack([owners, rows]))  # One copy for them all.
        packing = Packing.of(owners, self._device)
        return Step(packing, sent[:, 0], sent[:, 1], sent[:, 2], sent[:, 3:], len(self._states))
