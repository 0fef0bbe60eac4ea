"""Runs the encoder on a CPU, and turns its odds into pointers for `cpu_decoder`."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from espalier.arrays import Floats, Ints
from espalier.jit import Held, floats_at, hold, inline, keep, kernel
from espalier.models.builtin.arrivals import Links
from espalier.models.builtin.histories import Histories, Requests, read_requests
from espalier.models.builtin.items import KnownItems
from espalier.models.builtin.network import Network
from espalier.models.builtin.program import place_value, run
from espalier.models.builtin.tracing import trace

_DIMENSIONS = (2, 1, 3, 2, 2, 3, 3, 3, 2, 2)  # Of the repeat term's first two inputs, and then the encoder's.


class Reading(NamedTuple):
    """What a batch of histories leaves for decoding. Pointers are chained by owner and first code."""

    states: Floats  # float32 [requests, width]
    code_states: Floats  # float32 [requests, hidden]: the state's part of the code head's hidden layer.
    chains: Ints  # int32 [requests, first codes]: the first pointer of each chain, or -1.
    pointers: Ints  # int32 [pointers, 1 + depth]: the next in the chain or -1, then the SID.
    masses: Floats  # float32 [pointers]
    pointed: Floats  # float64 [requests]: the sum of each one's masses.


class _Known(NamedTuple):
    """What the kernel needs of a model, besides its program."""

    vectors: Floats
    habits: Floats
    sids: Ints
    lookalikes: Ints
    similarity: Floats
    sharpness: float
    unlike_sids: Ints
    prior: float
    first_codes: int
    hidden: int


class CpuReader:
    def __init__(self, network: Network, known: KnownItems) -> None:
        def encode(features: Tensor, moments: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
            states, odds = network.encoder(*inputs)
            again = (
                network.repeat_term(features, moments, states.flatten(0, 1))
                if network.repeat_term
                else features
            )
            return states, network.code_state(states), odds, again

        shape = network.shape
        program = trace(encode, _DIMENSIONS)
        needed = _Known(
            known.vectors,
            known.habits[None],
            known.sids,
            known.lookalikes,
            known.similarity,
            float(network.sharpness),
            known.unlike_sids,
            float(shape.prior),
            shape.group_codes[0],
            shape.hidden,
        )
        self._held = hold((program, needed))

    def read(self, links: Links, requests: Requests) -> Reading:
        return Reading(*_read(self._held, links, requests))


@kernel
def _read(held: Held, links: Links, requests: Requests) -> tuple[Floats, Floats, Ints, Ints, Floats, Floats]:
    """Each history is encoded alone, so that none pays for another's length."""
    program, known = held.value
    histories = read_requests(links.items, known.habits, requests)
    rows, repeats = histories.rows, histories.repeats
    states = np.empty((len(rows), known.vectors.shape[1]), np.float32)
    code_states = np.empty((len(rows), known.hidden), np.float32)
    odds, again = (
        np.zeros((len(rows), 2, rows.shape[1]), np.float32),
        np.empty(len(repeats.moments), np.float32),
    )
    for owner in range(len(rows)):
        first, end = np.searchsorted(repeats.moments, owner), np.searchsorted(repeats.moments, owner + 1)
        inputs, given = _inputs(known.vectors, histories, owner, repeats.features[first:end])
        values, memory = run(program, inputs)
        state, code_state = _output(values, program.outputs[0]), _output(values, program.outputs[1])
        pointing, repeating = _output(values, program.outputs[2]), _output(values, program.outputs[3])
        _copy(state, states[owner])
        _copy(code_state, code_states[owner])
        _copy(pointing[: len(pointing) // 2], odds[owner, 0])
        _copy(pointing[len(pointing) // 2 :], odds[owner, 1])
        _copy(repeating, again[first:end])
        keep(given, memory)
    chains, pointers, masses, pointed = _point(
        known, links, rows, odds, repeats.moments, repeats.events, again
    )
    return states, code_states, chains, pointers, masses, pointed


@kernel
def _inputs(vectors: Floats, histories: Histories, owner: int, features: Floats) -> tuple[Ints, Floats]:
    """One history's inputs to the program, without its padding, and the memory that they are in."""
    items, (types, gaps, ages, lapses, newest, goals, waits) = histories.items[owner], histories.inputs
    slots, width = 1 + int(np.count_nonzero(items >= 0)), vectors.shape[1]
    inputs, memory = (
        np.empty((10, 5), np.int64),
        np.zeros(slots * (width + 5) + 2 + len(features), np.float32),
    )
    place_value(inputs, 0, features, (1, 1, len(features), features.shape[1]))
    place_value(inputs, 1, memory[len(memory) - len(features) :], (1, 1, 1, len(features)))
    place_value(inputs, 2, memory, (1, 1, slots, width))
    for slot in range(1, slots):
        _copy(vectors[items[slot]], memory[slot * width :])
    end = _append(inputs, 3, memory, slots * width, types[owner, :slots])
    end = _append(inputs, 4, memory, end, gaps[owner, :slots])
    end = _append(inputs, 5, memory, end, ages[owner, 0, :slots])
    end = _append(inputs, 6, memory, end, lapses[owner, 0, :slots])
    end = _append(inputs, 7, memory, end, newest[owner, 0, :slots])
    end = _append(inputs, 8, memory, end, goals[owner])
    _append(inputs, 9, memory, end, waits[owner])
    return inputs, memory


@inline
def _append(inputs: Ints, number: int, memory: Floats, start: int, numbers: Ints | Floats) -> int:
    place_value(inputs, number, memory[start:], (1, 1, 1, len(numbers)))
    _copy(numbers, memory[start:])
    return start + len(numbers)


@inline
def _output(values: Ints, number: int) -> Floats:
    value = values[number]
    return floats_at(value[0], (value[1] * value[2] * value[3] * value[4],))


@inline
def _copy(source: Ints | Floats, target: Floats) -> None:
    """A loop compiles and runs several times faster than numba's assignment to a slice."""
    for at in range(len(source)):
        target[at] = source[at]


@kernel
def _point(
    known: _Known, links: Links, rows: Ints, odds: Floats, owners: Ints, repeated: Ints, again: Floats
) -> tuple[Ints, Ints, Floats, Floats]:
    """The last four of a `Reading`. `again` has the repeat term's log-odds for `repeated`."""
    for_each = 1 + known.lookalikes.shape[1] + links.list_likeness.shape[1]
    most = (rows >= 0).sum() * for_each + len(rows) * len(known.unlike_sids) + len(owners)
    chained = (
        np.full((len(rows), known.first_codes), -1, np.int32),
        np.empty((most, 1 + known.sids.shape[1]), np.int32),
        np.empty(most, np.float32),
        np.zeros(len(rows)),
    )
    count = 0
    for (owner, slot), row in np.ndenumerate(rows):
        if slot == 0:
            for k in range(len(known.unlike_sids)):
                count = _add(chained, count, owner, known.unlike_sids, k, known.prior)
        if row < 0 or odds[owner, 1, slot] == -np.inf:
            continue
        item, new, alike = links.items[row], links.lists[row], math.exp(odds[owner, 1, slot])
        count = _add(chained, count, owner, links.sids, int(row), math.exp(odds[owner, 0, slot]))
        for k in range(known.lookalikes.shape[1]):
            mass = alike * _likeness(known.similarity[item, k], known.sharpness)
            count = _add(chained, count, owner, known.sids, known.lookalikes[item, k], mass)
        list_sids = links.list_sids[new]
        for k in range(len(list_sids)):
            count = _add(chained, count, owner, list_sids, k, alike * links.list_likeness[new, k])
    for at, owner in enumerate(owners):
        count = _add(chained, count, owner, links.sids, repeated[at], math.exp(again[at]))
    return chained


@inline
def _likeness(similarity: float, sharpness: float) -> float:
    """`Network.likeness`. A table of these would be a sixth of the model, and each process's own."""
    return math.exp(np.float32(sharpness) * (similarity - np.float32(1))) if similarity else np.float32(0)  # type: ignore[return-value]


@inline
def _add(
    chained: tuple[Ints, Ints, Floats, Floats], count: int, owner: int, sids: Ints, row: int, mass: float
) -> int:
    """Add a pointer to `sids[row]` as number `count`, unless it has no mass. Returns the new count."""
    chains, pointers, masses, pointed = chained
    if np.float32(mass) == 0:
        return count
    pointers[count, 0], chains[owner, sids[row, 0]] = chains[owner, sids[row, 0]], count
    for level in range(sids.shape[1]):
        pointers[count, 1 + level] = sids[row, level]
    masses[count] = mass
    pointed[owner] += masses[count]
    return count + 1
