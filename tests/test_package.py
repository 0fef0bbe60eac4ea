import subprocess
import sys

import espalier

# What the package depends on beyond numpy, numba, torch, pyarrow and safetensors.
OTHERS = """
    cachetools duckdb fastapi fsspec grpc httpx lark msgspec prometheus_client pydantic redis rich
    scipy sklearn structlog transformers typer uvicorn
"""


def run_without(modules, code):
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.modules.update(dict.fromkeys({modules})); {code}"],
        check=True,
    )


def test_every_public_name_exists():
    assert [getattr(espalier, name).__name__ for name in espalier.__all__] == espalier.__all__


def test_the_engine_needs_no_web_stack():
    run_without(OTHERS.split(), "import espalier.engine.recommend, espalier.models.builtin.model")


def test_the_client_needs_no_torch():
    run_without(["torch", "numba"], "from espalier import Client")
