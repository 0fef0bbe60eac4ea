"""Choosing a device on hosts whose GPU is absent, sound, or counted but unusable."""

import pytest
import torch

from espalier.errors import InvalidInput
from espalier.serving import devices
from espalier.serving.devices import choose_device

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU")

OLD_DRIVER = "The driver is too old"


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)


def test_with_no_gpu_auto_is_quiet_and_cuda_is_refused(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    assert (choose_device("auto"), caplog.records) == ("cpu", [])
    with pytest.raises(InvalidInput, match=r"no device 'cuda' here, since torch .* is built without CUDA"):
        choose_device("cuda")


def test_auto_falls_back_with_torchs_own_cause_if_a_counted_gpu_does_not_work(two_gpus, caplog):
    with pytest.raises((AssertionError, RuntimeError)) as failure:
        torch.ones(1, device="cuda")
    assert choose_device("auto") == "cpu"
    (record,) = caplog.records
    assert record.levelname == "WARNING" and str(failure.value).strip()[:30] in record.getMessage()


@pytest.mark.parametrize(
    ("trial", "cause"),
    [
        (f"print('{OLD_DRIVER}\\nSome advice'); raise SystemExit(1)", OLD_DRIVER),
        ("import os; os._exit(9)", "a trial ended with status 9"),
    ],
)
def test_a_named_gpu_that_does_not_work_is_refused(two_gpus, monkeypatch, trial, cause):
    monkeypatch.setattr(devices, "_TRIAL", trial)
    with pytest.raises(InvalidInput, match=f"cannot use cuda:1: {cause}$"):
        choose_device("cuda:1")


def test_a_gpu_that_works_is_taken(two_gpus, monkeypatch):
    monkeypatch.setattr(devices, "_TRIAL", "import sys; sys.exit(not sys.argv[1].startswith('cuda'))")
    assert [choose_device(name) for name in ("auto", "cuda:1")] == ["cuda", "cuda:1"]
