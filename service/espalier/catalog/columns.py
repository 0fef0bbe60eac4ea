"""One attribute of every item, as a flat array of fixed-width cells. There is one class per kind."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from espalier.arrays import Bools, Ints
from espalier.catalog.schema import Kind
from espalier.catalog.strings import END, StringPool, binary_array, buffers_of, with_room, writable
from espalier.catalog.values import EXACT_BELOW, FIRST_TIME, LAST_TIME, format_time, from_json
from espalier.errors import InvalidInput

Cells: TypeAlias = NDArray[Any]
Rows: TypeAlias = Ints | slice

_END = bytes([END])


class Column(ABC):
    kind: ClassVar[Kind]
    null: ClassVar[float]

    def __init__(self, cells: Cells) -> None:
        self.cells = writable(cells)  # May be longer than the table: the rest is room for new items.

    @classmethod
    def blank(cls, size: int) -> Self:
        column = cls.from_arrow(pa.nulls(0, cls.kind.arrow))
        column.cells = with_room(column.cells, size)
        column.cells[:size] = cls.null
        return column

    @classmethod
    @abstractmethod
    def from_arrow(cls, array: pa.Array) -> Self: ...

    def at(self, rows: Rows) -> Cells:
        return self.cells[rows]

    def filled(self, rows: Rows, products: Ints | None) -> Cells:
        """The cells of `rows`, with each null taken from its row of `products`, if there are variants."""
        cells = self.at(rows)
        return cells if products is None else np.where(self.present(cells), cells, self.cells.take(products))

    def present(self, cells: Cells) -> Bools:
        return np.asarray(cells != self.null)

    def set(self, row: int, value: Any) -> None:
        self.cells[row] = self.null if value is None else value

    def take(self, rows: Ints) -> Self:
        return type(self)(self.cells[rows])

    @abstractmethod
    def to_json(self, cells: Cells) -> list[Any]: ...

    def to_arrow(self, cells: Cells) -> pa.Array:
        return pa.array(cells, mask=~self.present(cells)).cast(self.kind.arrow)

    def check(self, size: int) -> None:
        """Raise ValueError unless the first `size` cells, which came from a file, are values of this kind."""
        if self.cells.dtype != self.blank(0).cells.dtype or len(self.cells) < size:
            raise ValueError("a column has the wrong type or length")
        if not self._holds_values(self.cells[:size]):
            raise ValueError(f"a column holds what no {self.kind} can be")

    @abstractmethod
    def _holds_values(self, cells: Cells) -> bool: ...

    def nbytes(self, size: int) -> int:
        return size * self.cells.itemsize


class NumberColumn(Column):
    kind, null = Kind.NUMBER, np.nan

    @classmethod
    def from_arrow(cls, array: pa.Array) -> Self:
        numbers = array.cast(pa.float64(), safe=False)
        if pa.types.is_integer(array.type):
            for whole in array.filter(pc.greater_equal(pc.abs(numbers), EXACT_BELOW)).unique().to_pylist():
                from_json(cls.kind, whole)
        column = cls(numbers.to_numpy(zero_copy_only=False))
        column.cells[np.isinf(column.cells)] = np.nan
        return column

    def present(self, cells: Cells) -> Bools:
        return np.asarray(cells == cells)

    def to_json(self, cells: Cells) -> list[Any]:
        return [cell if cell == cell else None for cell in cells.tolist()]

    def _holds_values(self, cells: Cells) -> bool:
        return not np.isinf(cells).any()


class BooleanColumn(Column):
    kind, null = Kind.BOOLEAN, -1

    @classmethod
    def from_arrow(cls, array: pa.Array) -> Self:
        return cls(array.cast(pa.int8()).fill_null(cls.null).to_numpy())

    def to_json(self, cells: Cells) -> list[Any]:
        return [cell == 1 if cell >= 0 else None for cell in cells.tolist()]

    def _holds_values(self, cells: Cells) -> bool:
        return _within(cells, self.null, 1)


class TimeColumn(Column):
    kind, null = Kind.TIME, -(2**63)

    @classmethod
    def from_arrow(cls, array: pa.Array) -> Self:
        options = pc.CastOptions(cls.kind.arrow, allow_time_truncate=True)
        column = cls(array.cast(options=options).cast(pa.int64()).fill_null(cls.null).to_numpy())
        if not column._holds_values(column.cells):
            raise InvalidInput("a time lies outside the years 1 to 9999")
        return column

    def _holds_values(self, cells: Cells) -> bool:
        return _within(cells[self.present(cells)], FIRST_TIME, LAST_TIME)

    def to_json(self, cells: Cells) -> list[Any]:
        return [format_time(cell) if cell != self.null else None for cell in cells.tolist()]


class TextColumn(Column):
    """A cell is a code in a pool of the distinct values. Values that fall out of use stay until `take`."""

    kind, null = Kind.TEXT, -1

    def __init__(self, cells: Cells, pool: StringPool) -> None:
        super().__init__(cells)
        self.pool = pool

    @classmethod
    def from_arrow(cls, array: pa.Array) -> Self:
        if pa.types.is_dictionary(array.type):
            codes, strings = array.indices, cls._pack(array.dictionary)
        else:
            encoded = cls._pack(array).dictionary_encode()
            codes, strings = encoded.indices, encoded.dictionary
        if strings.null_count:
            return cls.from_arrow(array.dictionary_decode())
        return cls(codes.cast(pa.int32()).fill_null(cls.null).to_numpy(), StringPool.of(strings))

    def set(self, row: int, value: Any) -> None:
        self.cells[row] = self.null if value is None else self.pool.intern(self._encode(value))

    def take(self, rows: Ints) -> Self:
        cells = self.cells[rows]
        used = np.zeros(len(self.pool) + 1, np.bool_)  # A null's -1 lands on the extra last place.
        used[cells] = True
        renumbered = np.cumsum(used, dtype=np.int32) - 1
        renumbered[-1] = self.null
        return type(self)(renumbered[cells], StringPool.of(self.pool.to_arrow().filter(used[:-1])))

    def to_json(self, cells: Cells) -> list[Any]:
        strings = iter(self.pool.get(cells[cells >= 0]))
        return [self._decode(next(strings)) if cell >= 0 else None for cell in cells.tolist()]

    def strings(self, cells: Cells) -> pa.Array:
        """The pool's string for each cell, as large_binary."""
        codes = pa.array(cells, mask=cells < 0)
        return self.pool.to_arrow().take(codes)

    def to_arrow(self, cells: Cells) -> pa.Array:
        return self._unpack(self.strings(cells)).cast(self.kind.arrow)

    def _holds_values(self, cells: Cells) -> bool:
        self._unpack(self.pool.to_arrow()).validate(full=True)
        return _within(cells, self.null, len(self.pool) - 1)

    def nbytes(self, size: int) -> int:
        return super().nbytes(size) + self.pool.nbytes

    @staticmethod
    def _encode(value: Any) -> bytes:
        return str.encode(value)

    @staticmethod
    def _decode(string: bytes) -> Any:
        return string.decode()

    @staticmethod
    def _pack(values: pa.Array) -> pa.Array:
        return values.cast(pa.large_binary())

    @staticmethod
    def _unpack(strings: pa.Array) -> pa.Array:
        return strings.view(pa.large_string())


class ListColumn(TextColumn):
    """A whole list is one string of the pool: its elements, each followed by the byte END."""

    kind = Kind.LIST

    @staticmethod
    def _encode(value: Any) -> bytes:
        return b"".join([element.encode() + _END for element in value])

    @staticmethod
    def _decode(string: bytes) -> Any:
        return [element.decode() for element in string.split(_END)[:-1]]

    @staticmethod
    def _pack(values: pa.Array) -> pa.Array:
        if values.flatten().null_count:
            raise InvalidInput("a list holds a null")
        lists = values.cast(pa.large_list(pa.large_binary()))
        end, empty = pa.scalar(_END, pa.large_binary()), pa.scalar(b"", pa.large_binary())
        ending = pc.if_else(pc.greater(pc.list_value_length(lists), 0), end, empty)
        return pc.binary_join_element_wise(pc.binary_join(lists, end), ending, empty)

    @staticmethod
    def _unpack(strings: pa.Array) -> pa.Array:
        data, offsets = buffers_of(strings)
        ends = np.flatnonzero(data == END)
        bounds = np.concatenate([np.zeros(1, np.int64), ends - np.arange(len(ends))])
        elements = binary_array(data[data != END], bounds).view(pa.large_string())
        return pa.LargeListArray.from_arrays(np.searchsorted(ends, offsets), elements, mask=strings.is_null())


class IdColumn(TextColumn):
    """IDs are distinct, so a row's code is its own number, and no cells are stored."""

    def __init__(self, pool: StringPool) -> None:
        self.pool = pool

    def at(self, rows: Rows) -> Cells:
        if isinstance(rows, slice):
            return np.arange(*rows.indices(len(self.pool)), dtype=np.int32)
        return rows.astype(np.int32)

    def filled(self, rows: Rows, products: Ints | None) -> Cells:
        """To a filter, `id` is the product's."""
        return self.at(rows if products is None else products)


class VariantIdColumn(IdColumn):
    def filled(self, rows: Rows, products: Ints | None) -> Cells:
        """A variant's own ID, and null for a product."""
        cells = self.at(rows)
        return np.where(cells == (cells if products is None else products), np.int32(self.null), cells)


COLUMNS: dict[Kind, type[Column]] = {
    column.kind: column for column in (NumberColumn, TextColumn, BooleanColumn, TimeColumn, ListColumn)
}


def _within(cells: Cells, least: float, most: float) -> bool:
    return not len(cells) or bool(least <= cells.min() and cells.max() <= most)


def contiguous(chunked: pa.ChunkedArray) -> pa.Array:
    """One array, with 64-bit offsets where its chunks together could overflow 32."""
    if chunked.num_chunks <= 1:
        return chunked.chunk(0) if chunked.num_chunks else pa.nulls(0, chunked.type)
    wide = {pa.string(): pa.large_string(), Kind.LIST.arrow: pa.large_list(pa.large_string())}
    return chunked.cast(wide.get(chunked.type, chunked.type)).combine_chunks()


def read_column(table: pa.Table, name: str, kind: Kind) -> Column:
    try:
        return COLUMNS[kind].from_arrow(contiguous(table[name]))
    except (InvalidInput, pa.ArrowInvalid) as error:
        raise InvalidInput(f"column {name!r}: {error}") from None
