"""The device that a user named, and how many workers it takes."""

import logging
import os
import subprocess
import sys

import structlog
import torch

from espalier.catalog.schema import shown
from espalier.errors import InvalidInput

# A sum needs a driver that is new enough, a context, some memory, and code for the GPU's architecture.
_TRIAL = """
import sys, torch
try:
    torch.ones(2, device=sys.argv[1]).sum().item()
except Exception as error:
    print(str(error).strip() or repr(error))
    sys.exit(1)
"""
_TRIAL_SECONDS = 120


def choose_device(name: str) -> str:
    """`auto` takes the CPU, with a warning, if there is a GPU that torch cannot use."""
    if name == "cpu" or (name == "cpu:0" and os.environ.get("TRITON_INTERPRET") == "1"):
        return name  # The second is the GPU's code path, on CPU tensors.
    gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    if name == "auto":
        if gpus and (cause := why_unusable("cuda")):
            logging.getLogger(__name__).warning("the GPU cannot be used, so this runs on the CPU: %s", cause)
            return "cpu"
        return "cuda" if gpus else "cpu"
    present = ["cpu", *(["cuda", *gpus] if gpus else [])]
    if name not in present:
        hint = ""
        if name.startswith("cuda") and not torch.backends.cuda.is_built():
            hint = f", since torch {torch.__version__} is built without CUDA"
        raise InvalidInput(f"there is no device {shown(name)} here{hint}; use auto, {', '.join(present)}")
    if cause := why_unusable(name):
        raise InvalidInput(f"torch {torch.__version__} cannot use {name}: {cause}")
    return name


def why_unusable(device: str) -> str | None:
    """torch counts GPUs without starting CUDA, so only a trial shows that one works.

    The trial is another process, since one that has started CUDA cannot fork a worker that uses it.
    """
    if torch.cuda.is_initialized():
        return None  # It works, and in exclusive mode it would refuse a second process.
    command = [sys.executable, "-c", _TRIAL, device]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
    try:
        trial = subprocess.run(command, capture_output=True, text=True, env=variables, timeout=_TRIAL_SECONDS)
    except subprocess.TimeoutExpired:
        return f"it gave no answer in {_TRIAL_SECONDS} s"
    if not trial.returncode:
        return None
    # The lines after the first are advice on debugging.
    return trial.stdout.partition("\n")[0] or f"a trial ended with status {trial.returncode}"


def choose_workers(wanted: int, device: str) -> int:
    if wanted > 1 and device != "cpu":
        structlog.get_logger().warning("a GPU takes one worker; for more, pass --device cpu", wanted=wanted)
        return 1
    if wanted > 1 and sys.platform != "linux":
        raise InvalidInput("--workers needs Linux, which deals a port's connections out among processes")
    return wanted
