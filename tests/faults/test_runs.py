"""A short run of the fault harness passes, and fails once a known bug is put back."""

import json
import os
import subprocess
import sys

from loadtest.stack import ROOT

# Python runs this at the start of every process. A write is then acknowledged before any replica has it.
UNCONFIRMED_WRITES = """
from espalier.feed.redis_client import RedisClient
RedisClient._confirm = lambda *_: None
"""


def quick_run(tmp_path, *flags, **variables):
    command = [sys.executable, "-m", "benchmarks.faults", "--quick", "--json", *flags]
    variables = os.environ | {"TMPDIR": str(tmp_path)} | variables
    result = subprocess.run(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE)
    return result.returncode, json.loads(result.stdout)


def test_nothing_is_lost_and_no_page_is_wrong_under_faults(tmp_path):
    status, report = quick_run(tmp_path)
    assert (status, report["violations"]["all"]) == (0, 0)
    assert set(report["faults"]) == {"all", "kill", "pause", "cut", "failover", "skew", "full disk"}
    assert report["traffic"]["pages checked"] >= 5000
    assert report["traffic"]["variants checked"] >= 1000
    for what in ("changes", "variants' changes", "event calls", "erasures"):
        assert report["traffic"][f"{what} acknowledged"]


def test_it_finds_the_writes_that_a_failover_loses_when_no_replica_confirms_them(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(UNCONFIRMED_WRITES)
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    status, report = quick_run(tmp_path, "--faults=60", PYTHONPATH=path)
    assert status == 1 and report["violations"]["acknowledged changes lost"] > 0
