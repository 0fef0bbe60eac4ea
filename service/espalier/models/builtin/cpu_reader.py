"""`Network.read` for a CPU: one compiled call a batch, for each history's last position only."""

import math
from typing import NamedTuple, Self

import numpy as np
import torch

from espalier.arrays import Floats, Ints
from espalier.jit import inline, kernel, vector_kernel
from espalier.models.builtin.arrivals import Links
from espalier.models.builtin.cpu_products import affine, dot, matrix
from espalier.models.builtin.items import KnownItems
from espalier.models.builtin.network import MAX_LOG_ODDS, NORM_EPSILON, Network


class Reading(NamedTuple):
    """What a batch of histories leaves for decoding. Pointers are chained by owner and first code."""

    states: Floats  # float32 [requests, width + hidden]: the state, then its part of the code head's input.
    chains: Ints  # int32 [requests, first codes]: the first pointer of each chain, or -1.
    pointers: Ints  # int32 [pointers, 1 + depth]: the next in the chain or -1, then the SID.
    masses: Floats  # float32 [pointers]


class ReaderWeights(NamedTuple):
    """Matrices are float32 [inputs + 1, outputs], with the bias last. Neighbouring products are made one."""

    start: Floats
    probe: (
        Floats  # The last input to, for each head, the vector whose product with an input is its attention.
    )
    attention_by_age: Floats
    merge: Floats  # The heads' averages of the inputs, to their sum.
    expand: Floats
    contract: Floats
    project: Floats  # The normalised output to: state, code hidden layer, two pointer queries, two gates.
    pointer_by_age: Floats
    vectors: Floats
    sids: Ints
    lookalikes: Ints
    similarity: Floats
    sharpness: float
    first_codes: int

    @classmethod
    def of(cls, network: Network, known: KnownItems) -> Self:
        width, heads = network.shape.width, network.shape.heads
        query, key, value = (
            part.weight.view(heads, -1, width) for part in (network.query, network.key, network.value)
        )
        merge = network.merge.weight.view(width, heads, -1).transpose(0, 1) @ value
        readers = [
            (torch.eye(width), torch.zeros(width)),
            (network.code_state.weight, network.code_state.bias),
            (network.pointer_query.weight / width, network.pointer_query.bias / width),
            (network.pointer_gate.weight, network.pointer_gate.bias),
        ]
        return cls(
            network.start.numpy(),
            matrix((key.mT @ query).flatten(0, 1) * (width // heads) ** -0.5),
            network.attention_by_age.numpy(),
            matrix(merge.transpose(0, 1).flatten(1)),
            matrix(network.expand.weight, network.expand.bias),
            matrix(network.contract.weight, network.contract.bias),
            np.hstack([matrix(weight * network.gain, bias) for weight, bias in readers]),
            network.pointer_by_age.numpy(),
            known.vectors,
            known.sids,
            known.lookalikes,
            known.similarity,
            float(network.sharpness),
            network.shape.group_codes[0],
        )


@kernel
def read(weights: ReaderWeights, links: Links, rows: Ints, lengths: Ints) -> Reading:
    """Read histories that lie end to end in `rows`. None may be longer than the window."""
    width, outputs = len(weights.start), weights.project.shape[1]
    kept = outputs - 2 * width - 2
    most = len(rows) * (1 + weights.lookalikes.shape[1] + links.list_likeness.shape[1])
    reading = Reading(
        np.empty((len(lengths), kept), np.float32),
        np.full((len(lengths), weights.first_codes), -1, np.int32),
        np.empty((most, 1 + weights.sids.shape[1]), np.int32),
        np.empty(most, np.float32),
    )
    inputs = np.empty((weights.attention_by_age.shape[1], width), np.float32)
    readable = np.empty(len(inputs), np.int64)
    projected = np.empty(outputs, np.float32)
    _normalise(weights.start, inputs[0])
    end = count = 0
    for owner in range(len(lengths)):
        end += lengths[owner]
        last = 0
        for row in rows[end - lengths[owner] : end]:
            if links.items[row] >= 0:
                last += 1
                readable[last] = row
                _normalise(weights.vectors[links.items[row]], inputs[last])
        _encode(weights, inputs[: last + 1], projected)
        for i in range(kept):
            reading.states[owner, i] = projected[i]
        for at in range(1, last + 1):
            row, item, new = readable[at], links.items[readable[at]], links.lists[readable[at]]
            repeat = _odds(projected[kept:], inputs[at], weights.pointer_by_age[0, last - at], 0)
            alike = _odds(projected[kept:], inputs[at], weights.pointer_by_age[1, last - at], 1)
            count = _point(reading, owner, count, links.sids, row, repeat)
            for k in range(weights.lookalikes.shape[1]):
                mass = alike * _likeness(weights.similarity[item, k], weights.sharpness)
                count = _point(reading, owner, count, weights.sids, weights.lookalikes[item, k], mass)
            list_sids = links.list_sids[new]
            for k in range(len(list_sids)):
                count = _point(reading, owner, count, list_sids, k, alike * links.list_likeness[new, k])
    return reading


@vector_kernel
def _encode(weights: ReaderWeights, inputs: Floats, projected: Floats) -> None:
    last, width = len(inputs) - 1, inputs.shape[1]
    probes = np.empty(weights.probe.shape[1], np.float32)
    averages = np.zeros(len(probes), np.float32)
    attention = np.empty(len(inputs), np.float32)
    affine(inputs[last], weights.probe, probes)
    for head in range(len(weights.attention_by_age)):
        probe, average = (
            probes[head * width : (head + 1) * width],
            averages[head * width : (head + 1) * width],
        )
        top, total = np.float32(-np.inf), np.float32(0)
        for at in range(len(inputs)):
            attention[at] = dot(probe, inputs[at]) + weights.attention_by_age[head, last - at]
            top = max(top, attention[at])
        for at in range(len(inputs)):
            attention[at] = math.exp(attention[at] - top)
            total += attention[at]
        for at in range(len(inputs)):
            share = attention[at] / total
            for i in range(width):
                average[i] += share * inputs[at, i]

    x, step = np.empty(width, np.float32), np.empty(width, np.float32)
    hidden = np.empty(weights.expand.shape[1], np.float32)
    affine(averages, weights.merge, x)
    for i in range(width):
        x[i] += inputs[last, i]
    _normalise(x, step)
    affine(step, weights.expand, hidden)
    for i in range(len(hidden)):
        hidden[i] = max(hidden[i], np.float32(0))
    affine(hidden, weights.contract, step)
    for i in range(width):
        x[i] += step[i]
    _normalise(x, step)
    affine(step, weights.project, projected)


@vector_kernel
def _normalise(x: Floats, out: Floats) -> None:
    mean, squares, size = np.float32(0), np.float32(0), np.float32(len(x))
    for i in range(len(x)):
        mean += x[i] / size
    for i in range(len(x)):
        squares += (x[i] - mean) * (x[i] - mean)
    scale = np.float32(1 / math.sqrt(squares / size + NORM_EPSILON))
    for i in range(len(x)):
        out[i] = (x[i] - mean) * scale


@inline
def _odds(queries: Floats, item: Floats, by_age: float, kind: int) -> float:
    width = len(item)
    log_odds = dot(queries[kind * width : (kind + 1) * width], item) + queries[2 * width + kind] + by_age
    return math.exp(min(log_odds, np.float32(MAX_LOG_ODDS)))


@inline
def _likeness(similarity: float, sharpness: float) -> float:
    """`Network.likeness`. A table of these would be a sixth of the model, and each process's own."""
    return math.exp(np.float32(sharpness) * (similarity - np.float32(1))) if similarity else np.float32(0)  # type: ignore[return-value]


@inline
def _point(reading: Reading, owner: int, count: int, sids: Ints, row: int, mass: float) -> int:
    """Add a pointer to `sids[row]` as number `count`, unless it has no mass. Returns the new count."""
    if mass == 0:
        return count
    reading.pointers[count, 0], reading.chains[owner, sids[row, 0]] = (
        reading.chains[owner, sids[row, 0]],
        count,
    )
    for level in range(sids.shape[1]):
        reading.pointers[count, 1 + level] = sids[row, level]
    reading.masses[count] = mass
    return count + 1
