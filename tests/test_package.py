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


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("tests/*/README.md")]:
        for path, heading in re.findall(r"""(?:\]\(|src=")(?!http)([^)"#]*)#?([^)"]*)""", prose(page)):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if heading:
                titles = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
                anchors = [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles]
                assert anchors.count(heading) == 1, f"{page.name} links to {path}#{heading}"


def test_the_readme_lists_the_pages_and_the_code_names_no_other():
    pages = {page.name for page in ROOT.glob("docs/*.md")}
    table = (ROOT / "README.md").read_text().split("\n## Documentation\n")[1]
    assert set(re.findall(r"docs/(\w+\.md)", table)) == pages
    folders = "service", "benchmarks", "deploy", "examples", "loadtest", "proto", "scripts"
    for file in [*ROOT.glob("*.yml"), *(file for folder in folders for file in (ROOT / folder).rglob("*"))]:
        if file.is_file() and "__pycache__" not in file.parts:
            assert set(re.findall(r"docs/(\w+\.md)", file.read_text(errors="replace"))) <= pages, file
