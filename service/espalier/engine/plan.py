"""The planner: how to find one query's best items. Every plan gives the same certified page."""

from enum import StrEnum

from espalier.models.base import Costs
from espalier.search.proof import NARROW


class Plan(StrEnum):
    BEAM = "beam"  # Open the best prefixes, and score all that is in them.
    SCAN = "scan"  # Go through the eligible items.


def choose_plan(eligible: int, size: int, k: int, costs: Costs) -> Plan:
    """For the best `k` of `eligible` items, in a trie of `size`.

    Under a narrow filter a beam opens many prefixes to find an item or two in each. Exclusions are not
    counted, since they are seldom more than a few of the eligible items.
    """
    most = max(costs.scan_share * size, costs.scan_per_beam * max(k, NARROW))
    return Plan.SCAN if eligible <= most else Plan.BEAM
