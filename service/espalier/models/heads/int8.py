"""A bound from 8-bit arithmetic, which prunes also where rows form no clusters.

With w a row and z a state, both centred and in a basis that suits them, q the quantised row and e the
quantisation errors, the integer product misses w·z by at most |e_w|·|z| + |q|·|e_z|. That holds for any
state. Calibration chooses the basis, and so affects only how tight the bound is.
"""

import sys

import torch
from torch import Tensor

from espalier.errors import Damaged
from espalier.models.heads.bounded import BoundedHead, Bounds
from espalier.models.heads.dense import OutputLayer
from espalier.models.heads.tiles import quantize, tiles_for
from espalier.models.heads.x86 import BLOCK, TILE


class Int8Head(BoundedHead):
    name = "int8"
    first_budget = sys.maxsize  # The lower bounds are tight, so one round finds all the tiles that must open.

    def __init__(self, layer: OutputLayer, epsilon: float, groups: Tensor, **stored: Tensor) -> None:
        """`stored` is what `fitting.fit_int8` makes. A group is a tile of its quantised rows."""
        super().__init__(layer, epsilon, groups)
        self._stored = stored
        self._centre = stored["centre"]  # float64 [width]: the mean state.
        self._basis = stored["basis"]  # float64 [width, padded width + 1]. The last column is the mean row.
        self._errors = stored["errors"]  # [2, tiles]: the largest |e_w| and |q| in each tile.
        codes, scales, offsets = stored["codes"], stored["scales"], stored["offsets"]
        rows, width = len(self.sizes) * TILE, self._basis.shape[-1] - 1
        # The x86 kernel reads these by address.
        if (
            width % BLOCK
            or (codes.dtype, codes.shape) != (torch.int8, (rows, width))
            or not scales.shape == offsets.shape == (rows,)
        ):
            raise Damaged("the int8 head's arrays do not fit one another")
        self._tiles = tiles_for(codes, scales, offsets)
        self._centre_norm = float(self._centre.norm())

    def bounds(self, states: Tensor) -> Bounds:
        # In float64, so that the change of basis needs no allowance of its own.
        moved = ((states - self._centre) @ self._basis).float()
        z, shift = moved[:, :-1], moved[:, -1:]
        codes, scales, missed = quantize(z)
        top, mass = self._tiles.reduce(codes, scales)
        error = self.allowance(states.norm(dim=1, keepdim=True) + self._centre_norm)
        error.addmm_(torch.stack([z.norm(dim=1), missed], 1), self._errors, alpha=1.01)  # 1%: their rounding.
        error += shift.abs() / 2**20
        above = shift + error
        return Bounds(top + above, mass + (shift - error - self._tiles.excess), mass + above)

    def tensors(self) -> dict[str, Tensor]:
        return {"groups": self.groups, **self._stored}
