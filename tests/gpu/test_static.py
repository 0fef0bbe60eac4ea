"""What a CUDA graph demands, checked with no GPU: kernels that compile, static shapes and no host sync."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from espalier.index.bitmap import Bitmap
from espalier.models.base import Context
from espalier.search.beam import Pass, decode
from espalier.search.constraints import pack
from espalier.search.gpu import step
from espalier.search.gpu.bitmaps import BitmapCopy
from espalier.search.gpu.device import Device
from espalier.search.gpu.graphs import Bucket, read_and_search
from espalier.search.query import Query
from espalier.search.tensor import TensorBeams, TensorKernel
from tests.gpu.shops import IDS, model_on, snapshot_on
from tests.support.tables import TableDecoder

LEAST_SHARED_BYTES = 48 << 10  # What every CUDA device gives a program.


@pytest.mark.parametrize(
    ("architecture", "vocab_size", "normalized"), [(80, 2048, False), (90, 200, True)], ids=["sm_80", "sm_90"]
)
def test_every_kernel_compiles_once_for_all_buckets(architecture, vocab_size, normalized, tmp_path):
    arguments = map(json.dumps, (architecture, vocab_size, normalized))
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.gpu.compiling", *arguments],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
    )
    kernels = json.loads(output)
    assert sorted(kernel["name"] for kernel in kernels) == ["_expand", "_follow", "_select"]
    for kernel in kernels:
        assert kernel["target"] == str(architecture)
        assert kernel["shared_bytes"] <= LEAST_SHARED_BYTES


class OnlyOn(TorchFunctionMode):
    """Fails on data that lies elsewhere. A copy from the host cannot be captured, nor one to it."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, _, arguments=(), options=None):
        name = function.__name__
        assert name not in ("tensor", "as_tensor", "new_tensor"), f"{name} copies from the host"
        if name in ("__getitem__", "__setitem__"):
            indices = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
            assert not any(isinstance(index, list | np.ndarray) for index in indices), "an index on the host"
        result = function(*arguments, **options or {})
        self.check(name, arguments, options, result)
        return result

    def check(self, name, *values):
        with torch._C.DisableTorchFunction():
            places = {value.device.type for value in tree_leaves(values) if isinstance(value, torch.Tensor)}
        assert places <= {self.device}, f"{name} uses a tensor on the host"


class Launches:
    """Stands in for a Triton kernel, which cannot run on tensors that have no data."""

    def __init__(self, mode):
        self.mode, self.count = mode, 0

    def __getitem__(self, grid):
        assert all(type(size) is int and size > 0 for size in grid)
        self.count += 1
        return lambda *arguments, **_: self.mode.check("a kernel", arguments)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("bucket", [Bucket(1, 16), Bucket(64, 256)])
def test_all_that_a_graph_holds_runs_on_tensors_without_data(bucket, half, monkeypatch):
    """Reading a meta tensor back raises, and so does any operation whose shape depends on values."""
    index, mode = snapshot_on("cpu").default.index, OnlyOn("meta")
    decoder = model_on("cpu").on("meta", half=half).encode(index.placement, [Context(np.arange(3))])
    launches = Launches(mode)
    for name in ("_expand", "_select", "_follow"):
        monkeypatch.setattr(step, name, launches)
    staged = torch.empty(1 << 20, dtype=torch.int64, device="meta")
    with mode:
        answer = read_and_search(index.trie, decoder.encoder, staged, bucket, decoder.inputs.shape[1])
    assert launches.count == index.trie.depth + len(index.trie.levels)
    assert len(step.split_answer(answer, *bucket)[2]) == bucket.queries * bucket.width


def test_patching_a_mask_reads_nothing_back(monkeypatch):
    bitmap, device, sent = Bitmap(np.ones(1000, bool)), Device("meta"), []
    monkeypatch.setattr(device, "send", lambda _, target: sent.append(target.shape) or target)
    copy, words = BitmapCopy(device), torch.empty(32, dtype=torch.int64, device="meta")
    with OnlyOn("meta"):
        copy.refresh(words, bitmap)
        bitmap.assign(np.array([5, 700]), np.zeros(2, bool))
        copy.refresh(words, bitmap)
    assert sent == [(32,), (3, 2)]


@pytest.mark.parametrize(
    "offence",
    [lambda x: x.sum().item(), torch.nonzero, lambda x: x + torch.ones(1).to(x), lambda x: x[[0, 1]]],
    ids=["reading back", "a shape from values", "a copy from the host", "a list as an index"],
)
def test_that_check_sees_what_breaks_a_graph(offence):
    with pytest.raises((AssertionError, RuntimeError)), OnlyOn("meta"):
        offence(torch.empty(3, device="meta"))


def test_the_torch_kernels_pass_is_one_static_graph():
    trie, queries = (
        snapshot_on("cpu").default.index.trie,
        [Query(exclude=[1]), Query(candidates=range(len(IDS)))],
    )
    kernel, decoder = TensorKernel(trie), TableDecoder.random(trie.depth, max(trie.vocab_sizes))
    reach = Pass(np.array([5, 3]), np.full(2, -np.inf, np.float32))
    batch = kernel.batch(np.arange(2), queries, pack(queries, trie.size), reach)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        beams = TensorBeams(kernel, type(batch)(*map(mode.from_tensor, batch)), 5, normalized=False)
        decode(trie, decoder, beams)
    assert beams.scores.shape == (2, 5)
