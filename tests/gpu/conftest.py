import sys
from dataclasses import replace

import pytest

if sys.platform != "linux":
    pytest.skip("Triton is built only for Linux", allow_module_level=True)


@pytest.fixture(autouse=True, scope="session")
def quicker_interpreter():
    """It works out each sum's overflow, for an assertion that it only makes when it is debugging."""
    from triton.runtime.interpreter import interpreter_builder as builder

    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def pytest_itemcollected(item):
    # The interpreter computes with numpy, which warns about the lanes that a kernel goes on to mask.
    item.add_marker(pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter"))
