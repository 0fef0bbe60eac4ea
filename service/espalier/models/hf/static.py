"""A checkpoint as a CUDA graph holds it: shapes depend only on a bucket, and nothing returns to the host."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from espalier.arrays import Ints
from espalier.models.heads.dense import OutputLayer
from espalier.models.hf.attention import Packing
from espalier.models.hf.batches import Prompts, Step
from espalier.models.hf.layout import Layout
from espalier.models.hf.library import ROUNDING
from espalier.models.hf.networks import Network
from espalier.search.decoder import Decoder
from espalier.search.gpu.bucketed import BucketedEncoder
from espalier.search.gpu.deferred import DeferredDecoder

_LENGTHS, _SHORTEST = 3, 32  # Prompts are padded to the longest, its half or its quarter, but no shorter.
_LOGITS_AT_ONCE = 1 << 25
# Of working memory. A larger pass gains little from a graph, since its arithmetic outlasts its launches, and
# loses by its padding.
_GRAPH_BYTES = 1 << 30


class PromptEncoder(BucketedEncoder):
    """A row of its inputs is a prompt's last position, and then its tokens."""

    def __init__(
        self, network: Network, layout: Layout, levels: Sequence[OutputLayer], vocabulary: OutputLayer
    ) -> None:
        """`levels` holds the output rows of each level's codes, and `vocabulary` those of the softmax."""
        self.network, self.levels, self.vocabulary = network, levels, vocabulary
        self.start = torch.tensor(layout.start, dtype=torch.int64, device=network.device)
        # A code that has no token is in no SID. Only a row of padding can hold it.
        self.tokens = [torch.tensor(tokens, device=network.device).clamp(min=0) for tokens in layout.tokens]
        self.rounding = ROUNDING[network.dtype]
        longest = network.longest_prompt - network.skipped
        halves = (-(-longest >> halvings) for halvings in range(_LENGTHS))
        self.lengths = sorted(1 + length for length in halves if length >= min(_SHORTEST, longest))

    def suits(self, queries: int, width: int, length: int) -> bool:
        tokens = self.network.skipped + length + len(self.start) + width * (len(self.levels) - 1)
        return queries * tokens * self.network.token_bytes <= _GRAPH_BYTES

    def pack(self, prompts: Sequence[list[int]]) -> Ints:
        longest = max(map(len, prompts))
        inputs = np.zeros((len(prompts), next(size for size in self.lengths if size > longest)), np.int64)
        for row, prompt in zip(inputs, prompts, strict=True):
            row[0], row[1 : 1 + len(prompt)] = len(prompt) - 1, prompt
        return inputs

    def __call__(self, inputs: Tensor) -> Decoder:
        return _StaticDecoder(self, inputs)


class DeferredPrompts(DeferredDecoder):
    """Outside a graph, a decoder that skips padding and keeps its work between passes takes over."""

    def __init__(
        self, encoder: PromptEncoder, prompts: Sequence[list[int]], read: Callable[[], Decoder]
    ) -> None:
        super().__init__(encoder, encoder.pack(prompts), normalized=True)
        self._read = read

    def logits(self, owners: Tensor, codes: Tensor, levels: range) -> Iterable[Tensor]:
        if self._decoder is None:
            self._decoder = self._read()
            self.counts = self._decoder.counts
        return self._decoder.logits(owners, codes, levels)


class _StaticDecoder(Decoder):
    """For one pass. Each call goes on from the last, with as many rows for every request, in their order."""

    normalized = True

    @torch.inference_mode()
    def __init__(self, encoder: PromptEncoder, inputs: Tensor) -> None:
        self._encoder, self._requests, longest = encoder, len(inputs), inputs.shape[1] - 1
        self._numbers = torch.arange(self._requests, device=inputs.device)
        positions = torch.arange(longest, device=inputs.device).repeat(self._requests)
        last, packing = inputs[:, 0], Packing(self._requests, longest)
        prompts = Prompts(
            packing, inputs[:, 1:].flatten(), positions, last + 1, self._numbers * longest + last
        )
        self._batch = encoder.network.read(prompts)
        # For each row of the last call, the codes that the network has read, and the nodes of its tokens.
        self._codes = self._paths = inputs.new_empty(self._requests, 0)
        self._nodes = 0

    @torch.inference_mode()
    def logits(self, owners: Tensor, codes: Tensor, levels: range) -> Iterator[Tensor]:
        encoder = self._encoder
        tokens = [] if levels.start else list(encoder.start.expand(len(owners), -1).unbind(1))
        for level in range(self._codes.shape[1], levels[-1]):
            tokens.append(encoder.tokens[level][codes[:, level].clamp(min=0)])
        self._paths, self._codes = self._paths[self._parents(codes)], codes[:, : levels[-1]].clone()
        last = self._batch.last_states
        states = [] if levels.start or last is None else [last[owners]]
        if tokens:
            states += self._run(owners, torch.stack(tokens, 1)).unbind(1)
        at_once = max(1, _LOGITS_AT_ONCE // len(encoder.vocabulary))
        for level, state in zip(levels, states[-len(levels) :], strict=True):
            log_z = [
                encoder.vocabulary.logits(some.float()).logsumexp(1, True) for some in state.split(at_once)
            ]
            yield encoder.levels[level].logits(state.float()).sub_(torch.cat(log_z)).clamp_(max=0)

    def _parents(self, codes: Tensor) -> Tensor:
        """For each row, the first of its request's rows in the last call that its codes continue."""
        read, earlier = self._codes.shape[1], len(self._codes) // self._requests
        prefixes = torch.unflatten(codes[:, :read], 0, (self._requests, -1))
        same = (prefixes[:, :, None] == self._codes.view(self._requests, 1, earlier, read)).all(3)
        return (same.to(torch.uint8).argmax(2) + earlier * self._numbers[:, None]).flatten()

    def _run(self, owners: Tensor, tokens: Tensor) -> Tensor:
        """The states after `tokens` [rows, count], which continue each row's path."""
        (rows, count), known, first = tokens.shape, self._paths.shape[1], self._nodes
        self._nodes += rows * count
        nodes = torch.arange(first, self._nodes, device=tokens.device).view(rows, count)
        self._paths = torch.cat([self._paths, nodes], 1)
        places = torch.arange(known + count, device=tokens.device)
        paths = self._paths[:, places.minimum(places[known:, None])].flatten(0, 1)
        room = self._nodes + rows * (len(self._encoder.levels) - 1 - self._codes.shape[1])
        packing = Packing(self._requests, rows // self._requests * count)
        each_owner, depths = owners[:, None].expand(-1, count).flatten(), places[known:].repeat(rows)
        step = Step(packing, each_owner, tokens.flatten(), depths, paths, room)
        return torch.unflatten(self._batch.run(step), 0, (rows, count))
