"""Small catalogs under the built-in model, on the GPU if there is one, and else in Triton's interpreter."""

from functools import cache

import numpy as np
import pyarrow as pa
import pytest
import torch

from benchmarks.random_model import random_model
from espalier.catalog.table import Catalog
from espalier.engine.recommend import recommend
from tests.support.engine import unsorted

DEVICE = "cuda" if torch.cuda.is_available() else "cpu:0"
IDS = [f"item-{number}" for number in range(400)]

needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="no GPU")


@cache
def model_on(device, seed=0):
    return random_model(pa.chunked_array([IDS]), seed=seed, device=device)


def snapshot_on(device, ids=IDS, seed=0, **options):
    model = model_on(device, seed)
    items = Catalog.from_arrow(pa.table({"id": ids, "price": np.arange(len(ids)) % 10.0}))
    return unsorted(model, items, device=device, **options)


def pages(snapshot, requests):
    answers = recommend(snapshot, requests).pages
    for answer in answers:
        if isinstance(answer, Exception):
            raise answer
    return answers


def assert_same_pages(snapshot, reference, requests):
    for page, expected in zip(pages(snapshot, requests), pages(reference, requests), strict=True):
        assert [item.id for item in page.items] == [item.id for item in expected.items]
        scores = [item.score for item in expected.items]
        assert [item.score for item in page.items] == pytest.approx(scores, abs=1e-3)
        assert page.certified == expected.certified
