"""Which server is the primary, as a set of Sentinels has it."""

import time
from typing import Any

import redis
from redis.sentinel import MasterNotFoundError, Sentinel

PrimaryState = dict[str, Any]

# A failover takes several ticks of a Sentinel's timer, so none ends this soon after all were calm.
CALM_SECONDS = 0.1

_REPLACING = {"s_down", "o_down", "failover_in_progress"}


class Sentinels(Sentinel):
    """Believes the newest configuration among all that answer.

    redis-py believes the first to answer, which in a partition can be one that missed the failover.
    """

    def __init__(self, addresses: list[tuple[str, int]], service: str, options: dict[str, Any]) -> None:
        super().__init__(addresses, sentinel_kwargs=options)
        self.service = service
        self._answered: list[redis.Redis] = []
        self._replicas = 0
        self._calm = ("", 0), 0.0  # A primary that no Sentinel doubted, and until when that is relied on.

    def discover_master(self, service_name: str) -> tuple[str, int]:
        states, errors = self._ask(self.sentinels)
        self._answered = list(states)
        for state in _newest(list(states.values())):
            self._replicas = state["num-slaves"]
            if not state["is_sdown"]:
                return state["ip"], state["port"]
        cause = "it is down" if states else errors[0]
        raise MasterNotFoundError(f"no Sentinel names a primary for {service_name!r}: {cause}")

    def is_replacing(self, address: tuple[str, int]) -> bool:
        """Whether a replica may be promoted while another still confirms this primary's writes.

        A primary that has just come back may still be held to be down, which is enough to start a failover.
        """
        if self._replicas < 2:
            return False
        return any(self._opinion_of(address))

    def has_replaced(self, address: tuple[str, int]) -> bool:
        """Whether another primary may have acknowledged a write. The old one answers reads for a while."""
        (primary, until), now = self._calm, time.monotonic()
        if primary == address and now < until:
            return False
        replaced, doubted = self._opinion_of(address)
        if not (replaced or doubted):
            self._calm = address, now + CALM_SECONDS
        return replaced

    def _opinion_of(self, address: tuple[str, int]) -> tuple[bool, bool]:
        """Whether any Sentinel names another primary, and whether any may be about to."""
        answers, _ = self._ask(self._answered)  # Asking one that is down would delay every call.
        states = _newest(list(answers.values()))
        return (
            any((state["ip"], state["port"]) != address for state in states),
            any(_REPLACING & set(state["flags"].split(",")) for state in states),
        )

    def _ask(self, sentinels: list[redis.Redis]) -> tuple[dict[redis.Redis, PrimaryState], list[str]]:
        states: dict[redis.Redis, Any] = {}
        errors = []
        for sentinel in sentinels:
            try:
                states[sentinel] = sentinel.sentinel_master(self.service)
            except redis.RedisError as error:
                errors.append(str(error))
        return states, errors


def _newest(states: list[PrimaryState]) -> list[PrimaryState]:
    epoch = max((int(state["config-epoch"]) for state in states), default=0)
    return [state for state in states if int(state["config-epoch"]) == epoch]
