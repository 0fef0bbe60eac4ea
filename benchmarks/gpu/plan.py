"""The sizes of a run."""

from dataclasses import dataclass, replace

from benchmarks import shapes


@dataclass(frozen=True)
class Plan:
    """By default, the sizes that the targets are stated for."""

    device: str = "cuda"
    rounds: int = 30
    repeats: int = 20  # Of one step within a graph, so that launching the graph does not count.
    compile: bool = True

    vocab_size: int = shapes.VOCAB_SIZE
    depth: int = shapes.DEPTH
    beam: int = shapes.BEAM
    small: int = 100_000
    host: int = 1_000_000  # A trie of Python dictionaries takes about 1.5 kB an item.
    paper: int = 20_000_000
    large: int = 100_000_000

    shop: int = 1_000_000
    batch: int = 256

    networks: tuple[str, ...] = ("t5", "causal")
    beams: tuple[int, ...] = (20, 50)
    histories: int = 9
    head: tuple[int, int] = (151_936, 896)  # Qwen2-0.5B's rows and width.


FULL = Plan()
QUICK = replace(
    FULL,
    rounds=10,
    compile=False,
    small=10_000,
    host=100_000,
    paper=1_000_000,
    large=1_000_000,
    shop=100_000,
    networks=("t5",),
    beams=(20,),
    histories=3,
    head=(32_768, 128),
)
REHEARSAL = Plan(
    device="cpu:0",
    rounds=1,
    repeats=1,
    compile=False,
    vocab_size=32,
    depth=3,
    beam=4,
    small=40,
    host=40,
    paper=40,
    large=60,
    shop=200,
    batch=2,
    networks=("tiny",),
    beams=(4,),
    histories=1,
    head=(1024, 16),
)
"""For Triton's interpreter. Every check is made, and no time means anything."""
