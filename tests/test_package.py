import re
import subprocess
import sys
from pathlib import Path

import espalier

ROOT = Path(__file__).parents[1]

# What the package depends on beyond numpy, numba, torch, pyarrow and safetensors.
OTHERS = """
    cachetools fastapi fsspec grpc httpx lark msgspec prometheus_client pydantic redis rich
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


def test_the_manuals_search_example_runs():
    *_, example = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "api.md").read_text(), re.DOTALL)
    assert "assert" in example
    exec(example, {})


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if heading:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles]
                assert heading in anchors, f"{page.name} links to {path}#{heading}"
