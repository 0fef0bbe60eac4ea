"""Whether a model was trained on the events that it is tested on, from a small sketch of its training events.

The sketch is their smallest fingerprints. It holds every trained one that is below its largest.
"""

from collections.abc import Sequence

import numpy as np

from espalier.arrays import Ints

_SIZE = 8192


def sketch(fingerprints: Ints, earlier: Sequence[int] = ()) -> list[int]:
    return list(np.union1d(np.sort(fingerprints)[: 2 * _SIZE], np.array(earlier, np.int64))[:_SIZE].tolist())


def trained_share(trained: Sequence[int], fingerprints: Ints) -> float:
    """An estimate of how many of these events the sketched model was trained on, from 0 to 1."""
    covered = fingerprints if len(trained) < _SIZE else fingerprints[fingerprints <= trained[-1]]
    return float(np.isin(covered, trained).mean()) if len(covered) else 0.0
