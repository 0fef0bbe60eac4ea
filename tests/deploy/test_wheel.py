"""The wheel, in a new environment outside the checkout that has only what the wheel asks for."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import grpc
import httpx
import pytest
from packaging.requirements import Requirement

from espalier.v1 import espalier_pb2, espalier_pb2_grpc
from loadtest.stack import ROOT, free_ports


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True
    )
    (built,) = folder.iterdir()
    return built


def needed(distribution, extras=(), found=None):
    """What installing `distribution` would bring with it, out of this environment."""
    found = {} if found is None else found
    for each in map(Requirement, distribution.requires or ()):
        applies = not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if applies and (key := (each.name, *each.extras)) not in found:
            found[key] = metadata.distribution(each.name)
            needed(found[key], each.extras, found)
    return found.values()


def install(wheel, home):
    """Dependencies are linked rather than downloaded. pip still checks that they are all there."""
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (described,) = metadata.distributions(path=[str(wheel)])
    tops = {file.parts[0]: each for each in needed(described) for file in each.files}
    for name in tops.keys() - {"..", "__pycache__"}:
        (packages / name).symlink_to(tops[name].locate_file(name))
    pip = sys.executable, "-m", "pip", "--python", home / "bin/python"
    subprocess.run([*pip, "install", "--quiet", "--no-index", "--no-compile", wheel], check=True)
    # Compiling takes over a minute. A compiled kernel is taken only by the very source that it was made of.
    for compiled in (ROOT / "service").rglob("*.nb[ic]"):
        (copy := packages / compiled.relative_to(ROOT / "service")).parent.mkdir(exist_ok=True)
        shutil.copyfile(compiled, copy)


@pytest.mark.parametrize("minor", [10, 11, 14, 15])
def test_make_takes_the_pythons_that_the_wheel_does(tmp_path, minor):
    allowed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.version_info = (3, {minor}, 0)")
    (tmp_path / "venv.py").write_text("print('made')")
    command = ["make", "-f", ROOT / "Makefile", ".venv/bin/pip", f"PYTHON={sys.executable}"]
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    made = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    fits = Requirement(f"python{allowed}").specifier.contains(f"3.{minor}")
    assert (made.returncode == 0, "made" in made.stdout) == (fits, fits)
    assert ("needs Python 3.11 to 3.14" in made.stderr) != fits


def test_the_wheel_holds_every_file_of_the_package(wheel):
    source = ROOT / "service"
    files = [path for path in source.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {path.relative_to(source).as_posix() for path in files}


def test_the_installed_demo_answers_on_both_transports(wheel, tmp_path):
    install(wheel, tmp_path / "environment")
    (port,) = free_ports(1)
    flags = "--size=300", "--epochs=1", "--http-port=0", f"--grpc-port={port}"
    command = [tmp_path / "environment/bin/espalier", "demo", *flags]
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with subprocess.Popen(command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE, text=True) as demo:
        try:
            _, url, _, body = shlex.split(next(line for line in demo.stdout if re.match(r"\s*curl ", line)))
            over_http = httpx.post(url, content=body).raise_for_status().json()["items"]
            with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
                request = espalier_pb2.RecommendRequest(**json.loads(body))
                over_grpc = (
                    espalier_pb2_grpc.EspalierServiceStub(channel).Recommend(request, timeout=60).items
                )
            assert len(over_http) == 3
            assert [item["id"] for item in over_http] == [item.id for item in over_grpc]
            for page in ("", "shop/"):
                assert "<html" in httpx.get(url.removesuffix("v1/recommend") + page).text
        finally:
            demo.terminate()
        assert demo.wait(60) == 0
