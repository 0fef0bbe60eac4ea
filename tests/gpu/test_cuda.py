"""What only a real device can show."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from espalier.errors import TooLarge
from espalier.search.gpu.graphs import BUCKETS
from espalier.training.fit import train
from espalier.training.settings import Settings
from espalier.training.synthetic import make_shop
from tests.gpu.shops import IDS, assert_same_pages, needs_gpu, snapshot_on
from tests.support.engine import ask

pytestmark = needs_gpu


def test_every_graph_gives_the_cpus_pages_in_any_order():
    served, reference = snapshot_on("cuda"), snapshot_on("cpu")
    for queries, width in [*BUCKETS, *BUCKETS[::-1]]:
        requests = [ask(IDS[number : number + 3], k=3, beam=width) for number in range(queries)]
        assert_same_pages(served, reference, requests)


def test_one_model_serves_while_others_are_captured_and_freed():
    served, reference = snapshot_on("cuda"), snapshot_on("cpu")
    with ThreadPoolExecutor(1) as loader:
        loaded = loader.submit(
            lambda: [bool(snapshot_on("cuda", seed=seed).kernel.graphs) for seed in (5, 6)]
        )
        while not loaded.done():
            assert_same_pages(served, reference, [ask(IDS[:3]), ask(beam=300)])
    assert loaded.result() == [True, True]
    assert_same_pages(served, reference, [ask(IDS[:3])])


def test_a_version_is_refused_when_memory_is_really_short():
    served = snapshot_on("cuda")
    with pytest.raises(TooLarge):
        snapshot_on("cuda", mask_bytes=torch.cuda.mem_get_info()[1])
    assert_same_pages(served, snapshot_on("cpu"), [ask(IDS[:3])])


def test_training_on_the_gpu_lowers_the_loss():
    shop = make_shop(items=300, users=600)
    curve = train(shop.events, shop.items, Settings(epochs=3), device="cuda").record["curve"]
    assert curve[-1]["loss"] < curve[0]["loss"]
