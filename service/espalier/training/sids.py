"""Semantic IDs: codes from residual k-means name a group of similar items, and a last code names a member."""

import math
import warnings

import numpy as np

from espalier.arrays import Floats, Ints
from espalier.errors import InvalidInput
from espalier.jit import kernel

_GROUP_SIZE = 48  # On average, in all but small catalogs.
_MAX_CODES = 512
_SLACK = 2.0  # No group outgrows the average by more than this factor.
_MAX_GIVEN_GROUP = 256
_MAX_GIVEN_CODE = 2**16 - 1
_FITTED_PER_CODE = 200
_CHUNK = 20_000


def plan_codes(items: int) -> tuple[int, ...]:
    """Codes at each level that names a group."""
    groups = math.ceil(items / min(_GROUP_SIZE, math.sqrt(items)))
    levels = max(1, math.ceil(math.log(groups, _MAX_CODES)))
    return (math.ceil(groups ** (1 / levels)),) * levels


def make_sids(features: Floats, seed: int) -> Ints:
    """A distinct SID for each row of `features`, which are overwritten by their residuals."""
    from sklearn.cluster import KMeans  # Here, so that a bare GPU host can make a random model.
    from sklearn.exceptions import ConvergenceWarning

    plan = plan_codes(len(features))
    rng = np.random.default_rng(seed)
    if not features.shape[1]:
        features = rng.random((len(features), 1), np.float32)
    sids = np.zeros((len(features), len(plan) + 1), np.int32)
    parents = np.zeros(len(features), np.int64)
    for level, codes in enumerate(plan):
        with warnings.catch_warnings(
            action="ignore", category=ConvergenceWarning
        ):  # Fewer distinct rows than codes.
            fitted = features[rng.permutation(len(features))[: _FITTED_PER_CODE * codes]]
            centres = KMeans(codes, max_iter=20, random_state=seed).fit(fitted).cluster_centers_
        children = math.prod(plan[: level + 1])
        capacity = math.ceil(_SLACK ** ((level + 1) / len(plan)) * len(features) / children)
        room = np.full((children // codes, codes), capacity)
        for rows in np.array_split(rng.permutation(len(features)), math.ceil(len(features) / _CHUNK)):
            distances = (centres**2).sum(1) - 2 * features[rows] @ centres.T
            sids[rows, level] = chosen = _nearest_with_room(distances, parents[rows], room)
            features[rows] -= centres[chosen]
        parents = parents * codes + sids[:, level]
    sids[:, -1] = _rank_within(parents)
    return sids


def complete_sids(given: Ints, features: Floats) -> Ints:
    """Keep the SIDs in `given`, and let each item whose row is all -1 join the most similar siblings.

    SIDs come out equally long, and at least two codes long: a short one goes on with an end code.
    """
    from scipy import sparse
    from sklearn.metrics import pairwise_distances_argmin

    missing = given[:, 0] < 0
    if missing.all():
        raise InvalidInput("none of the items has one of the given SIDs; do the item IDs match?")
    if given.max() > _MAX_GIVEN_CODE:
        raise InvalidInput(f"SID code {given.max()} is above the limit of {_MAX_GIVEN_CODE}")
    if given.shape[1] == 1:
        given = np.pad(given, ((0, 0), (0, 1)))
    sids = np.where(given < 0, given.max(0) + 1, given).astype(np.int32)
    if missing.any():
        known = np.flatnonzero(~missing)
        prefixes, parents = np.unique(sids[known, :-1], axis=0, return_inverse=True)
        shares = (1 / np.bincount(parents)[parents]).astype(np.float32)
        centres = sparse.csr_array((shares, (parents, known)), (len(prefixes), len(sids))) @ features
        joined = np.arange(missing.sum()) % len(prefixes)
        described = features[missing].any(1)
        if described.any():
            joined[described] = pairwise_distances_argmin(features[missing][described], centres)
        next_code = np.zeros(len(prefixes), np.int32)
        np.maximum.at(next_code, parents, sids[known, -1] + 1)
        sids[missing] = np.column_stack([prefixes[joined], next_code[joined] + _rank_within(joined)])
    return sids


def group_codes_of(sids: Ints) -> tuple[int, ...]:
    """Codes at the fewest leading levels that make small groups. The first level has one more, kept free."""
    sizes = (int(sids[:, 0].max()) + 2, *(sids[:, 1:].max(0) + 1).tolist())
    groups = np.zeros(len(sids), np.int64)
    for levels in range(1, len(sizes)):
        _, groups, members = np.unique(
            groups << 32 | sids[:, levels - 1], return_inverse=True, return_counts=True
        )
        if members.max() <= _MAX_GIVEN_GROUP or math.prod(sizes[: levels + 1]) >= 2**62:
            break
    return sizes[:levels]


def _rank_within(groups: Ints) -> Ints:
    """For each element, how many earlier ones are in its group."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


@kernel
def _nearest_with_room(distances: Floats, parents: Ints, room: Ints) -> Ints:
    chosen = np.empty(len(distances), np.int32)
    for row in range(len(distances)):
        left, best = room[parents[row]], -1
        for code in range(len(left)):
            if left[code] > 0 and (best < 0 or distances[row, code] < distances[row, best]):
                best = code
        left[best] -= 1
        chosen[row] = best
    return chosen
