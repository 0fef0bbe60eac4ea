"""Bringing a version onto a device while another serves: room, upload, graphs, and the check."""

import logging
from collections import Counter
from collections.abc import Callable

import torch

from espalier.errors import TooLarge
from espalier.index.trie import Trie
from espalier.search.beam import Kernel
from espalier.search.decoder import Decoder
from espalier.search.gpu.check import check_model, check_step
from espalier.search.gpu.deferred import DeferredDecoder
from espalier.search.gpu.device import Device, device_named
from espalier.search.tensor import TensorKernel

_WORKING_BYTES = 1 << 30  # Kept free for passes that have no graph.

logger = logging.getLogger(__name__)


def load_kernel(trie: Trie, name: str, encode: Callable[[], Decoder], mask_bytes: int, eager: bool) -> Kernel:
    """The fused kernel, or the torch kernel if that fails its check. `encode` reads two histories."""
    device, spare = device_named(name), mask_bytes + _WORKING_BYTES
    trie_bytes = trie.tails.nbytes + sum(array.nbytes for level in trie.levels for array in level)
    try:
        with device.background():
            _require(device, trie_bytes + spare)
            plain = TensorKernel(trie, name)
            kernel = _checked(plain, device, encode(), eager) if trie.size else plain
            _require(device, spare)
    except torch.OutOfMemoryError:
        raise TooLarge(f"{name} has too little free memory for this model and catalog") from None
    return kernel


def _require(device: Device, wanted: int) -> None:
    if (free := device.free_bytes(wanted)) < wanted:
        raise TooLarge(f"{device.name} has {free >> 20:,} MiB free, and this catalog needs {wanted >> 20:,}")


def _checked(plain: TensorKernel, device: Device, decoder: Decoder, eager: bool) -> Kernel:
    try:
        # Imported here, so that a host without Triton falls back as for any other failure.
        from espalier.search.gpu.graphs import runner_for
        from espalier.search.gpu.kernel import FusedKernel

        check_step(FusedKernel(plain, device, None, Counter()), plain, decoder.normalized)
        graphs = None
        if isinstance(decoder, DeferredDecoder) and not eager:
            graphs = runner_for(plain.trie, decoder, device)
            check_model(FusedKernel(plain, device, graphs, Counter()), plain, decoder)
        return FusedKernel(plain, device, graphs, device.counts)
    except torch.OutOfMemoryError:
        raise
    except Exception:
        device.counts["failed_kernel_checks"] += 1
        logger.exception("the fused GPU kernel failed its check, so the torch kernel serves this version")
        return plain
