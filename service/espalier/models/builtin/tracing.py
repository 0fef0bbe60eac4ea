"""From torch modules to a `Program`, so that a network is defined once and still runs fast on a CPU.

A module runs once on symbols instead of tensors, and each operation adds a step. torch's own tracers take
seconds for each model that is loaded or validated, and patch modules for every thread.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional
from torch.overrides import wrap_torch_function

from espalier.arrays import aligned
from espalier.jit import LINE
from espalier.models.builtin import program as steps
from espalier.models.builtin.cpu_products import matrix
from espalier.models.builtin.program import Program


@wrap_torch_function(lambda table, index: (table, index))
def look_up(table: Tensor, index: Tensor) -> Tensor:
    """`table[:, index]`, whose gradient is many times faster this way."""
    return table.gather(1, index.reshape(1, -1).expand(len(table), -1)).view(len(table), *index.shape)


@wrap_torch_function(lambda squares, slots: (squares, slots))
def corner(squares: Tensor, slots: Tensor) -> Tensor:
    """The top left of each square, with a row and a column for each of the slots [histories, slots, ...]."""
    return squares[:, : slots.shape[1], : slots.shape[1]]


def trace(function: Callable[..., Sequence[Any]], dimensions: Sequence[int]) -> Program:
    """`function` for inputs of any size with these numbers of dimensions, and a batch of one history."""
    record = _Record(len(dimensions))
    outputs = [each.value for each in function(*(_Symbol(record, *pair) for pair in enumerate(dimensions)))]
    padded = [np.pad(constant.ravel(), (0, -constant.size % LINE)) for constant in record.constants]
    starts, constants = accumulate(map(len, padded), initial=0), aligned(np.concatenate(padded))
    places = [(start, *each.shape) for start, each in zip(starts, record.constants, strict=False)]

    def numbered(values: Any) -> Any:
        values = np.array(values)
        later = np.where(values < record.inputs, values, values + len(places))
        return np.where(values < 0, record.inputs - 1 - values, later)

    table, bins = np.array(record.steps), _bins(record, outputs)
    table[:, 1:3] = numbered(table[:, 1:3])
    return Program(
        np.column_stack([table, bins]), constants, np.array(places), numbered(outputs), max(bins) + 1
    )


def _bins(record: "_Record", outputs: list[int]) -> list[int]:
    """For each step, a bin that holds no value which it or a later step reads."""
    needed_until = dict.fromkeys(outputs, len(record.steps))
    for number, (operation, a, b, *_) in reversed(list(enumerate(record.steps))):
        # Such a result may be its operand's memory.
        until = needed_until.get(record.inputs + number, number) if operation >= steps.PERMUTE else number
        for value in (a, b):
            needed_until[value] = max(needed_until.get(value, 0), until)
    bins, taken_until = [], list[int]()
    for number in range(len(record.steps)):
        bins.append(next((bin for bin, until in enumerate(taken_until) if until < number), len(taken_until)))
        taken_until[bins[-1] : bins[-1] + 1] = [needed_until.get(record.inputs + number, number)]
    return bins


@dataclass
class _Record:
    """An operand is an input, or a step's result numbered on from those, or -1 - c for the constant c."""

    inputs: int
    steps: list[tuple[int, ...]] = field(default_factory=list)
    constants: list[np.ndarray] = field(default_factory=list)

    def add(self, operation: int, ndim: int, a: Any, b: Any = None, numbers: Sequence[int] = (0,) * 4) -> Any:
        first = self._operand(a)
        self.steps.append((operation, first, first if b is None else self._operand(b), *numbers))
        return _Symbol(self, self.inputs + len(self.steps) - 1, ndim)

    def _operand(self, operand: Any) -> int:
        if isinstance(operand, _Symbol):
            return operand.value
        self.constants.append(np.array(np.asarray(operand), np.float32, ndmin=4))
        return -len(self.constants)


@dataclass
class _Symbol:
    """Stands for a tensor that depends on the inputs. torch itself computes all that does not."""

    record: _Record
    value: int
    ndim: int

    def __add__(self, other: Any) -> Any:
        return self._with(steps.ADD, other)

    def __mul__(self, other: Any) -> Any:
        return self._with(steps.MULTIPLY, other)

    def __matmul__(self, other: Any) -> Any:
        return self._with(steps.PRODUCT, other)

    def relu(self) -> Any:
        return self._with(steps.MOST, 0)

    def clamp_max(self, most: float) -> Any:
        return self._with(steps.LEAST, most)

    def log(self) -> Any:
        return self.record.add(steps.LOG, self.ndim, self)

    def softmax(self, axis: int) -> Any:
        assert axis == self.ndim - 1
        return self.record.add(steps.SOFTMAX, self.ndim, self)

    def index_select(self, axis: int, index: "_Symbol") -> Any:
        assert (self.ndim, axis) == (2, 0)
        return self.record.add(steps.ROWS, 2, self, index)

    def permute(self, *axes: int) -> Any:
        added = 4 - len(axes)
        numbers = [*range(added), *(added + axis for axis in axes)]
        return self.record.add(steps.PERMUTE, len(axes), self, numbers=numbers)

    def unsqueeze(self, axis: int) -> Any:
        """The leading axis of length 1, which every value has, moves to that place."""
        return self.permute(*range(1, axis + 1), 0, *range(axis + 1, self.ndim + 1))

    def unflatten(self, axis: int, sizes: tuple[int, int]) -> Any:
        assert (axis, sizes[1]) == (self.ndim - 1, -1)
        return self.record.add(steps.SPLIT, self.ndim + 1, self, numbers=(sizes[0], 0, 0, 0))

    def flatten(self, first: int, last: int = -1) -> Any:
        """The last two axes, or the batch's axis and the next, which moves nothing."""
        if (first, last) == (0, 1):
            return _Symbol(self.record, self.value, self.ndim - 1)
        assert (first, last) == (self.ndim - 2, -1)
        return self.record.add(steps.JOIN, self.ndim - 1, self)

    def _with(self, operation: int, other: Any) -> Any:
        return self.record.add(operation, max(self.ndim, getattr(other, "ndim", 0)), self, other)

    @classmethod
    def __torch_function__(
        cls, function: Any, _: Any, operands: Sequence[Any], named: Mapping[str, Any] | None = None
    ) -> Any:
        add = next(operand.record for operand in operands if isinstance(operand, cls)).add
        match operands:
            case [x] if function is functional.dropout:
                return x
            case [x, weight, bias] if function is functional.linear:
                return x @ matrix(weight, bias)
            case [x, _] if function is functional.layer_norm:
                return add(steps.NORM, x.ndim, x)
            case [index, table] if function is functional.embedding:
                return add(steps.ROWS, index.ndim + 1, table, index)
            case [table, index] if function is look_up and index.ndim == 3:
                return add(steps.COLUMNS, 4, table, index)
            case [squares, slots] if function is corner:
                return add(steps.CORNER, 3, squares, slots)
        raise NotImplementedError(f"a program has no step for {function}")
