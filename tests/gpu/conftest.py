import sys

import pytest

if sys.platform != "linux":
    pytest.skip("Triton is built only for Linux", allow_module_level=True)


def pytest_itemcollected(item):
    # The interpreter computes with numpy, which warns about the lanes that a kernel goes on to mask.
    item.add_marker(pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter"))
