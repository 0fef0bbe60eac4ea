"""The metrics of several processes as those of one. No label names a process."""

import operator
from collections.abc import Callable, Iterable

from prometheus_client.core import Metric
from prometheus_client.samples import Sample

# Counters and histograms add up. A gauge gives its greatest value, unless it is here.
_GAUGES: dict[str, Callable[[float, float], float]] = {
    "espalier_queue_depth": operator.add,
    "espalier_index_version": min,
    "espalier_feed_connected": min,
    "process_start_time_seconds": min,
}


def merged(families: Iterable[Metric]) -> list[Metric]:
    totals: dict[str, tuple[Metric, dict[object, Sample]]] = {}
    for family in families:
        combine = _GAUGES.get(family.name, max) if family.type == "gauge" else operator.add
        _, samples = totals.setdefault(
            family.name, (Metric(family.name, family.documentation, family.type), {})
        )
        for sample in family.samples:
            if not sample.name.endswith("_created"):  # A total has no one time of creation.
                earlier = samples.get(key := (sample.name, *sorted(sample.labels.items())))
                samples[key] = (
                    sample._replace(value=combine(earlier.value, sample.value)) if earlier else sample
                )
    for total, samples in totals.values():
        total.samples = list(samples.values())
    return [total for total, _ in totals.values()]


def without_gauges(families: Iterable[Metric]) -> list[Metric]:
    """What still counts of a process that is not serving."""
    return [family for family in families if family.type != "gauge"]
