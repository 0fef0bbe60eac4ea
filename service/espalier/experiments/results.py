from typing import Any

from espalier.experiments.messages import Results


def results_of(db: Any, experiment: Any, now: int, products: Any = None) -> Results:
    raise NotImplementedError
