"""CSV-Decode's bound: no logit in a cluster exceeds centroid·h + radius·|h| + the cluster's largest bias."""

import torch
from torch import Tensor

from espalier.models.heads.bounded import BoundedHead, Bounds
from espalier.models.heads.dense import OutputLayer

_ROWS_AT_ONCE = 4096


class ClusterHead(BoundedHead):
    """Centroids and radii are measured here, on the very rows that are scored, so any grouping is sound."""

    name = "cluster"

    def __init__(self, layer: OutputLayer, epsilon: float, groups: Tensor) -> None:
        super().__init__(layer, epsilon, groups)
        self._centroids = self._group_mean(layer.weight)
        self._mean_bias = self._group_mean(layer.bias[:, None])[:, 0]
        self._top_bias = self.group_max(layer.bias)
        self._log_sizes = self.sizes.log()
        blocks = zip(layer.weight.split(_ROWS_AT_ONCE), groups.split(_ROWS_AT_ONCE), strict=True)
        self.radii = self.group_max(
            torch.cat([(rows - self._centroids[of]).norm(dim=1) for rows, of in blocks])
        )

    def bounds(self, states: Tensor) -> Bounds:
        norms = states.norm(dim=1, keepdim=True)
        centre = states @ self._centroids.T
        allowance = self.allowance(norms)
        # The product is one rounded sum. Radius x norm holds two more, each of up to twice its size.
        ceiling = centre + norms * self.radii + self._top_bias + 3 * allowance
        # By Jensen's inequality, a cluster has at least the mass that it would have at its mean logit.
        low = centre + self._mean_bias + self._log_sizes - allowance
        return Bounds(ceiling, low, ceiling + self._log_sizes)

    def tensors(self) -> dict[str, Tensor]:
        return {"groups": self.groups}

    def _group_mean(self, values: Tensor) -> Tensor:
        sums = values.new_zeros(len(self.sizes) + 1, values.shape[1], dtype=torch.float64)
        for rows, of in zip(values.split(_ROWS_AT_ONCE), self.groups.split(_ROWS_AT_ONCE), strict=True):
            sums.index_add_(0, of + 1, rows.double())
        return (sums[1:] / self.sizes[:, None]).float()
