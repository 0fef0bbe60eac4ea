"""The search's view of a checkpoint: prefixes become nodes of a forest, and each node is computed once."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from espalier.arrays import Ints
from espalier.models.heads.dense import Head, OutputLayer, Partition
from espalier.models.hf.attention import Packing, with_room
from espalier.models.hf.layout import Layout
from espalier.models.hf.networks import Batch, Step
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
        self._exact = np.array(exact, np.bool_)
        self._children: dict[tuple[int, int], int] = {}  # (parent, token) -> node
        self._owners = list(range(len(exact)))
        self._tokens = [-1] * len(exact)
        self._paths: list[tuple[int, ...]] = [()] * len(exact)  # Its ancestors and itself, less the prompt.
        self._computed = len(exact)  # The nodes before this one have run through the network.
        self._widths: dict[int, float] = {}  # Of the interval around log Z, for the nodes that have one.
        weight = head.layer.weight
        self._device = weight.device
        self._states = (
            weight.new_empty(0, weight.shape[1]) if batch.last_states is None else batch.last_states.float()
        )
        self._log_z = weight.new_empty(0)  # The interval's lower end, so that no score is understated.

    def logits(self, owners: Tensor, codes: Tensor, levels: range) -> Iterator[Tensor]:
        nodes = self._nodes(owners.tolist(), codes[:, : levels[-1]].tolist())[:, levels.start :]
        self._advance(nodes)
        for level, at in zip(levels, torch.from_numpy(nodes).to(self._device).T, strict=True):
            logits = self._levels[level].logits(self._states[at])
            yield logits.sub_(self._log_z[at, None]).clamp_(max=0)

    def tolerance(self, owner: int, sids: Ints) -> float:
        nodes = self._nodes([owner] * len(sids), sids[:, :-1].tolist())
        scored = (path[sid >= 0].tolist() for path, sid in zip(nodes, sids, strict=True))
        # A node that was never scored, or whose state is not finite, gave the search no score to overstate.
        return max((sum(self._widths.get(node, 0.0) for node in path) for path in scored), default=0.0)

    def states(self, owners: Ints, sids: Ints) -> Tensor:
        """The distinct states from which `sids` are scored, for calibrating a head."""
        nodes = self._nodes(owners.tolist(), sids[:, :-1].tolist())
        self._run_network()
        return self._states[torch.from_numpy(np.unique(nodes[sids >= 0])).to(self._device)]

    def _nodes(self, owners: list[int], prefixes: list[list[int]]) -> Ints:
        """[rows, codes + 1]: the node before each code, and after the last. A row stays put past its end."""
        rows = []
        for node, prefix in zip(owners, prefixes, strict=True):
            for token in self._layout.start:
                node = self._child(node, token)
            row = [node]
            for tokens, code in zip(self._layout.tokens, prefix, strict=False):
                if code >= 0 and tokens[code] >= 0:
                    node = self._child(node, tokens[code])
                row.append(node)
            rows.append(row)
        return np.array(rows, np.int64, ndmin=2)

    def _child(self, parent: int, token: int) -> int:
        node = self._children.setdefault((parent, token), len(self._owners))
        if node == len(self._owners):
            self._owners.append(self._owners[parent])
            self._tokens.append(token)
            self._paths.append((*self._paths[parent], node))
        return node

    @torch.inference_mode()
    def _advance(self, wanted: Ints) -> None:
        self._run_network()
        self._log_z = with_room(self._log_z, 0, self._computed)
        unscored = [node for node in np.unique(wanted).tolist() if node not in self._widths]
        for exact, partition_of in ((False, self._head.log_partition), (True, self._head.exact_partition)):
            nodes = [node for node in unscored if self._exact[self._owners[node]] == exact]
            for i in range(0, len(nodes), _TOKENS_AT_ONCE):
                self._run_head(partition_of, nodes[i : i + _TOKENS_AT_ONCE])

    def _run_head(self, partition_of: Callable[[Tensor], Partition], nodes: list[int]) -> None:
        at = torch.tensor(nodes, device=self._device)
        partition = partition_of(self._states[at])
        self._log_z[at] = partition.low
        self._widths.update(zip(nodes, (partition.high - partition.low).nan_to_num(0).tolist(), strict=True))
        self.counts["head_states"] += len(nodes)
        self.counts["head_rows_opened"] += int(partition.opened.sum())
        self.counts["head_fallbacks"] += int(partition.fell_back.sum())

    @torch.inference_mode()
    def _run_network(self) -> None:
        # The sort is stable and a parent is numbered before its children, so it never runs after them.
        new = sorted(range(self._computed, len(self._owners)), key=self._owners.__getitem__)
        self._computed = len(self._owners)
        self._states = with_room(self._states, 0, self._computed)
        for i in range(0, len(new), _TOKENS_AT_ONCE):
            step = self._step(new[i : i + _TOKENS_AT_ONCE])
            self._states[step.paths[:, -1]] = self._batch.run(step).float()

    def _step(self, nodes: list[int]) -> Step:
        paths = [self._paths[node] for node in nodes]
        longest = max(map(len, paths))
        owners = np.array([self._owners[node] for node in nodes])
        rows = [
            (self._tokens[node], len(path) - 1, *path, *[node] * (longest - len(path)))
            for node, path in zip(nodes, paths, strict=True)
        ]
        sent = torch.from_numpy(np.column_stack([owners, rows])).to(self._device)  # One copy for them all.
        packing = Packing(owners, self._device)
        return Step(packing, sent[:, 0], sent[:, 1], sent[:, 2], sent[:, 3:], self._computed)
