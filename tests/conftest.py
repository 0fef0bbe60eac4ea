import logging
import os
from logging.handlers import BufferingHandler

import pytest
from hypothesis import HealthCheck, settings

# Test processes run side by side, and the servers that they start inherit this.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_configure():
    import torch

    # Triton reads this once, when anything first imports it.
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"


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
