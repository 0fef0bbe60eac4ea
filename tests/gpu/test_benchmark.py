import json
import os
import subprocess
import sys

import torch

from tests.test_package import OTHERS

ABSENT = set(OTHERS.split()) - {"transformers", "httpx", "fsspec", "typer", "rich"}  # It brings the others.
BARE_HOST = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({ABSENT}))
sys.path[:] = [path for path in sys.path if not path.endswith("service")]
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


def test_it_passes_its_checks_on_a_bare_host_and_gives_figures_only_for_a_gpu():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", BARE_HOST, "--quick", "--json"]
    report = json.loads(subprocess.check_output(command, env=environment))
    assert report["checks"] == dict.fromkeys(["search", "engine", "checkpoints"], "passed")
    assert bool(report["ratios"]) == torch.cuda.is_available()
