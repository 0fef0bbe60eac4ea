"""What this CPU's vector unit offers, and the few LLVM idioms that the heads' kernels are made of."""

from typing import Any

from llvmlite import ir
from numba.core.registry import cpu_target

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
AVX2, AVX512, VNNI = (f"+{name}" in _FEATURES for name in ("avx2", "avx512bw", "avx512vnni"))

WORD, INDEX = ir.IntType(32), ir.IntType(64)


def element(builder: Any, address: Any, kind: Any, step: Any, stride: int = 1, offset: int = 0) -> Any:
    """A pointer to number `step * stride + offset` in the array of `kind` at an integer `address`."""
    number = builder.add(builder.mul(step, INDEX(stride)), INDEX(offset))
    return builder.gep(builder.inttoptr(address, kind.as_pointer()), [number])


def shuffle(builder: Any, first: Any, second: Any, places: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(WORD, len(places))(places))


def broadcast(builder: Any, value: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, WORD(0))
    return shuffle(builder, first, first, [0] * lanes)


def call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    """The LLVM intrinsic of that name."""
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, operands)
