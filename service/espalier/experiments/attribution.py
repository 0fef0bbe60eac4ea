from typing import Any

from espalier.experiments.messages import Report

WINDOW_DAYS = 7


def report(db: Any, days: int, now: int, products: Any = None) -> Report:
    raise NotImplementedError
