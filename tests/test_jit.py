"""A cached kernel is used exactly as long as all that was compiled into it is unchanged."""

import os
import shutil
import subprocess
import sys

import pytest

from espalier import jit

SOURCES = {
    "__init__.py": "",
    "plain.py": """
from typing import NamedTuple
STEP = 1
UNUSED = 1
class Pair(NamedTuple):
    first: int
    second: int
""",
    "helper.py": """
from espalier.jit import inline
from espalier.plain import STEP
@inline
def advance(value):
    return value + STEP
""",
    "caller.py": """
from espalier.helper import advance
from espalier.jit import kernel
@kernel
def run(pair):
    return 10 * advance(pair.first)
""",
}
CALL = """
from espalier.caller import run
from espalier.plain import Pair
print(run(Pair(first=3, second=7)), "cached" if run.stats.cache_hits else "compiled")
"""


@pytest.fixture
def package(tmp_path):
    """The real `jit.py` in a package of three small modules, with its kernels cached."""
    package = tmp_path / "espalier"
    package.mkdir()
    shutil.copy(jit.__file__, package)
    for name, source in SOURCES.items():
        (package / name).write_text(source)
    assert call(package) == "40 compiled"
    return package


def call(package, first=""):
    variables = os.environ | {"PYTHONPATH": "", "NUMBA_CACHE_DIR": str(package.parent / "cache")}
    command = [sys.executable, "-B", "-c", first + CALL]
    return subprocess.check_output(command, cwd=package.parent, env=variables, text=True).strip()


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def test_an_edit_to_an_inlined_helper_reaches_its_callers_and_replaces_their_files(package):
    before = set(package.parent.rglob("*.nb?"))
    edit(package / "helper.py", "value + STEP", "value - STEP")
    assert call(package) == "20 compiled"
    after = set(package.parent.rglob("*.nb?"))
    assert len(after) == len(before) and not after & before


def test_a_file_with_no_kernel_code_counts_only_for_what_kernels_take_from_it(package):
    edit(package / "plain.py", "UNUSED = 1", "UNUSED = 2")
    assert call(package) == "40 cached"
    edit(package / "plain.py", "STEP = 1", "STEP = 2")
    assert call(package) == "50 compiled"
    edit(package / "plain.py", "first: int\n    second: int", "second: int\n    first: int")
    assert call(package) == "50 compiled"


def test_a_kernel_runs_though_its_cache_cannot_be_written(package):
    edit(package / "helper.py", "value + STEP", "value - STEP")
    no_room = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    assert call(package, no_room) == "20 compiled"
