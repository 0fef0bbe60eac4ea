"""Building the bounded heads, once, when a model is imported."""

import torch
from torch import Tensor

from espalier.models.heads.cluster import ClusterHead
from espalier.models.heads.dense import OutputLayer
from espalier.models.heads.int8 import Int8Head
from espalier.models.heads.tiles import quantize
from espalier.models.heads.x86 import BLOCK, TILE

_BAND = 16 * TILE  # Rows of like mass, among which those of like error share a tile.
_NO_ROW = -1e30  # The logit of the padding in the last tile.


def fit_clusters(
    layer: OutputLayer, always: Tensor, epsilon: float, clusters: int, *, spherical: bool = False
) -> ClusterHead:
    """Group the rows other than `always` by k-means: on their directions alone if `spherical`."""
    from sklearn.cluster import MiniBatchKMeans  # Here, so that a bare GPU host can fit the int8 head.

    rest = _other_rows(layer, always)
    points = layer.weight[rest].cpu()
    if spherical:
        points = torch.nn.functional.normalize(points)
    clusters = min(clusters, len(rest))
    means = MiniBatchKMeans(clusters, max_iter=2, batch_size=4096, init_size=6 * clusters, random_state=0)
    labels = torch.from_numpy(means.fit_predict(points.numpy())).to(rest.device)
    return ClusterHead(layer, epsilon, _groups(layer, rest, labels.unique(return_inverse=True)[1]))


def fit_int8(layer: OutputLayer, always: Tensor, epsilon: float, states: Tensor) -> Int8Head:
    """Quantise the rows other than `always`, in the basis that suits `states` [n, width] best."""
    rest = _other_rows(layer, always)
    centre = states.double().mean(0)
    mean_row = layer.weight[rest].mean(0).double()
    to_states, to_rows = _balanced_bases(_covariance(states), _covariance(layer.weight[rest]))
    bands = []
    for rows in _heaviest_first(layer, rest, states).tensor_split(_band_edges(len(rest))):
        weight = layer.weight[rows].double()
        codes, scales, missed = quantize(((weight - mean_row) @ to_rows).float())
        offsets = (weight @ centre + layer.bias[rows]).float()
        errors = torch.stack([missed, codes.float().norm(dim=1) * scales], 1)
        order = errors[:, 1].argsort()
        bands.append([part[order] for part in (rows, codes, scales, offsets, errors)])
    rows, codes, scales, offsets, errors = map(torch.cat, zip(*bands, strict=True))
    return Int8Head(
        layer,
        epsilon,
        _groups(layer, rows, torch.arange(len(rows), device=rows.device) // TILE),
        centre=centre,
        basis=torch.cat([to_states, mean_row[:, None]], 1),
        codes=_whole_tiles(codes, 0),
        scales=_whole_tiles(scales, 0),
        offsets=_whole_tiles(offsets, _NO_ROW),
        errors=_whole_tiles(errors, 0).view(-1, TILE, 2).amax(1).T.contiguous(),
    )


def _balanced_bases(of_states: Tensor, of_rows: Tensor) -> tuple[Tensor, Tensor]:
    """Maps for states and rows, [width, whole blocks], that keep products and equate covariances.

    That minimises |w|·|z|, to which the error is proportional. A random rotation then spreads every vector
    evenly over the dimensions, so that no large entry sets a coarse scale.
    """
    root = torch.linalg.cholesky(of_states)
    spectrum, axes = torch.linalg.eigh(root.T @ of_rows @ root)
    to_rows = root @ axes * spectrum**-0.25
    width = len(root)
    noise = torch.randn(width + -width % BLOCK, width, generator=torch.Generator().manual_seed(0))
    rotation = torch.linalg.qr(noise.to(root)).Q.T
    return torch.linalg.inv(to_rows).T @ rotation, to_rows @ rotation


def _covariance(vectors: Tensor) -> Tensor:
    """In float64, and with a floor under it, so that directions that were not seen stay usable."""
    mean = vectors.mean(0)
    centred = (block - mean for block in vectors.split(_BAND))
    covariance = sum(((block.T @ block).double() for block in centred), mean.new_zeros(())) / len(vectors)
    variances = covariance.diagonal()  # A few are huge in language models, so each sets its own floor.
    return covariance + torch.diag(1e-3 * (variances + variances.median()) + 1e-10)


def _heaviest_first(layer: OutputLayer, rows: Tensor, states: Tensor) -> Tensor:
    """`rows` by their share of the softmax, so that those which are often opened lie in few tiles."""
    sample = states[:: len(states) // 128 + 1]
    mass = layer.logits(sample).log_softmax(1).logsumexp(0)
    return rows[mass[rows].argsort(descending=True)]


def _band_edges(rows: int) -> list[int]:
    """The first bands are narrow, since the heaviest rows are opened by most states."""
    return [edge for edge in (TILE, 2 * TILE, 4 * TILE, 8 * TILE, *range(_BAND, rows, _BAND)) if edge < rows]


def _whole_tiles(values: Tensor, padding: float) -> Tensor:
    return torch.cat([values, values.new_full((-len(values) % TILE, *values.shape[1:]), padding)])


def _other_rows(layer: OutputLayer, always: Tensor) -> Tensor:
    rows = torch.arange(len(layer), device=always.device)
    return rows[~torch.isin(rows, always)]


def _groups(layer: OutputLayer, rows: Tensor, labels: Tensor) -> Tensor:
    return rows.new_full((len(layer),), -1).index_put_((rows,), labels)
