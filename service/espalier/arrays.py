"""Short names for the numpy arrays that cross module boundaries, and how stored ones are opened."""

from pathlib import Path
from tokenize import TokenError
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from espalier.errors import Damaged

Bools: TypeAlias = NDArray[np.bool_]
Ints: TypeAlias = NDArray[np.integer[Any]]
Floats: TypeAlias = NDArray[np.floating[Any]]


def frozen(array: NDArray[Any]) -> NDArray[Any]:
    """A contiguous, read-only view. Built and mapped arrays then share one compilation of each kernel."""
    view = np.ascontiguousarray(array).view(np.ndarray)
    view.flags.writeable = False
    return view


def spread(values: Ints, at: Bools) -> Ints:
    """The rows of `values` at the places that `at` marks, and -1 at the others."""
    result = np.full((len(at), *values.shape[1:]), -1, values.dtype)
    result[at] = values
    return result


def map_tensors(path: Path) -> dict[str, NDArray[Any]]:
    """The arrays of a safetensors file, mapped so that processes share them. Its numpy loader would copy."""
    from safetensors.torch import load_file

    return {name: tensor.numpy() for name, tensor in load_file(path).items()}


def read_array(path: Path, dimensions: int, *types: type[np.generic]) -> NDArray[Any]:
    """Map the `.npy` file at `path`, which must hold one of `types`."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (FileNotFoundError, ValueError, TypeError, OverflowError, SyntaxError, TokenError):
        raise Damaged(f"{path} is missing, or is not a whole array") from None
    if array.ndim != dimensions or array.dtype not in types:
        raise Damaged(f"{path} holds an array of the wrong type or shape")
    return frozen(array)


def aligned(array: NDArray[Any]) -> NDArray[Any]:
    """A contiguous copy that starts a cache line. A vector that lies across two is slower to load."""
    room = np.empty(array.nbytes + 64, np.uint8)
    copy = room[-room.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
