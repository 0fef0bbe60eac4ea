"""Quantised rows in tiles, and their product with quantised states, reduced to two numbers per tile."""

import math

import torch
from torch import Tensor

from espalier.models.heads import vectors, x86
from espalier.models.heads.x86 import BLOCK, LARGEST, LONGEST_LANE, TILE

_STATES_AT_ONCE = 256


def quantize(points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`points` [n, a multiple of BLOCK] as int8 codes, a scale each, and the norm of what those miss.

    The scales keep within the limits under which the x86 kernel's 16-bit sums cannot overflow.
    """
    lanes = torch.linalg.vector_norm(points.reshape(len(points), -1, BLOCK // 4, 2, 2), dim=(2, 4))
    rounded_up = math.sqrt(BLOCK // 2) / 2  # The most that rounding adds to a lane's norm.
    scales = torch.maximum(points.abs().amax(1) / LARGEST, lanes.amax((1, 2)) / (LONGEST_LANE - rounded_up))
    scales = scales.clamp_(min=1e-12)[:, None]  # Below this, the squares in a norm could vanish.
    codes = (points / scales).round_()
    return codes.to(torch.int8), scales[:, 0], torch.addcmul(points, codes, scales, value=-1).norm(dim=1)


class Tiles:
    """Row r's logit is about (codes[r]·state's codes) x scales[r] x the state's scale + offsets[r]."""

    excess = 0.0  # The most by which `reduce` overstates a log mass.

    def __init__(self, codes: Tensor, scales: Tensor, offsets: Tensor) -> None:
        self._codes, self._scales, self._offsets = codes, scales, offsets

    def reduce(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """[states, tiles] twice: the largest logit, and the log of the sum of exponentials."""
        tops, masses = [], []
        for some, their_scales in zip(
            codes.split(_STATES_AT_ONCE), scales.split(_STATES_AT_ONCE), strict=True
        ):
            padded = torch.nn.functional.pad(some, (0, 0, 0, -len(some) % 32))  # CUDA needs over 16 rows.
            products = torch._int_mm(padded, self._codes.T)[: len(some)]
            logits = torch.addcmul(self._offsets, products * their_scales[:, None], self._scales)
            tops.append(logits.unflatten(1, (-1, TILE)).amax(2))
            masses.append(logits.unflatten(1, (-1, TILE)).logsumexp(2))
        return torch.cat(tops), torch.cat(masses)


class X86Tiles(Tiles):
    """The same without ever storing the logits.

    torch's int8 product is slow on a CPU with AVX2 alone: with it, a T5 request takes nine times as long.
    """

    excess = x86.EXCESS

    def __init__(self, codes: Tensor, scales: Tensor, offsets: Tensor) -> None:
        self._arrays = x86.pack(codes.numpy()), scales.numpy(), offsets.numpy()

    def reduce(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        top, mass = x86.reduce_tiles(*self._arrays, codes.contiguous().numpy(), scales.contiguous().numpy())
        return torch.from_numpy(top), torch.from_numpy(mass).log_().add_(torch.from_numpy(top))


def tiles_for(codes: Tensor, scales: Tensor, offsets: Tensor) -> Tiles:
    return (X86Tiles if codes.is_cpu and vectors.AVX2 else Tiles)(codes, scales, offsets)
