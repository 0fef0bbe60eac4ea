"""How much one caller may ask for, and how much work one worker takes on."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from espalier.errors import LimitExceeded

if TYPE_CHECKING:  # The command line reads this file for its flags, and must start quickly.
    from espalier.catalog.filters.parser import FilterLimits
    from espalier.engine.messages import RecommendRequest


def _limit(default: int, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class Limits:
    """Each is a flag of `espalier serve` under the same name."""

    max_k: int = _limit(1_000, "Items on a page.")
    max_beam: int = _limit(4_096, "Width of a plain beam.")
    max_history: int = _limit(10_000, "IDs in a request's history, or its events.")
    max_anchors: int = _limit(1_000, "IDs in anchors.")
    max_candidates: int = _limit(100_000, "IDs in candidates.")
    max_exclude: int = _limit(100_000, "IDs in exclude.")
    max_requests: int = _limit(256, "Requests in one batch call.")
    max_changes: int = _limit(10_000, "Changes, or events, in one call.")
    max_rules: int = _limit(16, "Boosts, slots and caps in a request, together.")
    max_body_bytes: int = _limit(4 << 20, "Size of a request's body.")
    max_filter_bytes: int = _limit(8 << 10, "Size of a filter.")
    max_filter_depth: int = _limit(32, "Nesting in a filter.")
    max_param_bytes: int = _limit(256 << 10, "Size of the parameters that one filter uses.")
    max_wait_ms: int = _limit(100, "A queue this slow to clear is shed, unless it is shrinking.")
    max_queue: int = _limit(1_024, "Requests that may wait for the engine. It bounds memory.")
    max_batch: int = _limit(64, "Requests that the engine takes at once.")
    timeout_ms: int = _limit(30_000, "The deadline of a request that sets none.")

    def check(self, name: str, what: str, amount: int) -> None:
        """Refuse an `amount` of `what` that is over the limit called `name`."""
        if amount > (limit := getattr(self, name)):
            raise LimitExceeded(f"{what} is {amount:,}, over the limit {name} of {limit:,}")

    def check_request(self, asked: "RecommendRequest") -> None:
        self.check("max_k", "k", asked.k)
        self.check("max_history", "the length of history", len(asked.history))
        if asked.events:
            self.check("max_history", "the length of events", len(asked.events))
        if asked.anchors:
            self.check("max_anchors", "the length of anchors", len(asked.anchors))
        if asked.exclude_types:
            self.check("max_exclude", "the length of exclude_types", len(asked.exclude_types))
        if asked.beam:
            self.check("max_beam", "beam", asked.beam)
        if asked.candidates:
            self.check("max_candidates", "the length of candidates", len(asked.candidates))
        if asked.exclude:
            self.check("max_exclude", "the length of exclude", len(asked.exclude))
        if rules := len(asked.boosts) + len(asked.slots) + len(asked.caps):
            self.check("max_rules", "the number of boosts, slots and caps", rules)
            for slot in asked.slots:
                self.check("max_k", "the number of a slot's positions", len(slot.positions))

    @cached_property
    def filters(self) -> "FilterLimits":
        from espalier.catalog.filters.parser import FilterLimits

        return FilterLimits(self.max_filter_bytes, self.max_filter_depth, self.max_param_bytes)
