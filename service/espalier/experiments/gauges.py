from typing import Any

from prometheus_client.registry import Collector


class ReportGauges(Collector):
    def __init__(self, log: Any) -> None:
        pass

    def collect(self) -> list[Any]:
        return []
