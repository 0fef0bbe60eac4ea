"""Which arm a user is in, and what that arm does to their request."""

import hashlib
from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate

import msgspec
import structlog

from espalier.catalog.schema import Schema
from espalier.engine.messages import RecommendRequest
from espalier.engine.request import Request
from espalier.engine.resolve import resolve
from espalier.engine.shelves import SHELVES, ForYou
from espalier.engine.snapshot import Snapshot
from espalier.errors import InvalidInput
from espalier.versions.messages import Arm, Experiment


def rules_of(arm: Arm) -> RecommendRequest:
    return RecommendRequest(boosts=arm.boosts, slots=arm.slots, caps=arm.caps, goal=arm.goal)


class Assignment:
    """One running experiment. It raises InvalidInput if an arm's rules do not fit the schema."""

    def __init__(self, experiment: Experiment, schema: Schema) -> None:
        self.name, self._arms = experiment.name, experiment.arms
        self._rules = [resolve(rules_of(arm), schema) for arm in experiment.arms]
        self._servable: set[tuple[str | None, ForYou]] = set()  # Pairs of a model and a shelf.
        *ends, total = accumulate(arm.weight for arm in experiment.arms)
        self._ends = [round(end / total * 2**64) for end in ends]

    def covers(self, asked: RecommendRequest, snapshot: Snapshot) -> bool:
        """A request that one arm would have to refuse gets none, so that the arms stay comparable."""
        for arm in self._arms:
            if (shelf := SHELVES[asked.shelf or arm.shelf]).needs_anchors:
                if not asked.anchors or arm.model not in snapshot.retrievers:
                    return False
                if (arm.model, shelf) not in self._servable:
                    try:
                        shelf.check(snapshot.retriever(arm.model))
                    except InvalidInput:
                        return False
                    self._servable.add((arm.model, shelf))
        return True

    def arm_of(self, user_id: str) -> int:
        """It follows from the two names alone, so every worker agrees, and experiments are independent."""
        named = f"{self.name}\0{user_id}".encode(errors="surrogatepass")
        return bisect(self._ends, int.from_bytes(hashlib.blake2b(named, digest_size=8).digest()))

    def enrol(self, request: Request, user_id: str) -> None:
        number, asked = self.arm_of(user_id), request.asked
        arm, rules = self._arms[number], self._rules[number]
        request.arm, request.retriever_name = (self.name, arm.name), arm.model
        if arm.boosts or arm.slots or arm.caps or arm.goal or arm.shelf:
            request.asked = msgspec.structs.replace(
                asked,
                boosts=asked.boosts + arm.boosts,
                slots=asked.slots + arm.slots,
                caps=asked.caps + arm.caps,
                goal=asked.goal or arm.goal,
                shelf=asked.shelf or arm.shelf,
            )
            request.boost_filters = [*request.boost_filters, *rules.boost_filters]
            request.slot_filters = [*request.slot_filters, *rules.slot_filters]


class Assignments:
    """The running experiments by placement, worked out again when they or the schema change."""

    def __init__(self) -> None:
        self._experiments: Sequence[Experiment] = ()
        self._schema: Schema | None = None
        self._running: dict[str, Assignment] = {}

    def at(self, placement: str, experiments: Sequence[Experiment], schema: Schema) -> Assignment | None:
        if experiments is not self._experiments or schema is not self._schema:
            self._experiments, self._schema, self._running = experiments, schema, {}
            for experiment in (each for each in experiments if not each.stopped):
                try:
                    self._running[experiment.placement] = Assignment(experiment, schema)
                except InvalidInput as error:  # All arms rest, so that they stay comparable.
                    logger = structlog.get_logger()
                    logger.error("an experiment is suspended", experiment=experiment.name, cause=str(error))
        return self._running.get(placement)
