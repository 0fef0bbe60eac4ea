"""The strengths of `similar` and `together`, worked out here for every item with dense arrays."""

from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa

from espalier.models.builtin.companions import Companions
from espalier.models.builtin.items import LOOKALIKES
from espalier.models.builtin.sparse import SparseRows
from espalier.training.features import as_matrix
from tests.models.test_builtin import KNOWN, model_of
from tests.support.engine import ask


@cache
def with_random_companions(ids):
    """The model with every part, with these IDs for its items. Every third has no companions."""
    model, random = model_of("every part"), np.random.default_rng(0)
    counts = np.where(np.arange(KNOWN) % 3, 30, 0)
    items = np.concatenate([random.permutation(KNOWN)[:count] for count in counts]).astype(np.int32)
    weights = random.normal(0.05, 0.05, len(items)).astype(np.float32)
    bases = random.uniform(0, 0.02, KNOWN).astype(np.float32)
    companions = Companions(np.append(0, counts.cumsum()), items, weights, counts.astype(np.int32), bases)
    ids = pa.array(ids, pa.large_string())
    return model.changed(known=replace(model.known, ids=ids, companions=companions))


def strengths_of(snapshot, shelf, anchors, items):
    model = snapshot.default.model
    known, width = {id: row for row, id in enumerate(model.ids.to_pylist())}, len(model.content.vocabulary)
    ids, terms = [item["id"] for item in items], model.content.vectors(pa.Table.from_pylist(items))
    learned = as_matrix(model.content.known, width).toarray().astype(float)
    vectors = as_matrix(terms, width).toarray().astype(float)
    vectors = np.array([learned[known[id]] if id in known else vectors[at] for at, id in enumerate(ids)])
    places = [ids.index(id) for id in anchors]
    if shelf == "similar":
        vectors /= np.sqrt(model.content.idf.astype(float))
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        cosines = vectors @ vectors[places].mean(0)
        # An anchor lists only its nearest items. Equal cosines need the shelf's own rounding, to tie alike.
        request = ask(shelf=shelf, anchors=anchors)
        request.bind(snapshot)
        listed = dict(zip(snapshot.catalog.ids(request.listing.rows), request.listing.scores, strict=True))
        ours = np.exp([listed.get(id, -np.inf) for id in ids])
        assert np.allclose(ours, cosines * (ours > 0), rtol=0, atol=1e-6)
        best = np.argsort(-cosines)[: 20 if len(anchors) == 1 else 1]
        assert np.allclose(ours[best], cosines[best], rtol=0, atol=1e-6)
        return ours

    weights, sums = as_matrix(SparseRows(*model.known.companions[:3]), KNOWN).toarray(), np.zeros(KNOWN)
    neighbours, their_cosines = model.content.nearest(terms, LOOKALIKES)
    given = weights[[known[id] for id in anchors if id in known]].sum(0, dtype=float).clip(0)
    for id, at in zip(anchors, places, strict=True):
        if id in known and weights[known[id]].any():
            sums += weights[known[id]] / np.sqrt(1 + given[known[id]] / 0.3)
            continue
        alike, cosines = neighbours[at], their_cosines[at]
        if id in known:
            alike, cosines = model.known.lookalikes[known[id]], model.known.similarity[known[id]]
        pairs = [(item, float(cosine)) for item, cosine in zip(alike, cosines, strict=True) if cosine]
        for item, cosine in pairs:
            sums[item] += 0.1 * np.exp(float(model.network.sharpness) * (cosine - 1))
        sums += next(
            (cosine * weights[item].astype(float) for item, cosine in pairs if weights[item].any()), 0
        )
    sums += model.known.companions.bases * (sums > 0)
    return [sums[known[id]] if id in known else 0 for id in ids]
