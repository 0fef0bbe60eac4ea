import os

from hypothesis import HealthCheck, settings

# Test processes run side by side, and the servers that they start inherit this.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
