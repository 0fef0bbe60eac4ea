import gc
import logging
import os
from contextlib import ExitStack
from logging.handlers import BufferingHandler

import pytest
from hypothesis import HealthCheck, settings

from tests.support.forked import fork_server
from tests.support.shared import new_shared_folder, shared_folder

# Test processes run side by side, and the servers that they start inherit this.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# These files start first, so that none is left to run alone at the end. Those that mostly wait take turns
# with those that compute.
LONGEST = [
    "fuzz/test_fuzzers",
    "training/test_commands",
    "gpu/test_step",
    "faults/test_runs",
    "training/test_shop_logs",
    "trainer/test_closed_loop",
    "models/test_heads",
    "deploy/test_ray",
    "training/test_fit",
    "deploy/test_compose",
    "inventory/test_versions",
    "trainer/test_refresh",
    "storefront/console/test_truth",
    "test_start_page",
    "inventory/test_failover",
    "storefront/test_log",
    "storefront/console/test_experiments",
    "training/test_quality_benchmark",
    "inventory/test_outages",
    "gpu/test_benchmark",
    "storefront/console/test_requests",
    "gpu/test_static",
    "deploy/test_object_store",
    "engine/test_pages",
    "storefront/test_shop_page",
    "deploy/test_wheel",
]


def pytest_configure(config):
    gc.set_threshold(50_000)  # As in a worker. Imports and compilers make objects by the million.
    if shared_folder() is None:  # The run's other processes inherit all this.
        import torch

        # Triton reads this once, when anything first imports it.
        if not torch.cuda.is_available():
            os.environ["TRITON_INTERPRET"] = "1"
        run = ExitStack()
        config.add_cleanup(run.close)
        run.enter_context(new_shared_folder())
        # No test needs the public certificates, which every new HTTP client would take 50 ms to read.
        os.environ.pop("SSL_CERT_FILE", None)
        os.environ["SSL_CERT_DIR"] = str(shared_folder())
        run.enter_context(fork_server())


def pytest_collection_modifyitems(items):
    def place(item):
        name = item.nodeid.partition(".py")[0].removeprefix("tests/")
        # The rest go by their own names, which mixes the folders.
        return LONGEST.index(name) if name in LONGEST else len(LONGEST), item.path.name, name

    items.sort(key=place)


def pytest_collection_finish():
    from tests.support.crowding import share_the_cores

    share_the_cores()
    gc.freeze()  # Or each full collection would walk all of torch, numba and transformers.


settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def state_home(tmp_path_factory):
    """`serve` leaves notes there, which must not pile up in the developer's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def reruns():
    """The batches that failed as a whole. A test that expects one takes it from this list."""
    handler, logger = BufferingHandler(1000), logging.getLogger("espalier.engine")
    logger.addHandler(handler)
    yield handler.buffer
    logger.removeHandler(handler)
    assert not handler.buffer, logging.Formatter().format(handler.buffer[0])
