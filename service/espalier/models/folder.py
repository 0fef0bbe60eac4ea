"""Opening a model folder, whichever family of model it holds."""

import importlib
from pathlib import Path

from espalier.errors import Damaged
from espalier.folders import read_manifest
from espalier.models.base import Model

KIND = "model"
FORMAT = 3

# Each module has `load(path, manifest, device, half)`. They load on demand, since one needs an extra.
_FAMILIES = {"builtin": "espalier.models.builtin.model", "huggingface": "espalier.models.hf.model"}


def load_model(path: Path, device: str = "cpu", *, half: bool = False) -> Model:
    manifest = read_manifest(path, KIND, FORMAT)
    family = str(manifest.get("family"))
    if family not in _FAMILIES:
        raise Damaged(f"{path} holds a model of the unknown family {family!r}")
    model: Model = importlib.import_module(_FAMILIES[family]).load(path, manifest, device, half)
    return model
