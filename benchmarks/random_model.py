"""An untrained model of any size, for benchmarks and tests. A bare GPU host can make one."""

import numpy as np
import pyarrow as pa
import torch

from espalier.models.builtin.content import Content, ContentColumns
from espalier.models.builtin.items import LOOKALIKES, KnownItems
from espalier.models.builtin.model import BuiltinModel
from espalier.models.builtin.network import Network
from espalier.models.builtin.shape import Shape
from espalier.training.sids import group_codes_of, plan_codes


def random_model(ids: pa.Array | pa.ChunkedArray, *, seed: int = 0, device: str = "cpu") -> BuiltinModel:
    """An untrained model of the shape that training would give these items."""
    rng = np.random.default_rng(seed)
    size, plan = len(ids), plan_codes(len(ids))
    groups = np.arange(size) * int(np.prod(plan)) // size
    members = np.arange(size) - np.searchsorted(groups, groups)
    sids = np.column_stack([*np.unravel_index(groups, plan), members]).astype(np.int32)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = Network(Shape(group_codes_of(sids), window=32)).eval().requires_grad_(False)
    network.code_output.weight *= 6  # About as sure of itself as a trained model.
    vectors = rng.random((size, network.shape.width), np.float32)
    vectors -= 0.5
    lookalikes = (
        np.arange(size, dtype=np.int32)[:, None] + np.arange(1, 1 + LOOKALIKES, dtype=np.int32) ** 2
    ) % np.int32(size)
    similarity = np.tile(np.linspace(0.8, 0.3, LOOKALIKES, dtype=np.float32), (size, 1))
    shuffled = pa.chunked_array(ids).cast(pa.large_string()).combine_chunks().take(rng.permutation(size))
    known = KnownItems(shuffled, sids, vectors, np.zeros(size, np.float32), lookalikes, similarity)
    content = Content.fit(pa.table({"id": ids}), ContentColumns())
    return BuiltinModel(network, known, content, f"random-{size}-{seed}", {}, device)
