"""The one way that we compile CPU kernels, and the machine operations that numba has no name for."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

LANES = 32


def _compile(function: Function, **options: Any) -> Function:
    # Serial and without the GIL: numba's own threads would change torch's thread count.
    options = {"nogil": True, "error_model": "numpy"} | options
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # No writable cache folder, as on a read-only root: compile at each start.
        return cast(Function, numba.njit(**options)(function))


def kernel(function: Function) -> Function:
    """Compile `function`. It has no bounds checks, so its caller vouches for every index."""
    return _compile(function)


def brief_kernel(function: Function) -> Function:
    """As `kernel`, for microseconds of work. It keeps the GIL, which could take milliseconds to win back."""
    return _compile(function, nogil=False)


def vector_kernel(function: Function) -> Function:
    """As `kernel`, but sums may be reordered so that loops vectorise. NaN and infinity keep their meaning."""
    return _compile(function, fastmath={"reassoc", "contract", "nsz", "arcp"})


def inline(function: Function) -> Function:
    """Compile a small helper into each kernel that calls it."""
    return _compile(function, forceinline=True)


def _popcount(_: Any, value: Any) -> Any:
    """The number of set bits in an int64."""
    return types.int64(types.int64), lambda _, builder, __, args: builder.ctpop(args[0])


def _load_int64(_: Any, address: Any, index: Any) -> Any:
    """Element `index` of the int64 array at `address`, so one call can read an array per request."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.load(builder.gep(builder.inttoptr(args[0], ir.IntType(64).as_pointer()), [args[1]]))

    return types.int64(types.int64, types.int64), emit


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


def _widest_vectors(_: Any) -> Any:
    """Let the calling kernel's loops use 512 bits. On Intel's processors the compiler would stop at 256."""

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        # llvmlite's own `add` takes only the attributes that it lists.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')
        return context.get_dummy_value()

    return types.void(), emit


widest_vectors: Callable[[], None] = intrinsic(_widest_vectors)
not_below: Callable[[Any, Any, Any], int] = intrinsic(_not_below)
popcount: Callable[[Any], int] = intrinsic(_popcount)
load_int64: Callable[[Any, Any], int] = intrinsic(_load_int64)
