"""The one way that we compile CPU kernels, and the machine operations that numba has no name for."""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.types.containers import BaseTuple, StructRef, UniTuple
from numba.experimental import structref
from numba.extending import intrinsic, register_jitable
from numba.np.arrayobj import populate_array

Function = TypeVar("Function", bound=Callable[..., Any])

LANES, TILE_ROWS = 32, 4
LINE = 16  # The float32 in a cache line.
_REORDERING = {"reassoc", "contract", "nsz", "arcp"}

_IMPORTS_A_COMPILER = re.compile(rb"^ *(from|import) .*\b(jit|numba|llvmlite)\b", re.MULTILINE)


@cache
def _kernel_sources_digest() -> str:
    """Of every file that can hold kernel code, which is one that imports this module, numba or llvmlite."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return hashlib.sha256(b"\0".join(filter(_IMPORTS_A_COMPILER.search, sources))).hexdigest()[:16]


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))


def _constants(value: Any, names: set[str], seen: set[Any]) -> Iterator[object]:
    """What compiled code that uses `value` has frozen into it. `names` are those that the code reads."""
    value = getattr(value, "py_func", None) or getattr(value, "__wrapped__", value)
    if isinstance(value, FunctionType):
        if value.__module__.startswith(__package__) and value not in seen:
            seen.add(value)
            own = _names(value.__code__)
            for name in sorted(own & value.__globals__.keys()):
                yield from _constants(value.__globals__[name], own, seen)
    elif isinstance(value, ModuleType):
        if value.__name__.startswith(__package__):
            for name in sorted(names & vars(value).keys()):
                yield from _constants(vars(value)[name], names - {name}, seen)
    elif isinstance(value, tuple | BaseTuple):
        yield getattr(value, "fields", None)  # A signature names a named tuple's class, but not its order.
        for each in value:
            yield from _constants(each, names, seen)
    elif isinstance(value, np.ndarray | np.generic):
        yield value.dtype.str, value.shape, value.tobytes()
    elif isinstance(value, int | float | str | bytes):
        yield value
    elif isinstance(value, type):
        yield value.__name__, getattr(value, "_fields", None)


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """numba checks only a kernel's own file, though its machine code holds all that the kernel calls.

    This cache checks every kernel source, and the values of the constants that other files supply.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # The digest is in the files' names, so two releases that share a folder never read each other's code.
        self._stem = f"{self._impl.filename_base}.{_kernel_sources_digest()}"
        self._cache_file = IndexDataCacheFile(
            self.cache_path, self._stem, self._impl.locator.get_source_stamp()
        )

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # On a full disk the kernel still runs, and the next start compiles it again.
            for path in Path(self.cache_path).glob(f"{self._impl.filename_base}.*"):
                if not path.name.startswith(self._stem):
                    path.unlink(missing_ok=True)
            super().save_overload(signature, compiled)

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        constants = list(_constants((self._py_func, *signature), set(), set()))
        return super()._index_key(signature, codegen), hashlib.sha256(repr(constants).encode()).digest()


def _compile(function: Function, **options: Any) -> Function:
    # Serial and without the GIL: numba's own threads would change torch's thread count.
    compiled = numba.njit(**{"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True} | options)(
        function
    )
    with suppress(RuntimeError):  # No writable cache folder, as on a read-only root: compile at each start.
        compiled._cache = _KernelCache(function)  # What `cache=True` does, with our class.
    return cast(Function, compiled)


def _part(function: Function, **options: Any) -> Function:
    """For kernels to call. It gets no code to unpack Python's objects, which is slow to compile."""
    return cast(Function, register_jitable(error_model="numpy", no_cfunc_wrapper=True, **options)(function))


def kernel(function: Function) -> Function:
    """Compile `function`. It has no bounds checks, so its caller vouches for every index."""
    return _compile(function)


def brief_kernel(function: Function) -> Function:
    """As `kernel`, for microseconds of work. It keeps the GIL, which could take milliseconds to win back."""
    return _compile(function, nogil=False)


def vector_kernel(function: Function) -> Function:
    """As `kernel`, but sums may be reordered so that loops vectorise. NaN and infinity keep their meaning."""
    return _compile(function, fastmath=_REORDERING)


def borrowing_kernel(function: Function) -> Function:
    """As `vector_kernel`, for one that makes no array. It counts no references, which are atomic and slow.

    Only kernels may call it.
    """
    return _part(function, fastmath=_REORDERING, _nrt=False)


def inline(function: Function) -> Function:
    """Compile a small helper into each kernel that calls it."""
    return _part(function, forceinline=True)


def inline_vector(function: Function) -> Function:
    """As `inline`, for the body of a `vector_kernel`'s loop."""
    return _part(function, forceinline=True, fastmath=_REORDERING)


@structref.register
class _HeldType(StructRef):  # type: ignore[misc]
    pass


class Held(structref.StructRefProxy):  # type: ignore[misc]
    """What `hold` gives. A kernel reads its `value`."""

    value: Any


structref.define_proxy(Held, _HeldType, ["value"])


@brief_kernel
def hold(value: Any) -> Held:
    """Unpack a tuple of arrays once, which a kernel's call would do at a third of a microsecond for each."""
    return Held(value)


def _popcount(_: Any, value: Any) -> Any:
    """The number of set bits in an int64."""
    return types.int64(types.int64), lambda _, builder, __, args: builder.ctpop(args[0])


def _load_int64(_: Any, address: Any, index: Any) -> Any:
    """Element `index` of the int64 array at `address`, so one call can read an array per request."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.load(builder.gep(builder.inttoptr(args[0], ir.IntType(64).as_pointer()), [args[1]]))

    return types.int64(types.int64, types.int64), emit


def _floats_at(_: Any, address: Any, shape: Any) -> Any:
    """The contiguous float32 array at `address`. Unlike `numba.carray`, it suits a `borrowing_kernel`."""
    kind = types.Array(types.float32, len(shape), "C")

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        array, sizes = context.make_array(kind)(context, builder), cgutils.unpack_tuple(builder, args[1])
        strides = [context.get_constant(types.intp, 4)]
        for size in sizes[:0:-1]:
            strides.insert(0, builder.mul(strides[0], size))
        data = builder.inttoptr(args[0], ir.FloatType().as_pointer())
        populate_array(array, data, sizes, strides, strides[-1], None)
        return array._getvalue()

    return kind(types.int64, UniTuple(types.int64, len(shape))), emit


def _keep(_: Any, a: Any, b: Any) -> Any:
    """Use two arrays, and so keep them alive until here. numba frees one after its last use by name."""
    return types.void(a, b), lambda context, *_: context.get_dummy_value()


def _not_below(_: Any, address: Any, index: Any, least: Any) -> Any:
    """A bit for each of the LANES float32 from `index` on at `address`: set unless it is below `least`."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.FloatType(), LANES)
        first = builder.gep(builder.inttoptr(args[0], ir.FloatType().as_pointer()), [args[1]])
        values = builder.load(builder.bitcast(first, vector.as_pointer()), align=4)
        zeros = ir.Constant(ir.VectorType(ir.IntType(32), LANES), None)
        leasts = builder.insert_element(ir.Constant(vector, None), args[2], ir.IntType(32)(0))
        flags = builder.fcmp_unordered(">=", values, builder.shuffle_vector(leasts, leasts, zeros))
        return builder.zext(builder.bitcast(flags, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(types.int64, types.int64, types.float32), emit


def _tile(height: int, lanes: int) -> Callable[..., Any]:
    def multiply(_: Any, x: Any, weights: Any, start: Any, out: Any, depth: Any, width: Any) -> Any:
        """`start + x @ weights` for `height` rows and `lanes` columns of float32, summed in registers.

        The first four are addresses. A row of `x` has `depth` numbers, and one of `weights` or `out` `width`.
        """
        return types.void(*[types.int64] * 6), emit

    def emit(context: Any, builder: Any, __: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.FloatType(), lanes)
        x, weights, start, out, depth, width = args
        rows = [context.get_constant(types.int64, row) for row in range(height)]
        zeros, fused = ir.Constant(ir.VectorType(ir.IntType(32), lanes), None), ("contract",)

        def at(address: Any, index: Any, kind: Any = vector) -> Any:
            first = builder.gep(builder.inttoptr(address, ir.FloatType().as_pointer()), [index])
            return builder.bitcast(first, kind.as_pointer())

        sums = [cgutils.alloca_once_value(builder, builder.load(at(start, rows[0]), align=4)) for _ in rows]
        with cgutils.for_range(builder, depth) as loop:
            columns = builder.load(at(weights, builder.mul(loop.index, width)), align=4)
            for row, total in zip(rows, sums, strict=True):
                one = builder.load(at(x, builder.add(builder.mul(row, depth), loop.index), ir.FloatType()))
                spread = builder.insert_element(ir.Constant(vector, None), one, ir.IntType(32)(0))
                product = builder.fmul(builder.shuffle_vector(spread, spread, zeros), columns, flags=fused)
                builder.store(builder.fadd(builder.load(total), product, flags=fused), total)
        for row, total in zip(rows, sums, strict=True):
            builder.store(builder.load(total), at(out, builder.mul(row, width)), align=4)
        return context.get_dummy_value()

    return multiply


def _dot_lines(_: Any, a: Any, b: Any, lines: Any) -> Any:
    """The dot product of `lines` times LINE float32 at two addresses, always summed in one order."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        vector, fused = ir.VectorType(ir.FloatType(), LINE), ("contract",)
        total = cgutils.alloca_once_value(builder, ir.Constant(vector, None))
        with cgutils.for_range(builder, args[2]) as loop:
            pointers = (builder.inttoptr(address, vector.as_pointer()) for address in args[:2])
            lines = [builder.load(builder.gep(pointer, [loop.index]), align=4) for pointer in pointers]
            product = builder.fmul(*lines, flags=fused)
            builder.store(builder.fadd(builder.load(total), product, flags=fused), total)
        sums, half = builder.load(total), LINE
        while half := half // 2:
            low, high = (
                ir.Constant(ir.VectorType(ir.IntType(32), half), list(range(first, first + half)))
                for first in (0, half)
            )
            sums = builder.fadd(*(builder.shuffle_vector(sums, sums, part) for part in (low, high)))
        return builder.extract_element(sums, ir.IntType(32)(0))

    return types.float32(types.int64, types.int64, types.int64), emit


def _larger(_: Any, a: Any, b: Any) -> Any:
    """`max` of two float32 that are not NaN. Unlike Python's, it lets a loop vectorise."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType()] * 2)
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.maxnum.f32")
        return builder.call(function, args, fastmath=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), emit


def _prefetch(_: Any, address: Any) -> Any:
    """Start to load the cache line at `address`, which need not be valid."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        word, pointer = ir.IntType(32), builder.inttoptr(args[0], ir.IntType(8).as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, word(0), word(3), word(1)])  # To read, into every cache, as data.
        return context.get_dummy_value()

    return types.void(types.int64), emit


def _widest_vectors(_: Any) -> Any:
    """Let the calling kernel's loops use 512 bits. On Intel's processors the compiler would stop at 256."""

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        # llvmlite's own `add` takes only the attributes that it lists.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')
        return context.get_dummy_value()

    return types.void(), emit


widest_vectors: Callable[[], None] = intrinsic(_widest_vectors)
multiply_tile: Callable[..., None] = intrinsic(_tile(TILE_ROWS, LANES))
multiply_row: Callable[..., None] = intrinsic(_tile(1, LANES))
multiply_wide_row: Callable[..., None] = intrinsic(_tile(1, 2 * LANES))
dot_lines: Callable[[Any, Any, int], np.float32] = intrinsic(_dot_lines)
larger: Callable[[Any, Any], np.float32] = intrinsic(_larger)
prefetch: Callable[[Any], None] = intrinsic(_prefetch)
floats_at: Callable[[Any, tuple[int, ...]], np.ndarray] = intrinsic(_floats_at)
keep: Callable[[Any, Any], None] = intrinsic(_keep)
not_below: Callable[[Any, Any, Any], int] = intrinsic(_not_below)
popcount: Callable[[Any], int] = intrinsic(_popcount)
load_int64: Callable[[Any, Any], int] = intrinsic(_load_int64)
