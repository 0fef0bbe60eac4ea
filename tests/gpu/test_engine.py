"""The GPU worker's path through the engine. Its pages must be those of the CPU engine."""

import gc
import weakref

import pytest
import torch

from espalier.catalog.apply import apply_changes
from espalier.catalog.changes import Change
from espalier.catalog.filters.tree import Compare, Filter, equals
from espalier.engine.explain import explain
from espalier.errors import TooLarge
from espalier.search.gpu import graphs, loading, staging
from espalier.search.gpu.device import device_named
from espalier.search.gpu.kernel import FusedKernel
from espalier.search.tensor import TensorKernel
from tests.gpu.shops import DEVICE, IDS, assert_same_pages, pages, snapshot_on
from tests.support.engine import ask

COUNTS = device_named(DEVICE).counts
CHEAP = Filter.of(Compare("price", "<", 3.0))
ONE_PASS = [ask(IDS[:3], k=5, beam=8, filter=CHEAP)]


@pytest.fixture(scope="module")
def served():
    return snapshot_on(DEVICE)


@pytest.fixture(scope="module")
def reference():
    return snapshot_on("cpu")


@pytest.fixture
def unchecked(monkeypatch):
    """Leaves out the start-up check, which takes seconds in the interpreter."""
    monkeypatch.setattr(loading, "check_step", lambda *_: None)
    monkeypatch.setattr(loading, "check_model", lambda *_: None)


def passes_of(function, *arguments):
    """How many passes were replayed from a graph, and how many had none."""
    before = COUNTS.copy()
    function(*arguments)
    return COUNTS["graph_replays"] - before["graph_replays"], COUNTS["graph_misses"] - before["graph_misses"]


def test_a_batch_of_unlike_requests_is_answered_from_graphs(served, reference):
    requests = [
        ask(IDS[5:9], filter=CHEAP, exclude=IDS[::3]),
        ask([], candidates=IDS[::40], boosts=[(CHEAP, 5.0)], exact=True),
        ask(IDS[:50], k=4, beam=40, slots=[(equals("price", 7.0), [2])], caps=[("price", 2)]),
    ]
    replays, misses = passes_of(assert_same_pages, served, reference, requests)
    assert (replays > 0, misses) == (True, 0)


def test_a_batch_with_a_beam_is_one_copy_in_and_one_out(served, monkeypatch):
    copied = []
    exchange = staging.Staging.exchange
    monkeypatch.setattr(staging.Staging, "exchange", lambda *given: copied.append(1) or exchange(*given))
    assert passes_of(pages, served, 2 * ONE_PASS) == (1, 0)
    assert len(copied) == 1


def test_explain_gives_the_served_score(served):
    best = pages(served, ONE_PASS)[0].items[0]
    assert explain(served, ONE_PASS[0], best.id).score == pytest.approx(best.score, abs=1e-4)


def test_a_beam_beyond_the_buckets_is_a_counted_miss(served, reference):
    assert passes_of(assert_same_pages, served, reference, [ask(beam=300)]) == (0, 1)


def test_exclusions_beyond_the_buffer_are_a_counted_miss(unchecked, monkeypatch):
    monkeypatch.setattr(graphs, "_SPARE_WORDS", 50)
    monkeypatch.setattr(graphs, "BUCKETS", (graphs.Bucket(2, 16),))
    both = snapshot_on(DEVICE, seed=1), snapshot_on("cpu", seed=1)
    for excluded, passes in ((IDS[:300], (0, 1)), (IDS[:30], (1, 0))):
        assert passes_of(assert_same_pages, *both, [ask(beam=10, exclude=excluded)]) == passes


def test_eager_captures_nothing(unchecked, reference):
    eager = snapshot_on(DEVICE, eager=True)
    assert eager.default.kernel.graphs is None
    assert passes_of(assert_same_pages, eager, reference, ONE_PASS) == (0, 1)


def test_stock_changes_reach_the_device_without_a_capture(served, unchecked):
    both = snapshot_on(DEVICE), snapshot_on("cpu")
    best = pages(both[0], ONE_PASS)[0].items[0].id
    for time, available in enumerate([False, True], 1):
        for snapshot in both:
            apply_changes(snapshot.catalog, [Change(best, {"available": available})], time, "")
        assert passes_of(assert_same_pages, *both, ONE_PASS) == (1, 0)
        assert (best in [item.id for item in pages(both[0], ONE_PASS)[0].items]) == available
    assert both[0].default.kernel.graphs is served.default.kernel.graphs


def test_a_larger_index_swaps_into_the_graphs_of_a_smaller_one(unchecked):
    small, large = snapshot_on(DEVICE, IDS[:150], seed=2), snapshot_on(DEVICE, seed=2)
    assert large.default.kernel.graphs is small.default.kernel.graphs
    assert passes_of(assert_same_pages, small, snapshot_on("cpu", IDS[:150], seed=2), ONE_PASS) == (1, 0)
    old_arrays = weakref.ref(small.default.kernel)
    del small
    gc.collect()
    assert old_arrays() is None
    assert passes_of(assert_same_pages, large, snapshot_on("cpu", seed=2), ONE_PASS) == (1, 0)


@pytest.mark.parametrize("other", [{"seed": 3}, {"ids": IDS[:2]}], ids=["model", "number of levels"])
def test_a_version_of_another_shape_gets_graphs_that_end_with_it(served, unchecked, other):
    new = snapshot_on(DEVICE, **other)
    assert new.default.kernel.graphs is not served.default.kernel.graphs
    assert passes_of(assert_same_pages, new, snapshot_on("cpu", **other), [ask(beam=10)]) == (1, 0)
    runner = weakref.ref(new.default.kernel.graphs)
    del new
    gc.collect()
    assert runner() is None


def test_a_version_that_does_not_fit_is_refused(served, reference, monkeypatch):
    monkeypatch.setattr(device_named(DEVICE), "free_bytes", lambda _: 5 << 20)
    with pytest.raises(TooLarge, match="has 5 MiB free"):
        snapshot_on(DEVICE)
    assert_same_pages(served, reference, ONE_PASS)


def test_running_out_of_memory_while_loading_is_a_refusal(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(loading, "check_step", fail)
    with pytest.raises(TooLarge, match="too little free memory"):
        snapshot_on(DEVICE)


def test_an_error_that_does_not_stick_fails_its_request_and_no_more(served, reference, monkeypatch):
    device, errors = device_named(DEVICE), [torch.AcceleratorError("passing")] * 2
    wait = device.wait

    def fail_at_first():
        wait()
        if errors:
            raise errors.pop()

    monkeypatch.setattr(device, "wait", fail_at_first)
    with pytest.raises(torch.AcceleratorError):
        pages(served, ONE_PASS)
    assert (errors, device.fault) == ([], None)
    assert_same_pages(served, reference, ONE_PASS)


def ignore_masks(monkeypatch):
    address_of = FusedKernel._address_of
    monkeypatch.setattr(
        FusedKernel,
        "_address_of",
        lambda self, mask: 0 if 0.2 < len(mask) / mask.size < 0.4 else address_of(self, mask),
    )


def replay_stale_histories(monkeypatch):
    monkeypatch.setattr(loading, "check_step", lambda *_: None)
    run = graphs.GraphRunner.run

    def stale(self, bucket, length, pieces):
        levels, records, inputs, *rest = pieces
        return run(self, bucket, length, [levels, records, inputs.reshape(2, -1)[::-1].ravel(), *rest])

    monkeypatch.setattr(graphs.GraphRunner, "run", stale)


@pytest.mark.parametrize("fault", [ignore_masks, replay_stale_histories])
def test_a_faulty_fused_path_is_logged_and_the_torch_kernel_serves(fault, reference, monkeypatch, caplog):
    fault(monkeypatch)
    failed = COUNTS["failed_kernel_checks"]
    snapshot = snapshot_on(DEVICE)
    assert isinstance(snapshot.default.kernel, TensorKernel)
    assert COUNTS["failed_kernel_checks"] == failed + 1
    assert [(record.levelname, record.exc_info[0].__name__) for record in caplog.records] == [
        ("ERROR", "Mismatch")
    ]
    assert_same_pages(snapshot, reference, [*ONE_PASS, ask(exact=True)])
