"""Each fuzzer is a process of its own, which the system ends if it passes a cap."""

import json
import os
import resource
import signal
import subprocess
import sys
from collections import Counter

import numpy as np

from espalier.errors import EspalierError
from tests.support import forked, shared

MOST_BYTES = 4 << 30


def fuzz(attempt, most_seconds):
    """Call `attempt(random)` as the command line's SEED and ROUNDS say, and print the outcomes' counts.

    Each call may take `most_seconds` of CPU time.
    """
    seed, rounds = map(int, sys.argv[1:])
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    outcomes = Counter()
    for round in range(rounds):
        signal.setitimer(signal.ITIMER_PROF, most_seconds)
        try:
            attempt(np.random.default_rng([seed, round]))
            outcomes["taken"] += 1
        except EspalierError as error:
            outcomes["refused" if str(error).isprintable() else f"round {round}: {error!r:.200}"] += 1
        except Exception as error:
            outcomes[f"round {round}: {error!r:.200}"] += 1
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(json.dumps(outcomes, indent=1))


def outcomes_of(fuzzer, rounds, **environment):
    """numba reads its `environment` as it is imported, so a fuzzer that has one cannot be forked."""
    command = [f"tests.fuzz.{fuzzer}", "1", str(rounds)]
    if environment:
        variables = os.environ | environment
        del variables[shared.VARIABLE]  # It trains a shop of its own, under the same checks.
        result = subprocess.run(
            [sys.executable, "-m", *command], env=variables, capture_output=True, text=True
        )
    else:
        result = forked.run(*command, timeout=None)
    assert result.returncode == 0, result.stderr
    return set(json.loads(result.stdout))


def pick(random, options):
    return options[random.integers(len(options))]
