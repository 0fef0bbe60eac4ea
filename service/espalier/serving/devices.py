"""The device that a user named."""

import os

import torch

from espalier.catalog.schema import shown
from espalier.errors import InvalidInput


def choose_device(name: str) -> str:
    gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    present = ["cpu", *(["cuda", *gpus] if gpus else [])]
    if os.environ.get("TRITON_INTERPRET") == "1":
        present.append("cpu:0")  # The GPU's code path, on CPU tensors.
    if name == "auto":
        return "cuda" if gpus else "cpu"
    if name not in present:
        raise InvalidInput(f"there is no device {shown(name)} here; use auto, {', '.join(present)}")
    return name
