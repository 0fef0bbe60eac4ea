import os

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
