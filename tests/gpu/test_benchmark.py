import json
import os
import subprocess
import sys

import pytest
import torch

from benchmarks.gpu.__main__ import main
from tests.test_package import OTHERS

ABSENT = set(OTHERS.split()) - {"transformers", "httpx", "fsspec", "typer", "rich"}  # It brings the others.
BARE_HOST = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({ABSENT}))
sys.path[:] = [path for path in sys.path if not path.endswith("service")]
if "--rehearse" in sys.argv:  # Its search makes this check, which is slow in the interpreter, for itself.
    import benchmarks.gpu
    from espalier.search.gpu import loading
    loading.check_step = lambda *_: None
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


def test_it_passes_its_checks_on_a_bare_host_and_gives_figures_only_for_a_gpu():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [
        sys.executable,
        "-c",
        BARE_HOST,
        "--json",
        "--quick" if torch.cuda.is_available() else "--rehearse",
    ]
    report = json.loads(subprocess.check_output(command, env=environment))
    assert report["checks"] == dict.fromkeys(["search", "engine", "checkpoints", "host"], "passed")
    assert bool(report["ratios"]) == torch.cuda.is_available()


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU")
def test_with_no_gpu_it_fails_unless_it_is_told_to_rehearse(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["benchmarks.gpu", "--quick"])
    with pytest.raises(SystemExit, match=r"only --rehearse can run: .+"):
        main()
