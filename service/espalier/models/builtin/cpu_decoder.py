"""The retriever's scores on a CPU: one compiled call a level, which gives what `TensorDecoder` defines.

It works in logarithms, so only the few codes that a pointer reaches cost an exp and a log.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from espalier.arrays import Floats, Ints
from espalier.jit import borrowing_kernel, inline, vector_kernel, widest_vectors
from espalier.models.builtin.cpu_products import affine, dot, matrix
from espalier.models.builtin.cpu_reader import Reading
from espalier.models.builtin.items import FLOOR, SPARE_SHARES, WITH_SPARES, KnownItems
from espalier.models.builtin.network import Network
from espalier.search.decoder import Decoder
from espalier.search.softmax import log_sum_exp


class HeadWeights(NamedTuple):
    first_code: Ints  # int64 [group levels + 1]
    code_prefix: Floats  # float32 [codes, hidden]
    code_output: Floats  # float32: each group level's matrix for `affine`, end to end.
    code_rows: Floats  # float32 [codes, hidden + 1]: the same, laid out for one code at a time.
    group_keys: Ints
    group_starts: Ints
    vectors: Floats
    biases: Floats
    sids: Ints
    widest: int  # The most codes at a group level, or members in a group.

    @classmethod
    def of(cls, network: Network, known: KnownItems) -> Self:
        group_codes, output = network.shape.group_codes, network.code_output
        keys, starts = known.groups(group_codes)
        levels = list(map(matrix, output.weight.split(group_codes), output.bias.split(group_codes)))
        return cls(
            np.array(network.first_code),
            network.code_prefix.numpy(),
            np.concatenate([level.ravel() for level in levels]),
            np.ascontiguousarray(np.hstack(levels).T),
            keys,
            starts,
            known.vectors,
            known.biases,
            known.sids,
            max(int(np.diff(starts).max()), *group_codes),
        )


class CpuDecoder(Decoder):
    normalized = True

    def __init__(self, head: HeadWeights, vocab_sizes: tuple[int, ...], reading: Reading) -> None:
        self._head, self._vocab_sizes, self._reading = head, vocab_sizes, reading
        # The code head's log-sum-exp after each first code and, last, after none. NaN until it is known.
        self._totals = np.full((len(reading.states), vocab_sizes[0] + 1), np.nan, np.float32)
        # Every pass begins with these.
        self._first = self._score(
            np.arange(len(reading.states)), np.empty((len(reading.states), 0), np.int64), 0
        )

    def logits(self, owners: Tensor, codes: Tensor, levels: range) -> Iterator[Tensor]:
        whose, prefixes = np.ascontiguousarray(owners.numpy()), np.ascontiguousarray(codes.numpy())
        return map(torch.from_numpy, self.arrays(whose, prefixes, levels))

    def arrays(self, owners: Ints, codes: Ints, levels: range) -> Iterator[Floats]:
        for level in levels:
            yield self._score(owners, codes, level) if level else self._first.take(owners, 0)

    def _score(self, owners: Ints, codes: Ints, level: int) -> Floats:
        out = np.empty((len(owners), self._vocab_sizes[level]), np.float32)
        _score_level(self._head, self._reading, self._totals, owners, codes, level, out)
        return out


@vector_kernel
def _score_level(
    head: HeadWeights, reading: Reading, totals: Floats, owners: Ints, codes: Ints, level: int, out: Floats
) -> None:
    group_levels, size = len(head.first_code) - 1, out.shape[1]
    hidden, scratch = np.empty(head.code_prefix.shape[1], np.float32), np.empty(head.widest, np.float32)
    pointed, reached = np.zeros(size, np.float32), np.empty(size + 1, np.int64)
    if level < group_levels:
        hiddens = np.empty((len(owners), len(hidden)), np.float32)
        for row in range(len(owners)):
            _hidden_layer(head, reading.code_states[owners[row]], codes[row, :level], hiddens[row])
        affine(hiddens, _code_weights(head, level), out)
    _mix(head, reading, totals, owners, codes, level, (hidden, scratch, pointed, reached), out)


@borrowing_kernel
def _mix(
    head: HeadWeights,
    reading: Reading,
    totals: Floats,
    owners: Ints,
    codes: Ints,
    level: int,
    room: tuple[Floats, Floats, Floats, Ints],
    out: Floats,
) -> None:
    """Add the pointers to the generator, and normalise. At a group level, `out` has the head's logits."""
    widest_vectors()
    (hidden, scratch, pointed, reached), group_levels, size = room, len(head.first_code) - 1, out.shape[1]
    for row in range(len(owners)):
        owner, known = owners[row], totals[owners[row]]
        prefix, logs = codes[row, :level], out[row]
        # `logs` holds log masses, where exp(unit) is the generator's mass on the prefix's group codes.
        if level < group_levels:
            unit = _total(logs, known, prefix) - math.log(WITH_SPARES)
            total = WITH_SPARES
        else:
            unit, total = _member_logits(head, reading.states[owner], prefix, scratch, logs)

        count = _gather_pointers(reading, owner, prefix, pointed, reached)
        if count:
            log_generated = _log_chance(head, reading.code_states[owner], known, prefix, hidden, scratch)
            scale = math.exp(min(-log_generated, 600.0))  # Any more could overflow, and changes nothing.
            for code in reached[:count]:
                logs[code] = unit + math.log(math.exp(logs[code] - unit) + scale * pointed[code])
                total += scale * pointed[code]
                pointed[code] = 0

        if total == 0:
            logs[:] = -math.log(size)
            continue
        shift = np.float32(unit + math.log(total))
        for code in range(size):
            logs[code] = np.float32(FLOOR) if logs[code] - shift < np.float32(FLOOR) else logs[code] - shift


@borrowing_kernel
def _hidden_layer(head: HeadWeights, code_state: Floats, prefix: Ints, hidden: Floats) -> None:
    for i in range(len(hidden)):
        hidden[i] = code_state[i]
    for earlier in range(len(prefix)):
        added = head.code_prefix[head.first_code[earlier] + prefix[earlier]]
        for i in range(len(hidden)):
            hidden[i] += added[i]
    for i in range(len(hidden)):
        hidden[i] = max(hidden[i], np.float32(0))


@inline
def _code_weights(head: HeadWeights, level: int) -> Floats:
    rows, first, end = head.code_rows.shape[1], head.first_code[level], head.first_code[level + 1]
    return head.code_output[rows * first : rows * end].reshape(rows, end - first)


@inline
def _total(logits: Floats, known: Floats, prefix: Ints) -> float:
    """The log-sum-exp of the code head's logits after `prefix`. `known` keeps that of a short prefix."""
    total = log_sum_exp(logits.reshape(1, len(logits)), 0)
    if len(prefix) < 2:
        known[prefix[0] if len(prefix) else -1] = total
    return total


@inline
def _log_chance(
    head: HeadWeights, code_state: Floats, known: Floats, prefix: Ints, hidden: Floats, scratch: Floats
) -> float:
    """The generator's log-probability of the group codes in `prefix`."""
    chance = 0.0
    for level in range(min(len(prefix), len(head.first_code) - 1)):
        _hidden_layer(head, code_state, prefix[:level], hidden)
        total = known[prefix[0] if level else -1] if level < 2 else np.nan
        if math.isnan(total):
            logits = scratch[: head.first_code[level + 1] - head.first_code[level]]
            affine(hidden[None], _code_weights(head, level), logits[None])
            total = _total(logits, known, prefix[:level])
        weights = head.code_rows[head.first_code[level] + prefix[level]]
        chance += dot(hidden, weights) + weights[-1] - total
    return chance


@borrowing_kernel
def _member_logits(
    head: HeadWeights, state: Floats, prefix: Ints, scores: Floats, logs: Floats
) -> tuple[float, float]:
    """Fill in the log masses of a group's members after `prefix`. Returns their unit, and their total."""
    widest_vectors()
    level, group_levels = len(prefix), len(head.first_code) - 1
    logs[:] = -np.inf
    key = 0
    for earlier in range(group_levels):
        key = key * (head.first_code[earlier + 1] - head.first_code[earlier]) + prefix[earlier]
    group = np.searchsorted(head.group_keys, key)
    if group == len(head.group_keys) or head.group_keys[group] != key:
        return 0.0, 0.0
    first, end = head.group_starts[group], head.group_starts[group + 1]
    vectors, biases, sids = head.vectors[first:end], head.biases[first:end], head.sids[first:end]
    for member in range(len(vectors)):
        score = biases[member]
        for i in range(vectors.shape[1]):
            score += state[i] * vectors[member, i]
        scores[member] = score
    unit = float(log_sum_exp(scores[: len(vectors)].reshape(1, len(vectors)), 0))

    total = 1.0 if level == group_levels else 0.0
    for member in range(len(vectors)):
        if level > group_levels:
            if not _continues(sids[member], prefix):
                continue
            total += math.exp(scores[member] - unit)
        code = sids[member, level]
        logs[code] = scores[member] if logs[code] == -np.inf else np.logaddexp(logs[code], scores[member])

    if level + 1 < sids.shape[1]:
        return unit - math.log(WITH_SPARES), total * WITH_SPARES
    stride = len(logs) // (1 + len(SPARE_SHARES))
    for spare, share in enumerate(SPARE_SHARES):
        spares, shift = logs[(spare + 1) * stride :], np.float32(math.log(share))
        for code in range(stride):
            spares[code] = logs[code] + shift
    return unit, total * WITH_SPARES


@borrowing_kernel
def _gather_pointers(reading: Reading, owner: int, prefix: Ints, pointed: Floats, reached: Ints) -> int:
    """Sum the pointers that continue `prefix` by their next code. Lists those codes, and counts them."""
    level, count = len(prefix), 0
    first, end = (prefix[0], prefix[0] + 1) if level else (0, len(pointed))
    for chain in range(first, end):
        pointer = reading.chains[owner, chain]
        while pointer >= 0:
            if level < 2 or _continues(reading.pointers[pointer, 1:], prefix):
                code = reached[count] = reading.pointers[pointer, 1 + level]
                count += pointed[code] == 0
                pointed[code] += reading.masses[pointer]
            pointer = reading.pointers[pointer, 0]
    return count


@inline
def _continues(sid: Ints, prefix: Ints) -> bool:
    same = True
    for level in range(len(prefix)):
        same &= sid[level] == prefix[level]
    return same
