"""The retriever's scores on a CPU: one compiled call a level, which gives what `TensorDecoder` defines.

It works in logarithms, so only the few codes that a pointer reaches cost an exp and a log.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from espalier.arrays import Floats, Ints, aligned
from espalier.jit import LANES, LINE, borrowing_kernel, inline, kernel, widest_vectors
from espalier.models.builtin.cpu_products import affine, dot, matrix
from espalier.models.builtin.cpu_reader import Reading
from espalier.models.builtin.items import FLOOR, SEATS, SPARE_SHARES, WITH_SPARES, KnownItems
from espalier.models.builtin.network import Network
from espalier.search.decoder import Decoder
from espalier.search.softmax import log_sum_exp


class HeadWeights(NamedTuple):
    first_code: Ints  # int64 [group levels + 1]
    code_prefix: Floats  # float32 [codes, hidden]
    # float32: each group level's matrix for `affine`, end to end. Impossible codes fill each to its width.
    code_output: Floats
    widths: Ints  # int64 [group levels]: multiples of LANES.
    code_rows: Floats  # float32 [codes, hidden + 1]: the same, laid out for one code at a time.
    group_keys: Ints
    group_starts: Ints
    vectors: Floats
    biases: Floats
    sids: Ints
    vocab_sizes: Ints
    widest: int  # The most members in a group.

    @classmethod
    def of(cls, network: Network, known: KnownItems, vocab_sizes: tuple[int, ...]) -> Self:
        group_codes, output = network.shape.group_codes, network.code_output
        keys, starts = known.groups(group_codes)
        levels = list(map(matrix, output.weight.split(group_codes), output.bias.split(group_codes)))
        padded = [np.pad(level, [(0, 0), (0, -level.shape[1] % LANES)]) for level in levels]
        for level, codes in zip(padded, group_codes, strict=True):
            level[-1, codes:] = -np.inf
        return cls(
            np.array(network.first_code),
            network.code_prefix.numpy(),
            aligned(np.concatenate([level.ravel() for level in padded])),
            np.array([level.shape[1] for level in padded]),
            np.ascontiguousarray(np.hstack(levels).T),
            keys,
            starts,
            known.vectors,
            known.biases,
            known.sids,
            np.array(vocab_sizes),
            int(np.diff(starts).max()),
        )


class CpuDecoder(Decoder):
    normalized = True

    def __init__(self, head: HeadWeights, reading: Reading) -> None:
        self.head, self.reading = head, reading

    def logits(self, owners: Tensor, codes: Tensor, levels: range) -> Iterator[Tensor]:
        whose, prefixes = np.ascontiguousarray(owners.numpy()), np.ascontiguousarray(codes.numpy())
        return map(torch.from_numpy, self.arrays(whose, prefixes, levels))

    def arrays(self, owners: Ints, codes: Ints, levels: range) -> Iterator[Floats]:
        for level in levels:
            out = np.empty((len(owners), self.head.vocab_sizes[level]), np.float32)
            _score_rows(self.head, self.reading, self._totals, owners, codes, level, out)
            yield out

    @cached_property
    def _totals(self) -> Floats:
        """The code head's log-sum-exp after each first code and, last, after none. NaN until it is known."""
        return np.full((len(self.reading.states), self.head.vocab_sizes[0] + 1), np.nan, np.float32)


class Scratch(NamedTuple):
    """Room for `score_level`."""

    hiddens: Floats  # float32 [rows, hidden]
    logits: Floats  # float32 [rows * the widest group level]
    scores: Floats  # float32 [widest and a line more]
    pointed: Floats  # float32 [the widest vocabulary]: all 0 between uses.
    reached: Ints  # int64: one more than that.


@inline
def scratch_for(head: HeadWeights, rows: int) -> Scratch:
    size = head.vocab_sizes.max()
    return Scratch(
        np.zeros((rows, head.code_prefix.shape[1]), np.float32),
        np.empty(rows * head.widths.max(), np.float32),
        np.empty(head.widest + LINE, np.float32),
        np.zeros(size, np.float32),
        np.empty(size + 1, np.int64),
    )


@kernel
def _score_rows(
    head: HeadWeights, reading: Reading, totals: Floats, owners: Ints, codes: Ints, level: int, out: Floats
) -> None:
    score_level(head, reading, totals, owners, codes, level, scratch_for(head, len(owners)), out)


@borrowing_kernel
def score_level(
    head: HeadWeights,
    reading: Reading,
    totals: Floats,
    owners: Ints,
    codes: Ints,
    level: int,
    room: Scratch,
    out: Floats,
) -> None:
    """The log-probabilities after each row's codes: the generator's masses and the pointers', normalised."""
    widest_vectors()
    (hiddens, logits, scores, pointed, reached), group_levels, size = (
        room,
        len(head.first_code) - 1,
        out.shape[1],
    )
    if level < group_levels:
        for row in range(len(owners)):
            hidden_layer(head, reading.code_states[owners[row]], codes[row, :level], hiddens[row])
        code_logits(head, level, hiddens[: len(owners)], logits)
        for row in range(len(owners)):
            for code in range(size):
                out[row, code] = logits[row * head.widths[level] + code]
    for row in range(len(owners)):
        owner, known = owners[row], totals[owners[row]]
        prefix, logs = codes[row, :level], out[row]
        # `logs` holds log masses, where exp(unit) is the generator's mass on the prefix's group codes.
        if level < group_levels:
            unit = _total(logs, known, prefix) - math.log(WITH_SPARES)
            total = WITH_SPARES
        else:
            unit, total = _member_logits(head, reading.states[owner], prefix, scores, logs)

        count = gather_pointers(reading, owner, prefix, pointed, reached)
        if count:
            log_generated = _log_chance(head, reading.code_states[owner], known, prefix, hiddens[0], logits)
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
def hidden_layer(head: HeadWeights, code_state: Floats, prefix: Ints, hidden: Floats) -> None:
    for i in range(len(hidden)):
        hidden[i] = code_state[i]
    for earlier in range(len(prefix)):
        added = head.code_prefix[head.first_code[earlier] + prefix[earlier]]
        for i in range(len(hidden)):
            hidden[i] += added[i]
    for i in range(len(hidden)):
        hidden[i] = max(hidden[i], np.float32(0))


@inline
def code_logits(head: HeadWeights, level: int, hiddens: Floats, out: Floats) -> None:
    """Write a row of `widths[level]` to the flat `out` for each of `hiddens`."""
    rows, first, width = head.code_rows.shape[1], 0, head.widths[level]
    for earlier in range(level):
        first += rows * head.widths[earlier]
    weights = head.code_output[first : first + rows * width].reshape(rows, width)
    affine(hiddens, weights, out[: len(hiddens) * width].reshape(len(hiddens), width))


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
        hidden_layer(head, code_state, prefix[:level], hidden)
        total = known[prefix[0] if level else -1] if level < 2 else np.nan
        if math.isnan(total):
            code_logits(head, level, hidden[None], scratch)
            total = _total(scratch[: head.widths[level]], known, prefix[:level])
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
    sids, unit = (
        head.sids[first:end],
        float(score_members(head.vectors[first:end], head.biases[first:end], state, scores)),
    )

    total = 1.0 if level == group_levels else 0.0
    for member in range(len(sids)):
        if level > group_levels:
            if not continues(sids[member], prefix):
                continue
            total += math.exp(scores[member] - unit)
        code = sids[member, level]
        logs[code] = scores[member] if logs[code] == -np.inf else np.logaddexp(logs[code], scores[member])

    if level + 1 < sids.shape[1]:
        return unit - math.log(WITH_SPARES), total * WITH_SPARES
    stride = len(logs) // SEATS
    for spare, share in enumerate(SPARE_SHARES):
        spares, shift = logs[(spare + 1) * stride :], np.float32(math.log(share))
        for code in range(stride):
            spares[code] = logs[code] + shift
    return unit, total * WITH_SPARES


@borrowing_kernel
def score_members(vectors: Floats, biases: Floats, state: Floats, scores: Floats) -> float:
    """Write the logits of a group's members to `scores`, and return their log-sum-exp."""
    widest_vectors()
    padded = -(-len(vectors) // LINE) * LINE  # So that the sum is all in vector instructions.
    for member in range(len(vectors)):
        scores[member] = dot(state, vectors[member]) + biases[member]
    for member in range(len(vectors), padded):
        scores[member] = -np.inf
    return log_sum_exp(scores[:padded].reshape(1, padded), 0)


@borrowing_kernel
def gather_pointers(reading: Reading, owner: int, prefix: Ints, pointed: Floats, reached: Ints) -> int:
    """Sum the pointers that continue `prefix` by their next code. Lists those codes, and counts them."""
    level, count = len(prefix), 0
    first, end = (prefix[0], prefix[0] + 1) if level else (0, reading.chains.shape[1])
    for chain in range(first, end):
        pointer = reading.chains[owner, chain]
        while pointer >= 0:
            if level < 2 or continues(reading.pointers[pointer, 1:], prefix):
                code = reached[count] = reading.pointers[pointer, 1 + level]
                count += pointed[code] == 0
                pointed[code] += reading.masses[pointer]
            pointer = reading.pointers[pointer, 0]
    return count


@inline
def continues(sid: Ints, prefix: Ints) -> bool:
    same = True
    for level in range(len(prefix)):
        same &= sid[level] == prefix[level]
    return same
