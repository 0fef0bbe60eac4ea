"""The device that a user named, and how many workers it takes."""

import os
import sys

import structlog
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


def choose_workers(wanted: int, device: str) -> int:
    if wanted > 1 and device != "cpu":
        structlog.get_logger().warning("a GPU takes one worker; for more, pass --device cpu", wanted=wanted)
        return 1
    if wanted > 1 and sys.platform != "linux":
        raise InvalidInput("--workers needs Linux, which deals a port's connections out among processes")
    return wanted
