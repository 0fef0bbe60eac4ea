"""The catalogs that the search and index benchmarks share, and the STATIC authors' builder if it is there."""

import importlib.util
import json
from pathlib import Path

import numpy as np

VOCAB_SIZE, DEPTH, BATCH, BEAM = 2048, 8, 2, 70  # The paper's shape.
HAS_AUTHORS = importlib.util.find_spec("static_decoding") is not None


def uniform_sids(items: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, VOCAB_SIZE, (items, DEPTH), np.int32)


def beauty_sids(data: Path) -> np.ndarray | None:
    """Beauty's published SIDs, 4 codes of 256, spelled like `<a_12>`."""
    path = data / "beauty" / "sids.index.json"
    if not path.exists():
        return None
    return np.array([[int(token[3:-1]) for token in sid] for sid in json.loads(path.read_bytes()).values()])


def authors_index(sids: np.ndarray, vocab_size: int) -> tuple:
    """Their builder needs sorted input, so the sort is part of its cost, as it is of ours."""
    from static_decoding.csr_utils import build_static_index

    return build_static_index(sids[np.lexsort(sids.T[::-1])], vocab_size, 2)


def dict_trie(sids: np.ndarray) -> dict:
    root: dict = {}
    for sid in sids.tolist():
        node = root
        for code in sid:
            node = node.setdefault(code, {})
    return root
