"""Compiles every launch of some passes for one GPU architecture, with no GPU. Prints what it built, as JSON.

It is a program, because a process that has imported Triton as an interpreter cannot compile. The launches
go through Triton's own argument handling, so these are the very variants that a device would build.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partialmethod
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from espalier.search.gpu.step import FusedBeams

built = {}


def build(self, run, *arguments, warmup, **options):
    kernel = run(self, *arguments, warmup=True, **options)
    built[kernel.hash] = kernel


def describe(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    return {
        "name": kernel.name,
        "target": re.search(r"\.target sm_(\d+)", kernel.asm["ptx"])[1],
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "shared_bytes": kernel.metadata.shared,
    }


def main(architecture, vocab_size, normalized):
    target = GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
        )
    )
    triton.JITFunction.run = partialmethod(build, triton.JITFunction.run)
    trie = SimpleNamespace(vocab_sizes=(vocab_size,) * 4, levels=range(3))
    for queries, width in [(1, 1), (1, 16), (3, 70), (256, 32)]:
        owners = torch.arange(queries)
        beams = FusedBeams(trie, torch.zeros(100, dtype=torch.int64), owners, width, normalized)
        for level, step in enumerate([beams.branch] * 3 + [beams.follow]):
            step(level, torch.empty(len(beams.owners), vocab_size))
    print(json.dumps([describe(kernel) for kernel in built.values()]))


if __name__ == "__main__":
    main(*map(json.loads, sys.argv[1:]))
