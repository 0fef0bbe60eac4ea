"""Which events a model was trained on, from a small sketch of them.

The sketch is their smallest fingerprints. It holds every trained one that is below its largest.
"""

from collections.abc import Sequence

import numpy as np

from espalier.arrays import Bools, Ints

_SIZE = 8192
_MOST_TRAINED = 0.05  # Two runs spare nearly the same events for validation, and differ only at the margin.


def sketch(fingerprints: Ints, earlier: Sequence[int] = ()) -> list[int]:
    return list(np.union1d(np.unique(fingerprints)[:_SIZE], np.array(earlier, np.int64))[:_SIZE].tolist())


def trained_within(trained: Sequence[int], fingerprints: Ints) -> bool:
    """Whether the sketched model learned nothing but these events.

    To find no test event in the sketch would prove nothing: the same events, read with another user or time
    column, have other fingerprints.
    """
    return len(trained) > 0 and bool(np.isin(trained, fingerprints).all())


def untrained(trained: Sequence[int], fingerprints: Ints) -> Bools:
    """The events that are new to the model. Those beyond its sketch are judged by those within it."""
    new = ~np.isin(fingerprints, trained)
    if len(trained) < _SIZE:
        return new
    covered = fingerprints <= trained[-1]
    return new if (~new).sum() <= _MOST_TRAINED * covered.sum() else new & covered
