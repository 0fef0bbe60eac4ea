"""The faults, and the seeded rounds in which they come. Each fault ends by undoing itself."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial

from benchmarks.faults.cluster import Cluster
from benchmarks.faults.node import Node
from benchmarks.faults.shop import Shop

LATEST_START, LONGEST = 1.0, 2.5  # Seconds. The longest pause outlasts the builder's lease.
MOST_SKEW = 60
# Every run opens with these rounds, so a short one has each kind. The first leaves the workers free to write.
OPENING = (
    ("failover lagging", "pause builder-0", "full disk versions", "skew worker-1"),
    ("kill worker-0", "kill primary", "pause worker-1", "cut redis clients", "cut callers", "skew redis-1"),
)


@dataclass(frozen=True)
class Fault:
    kind: str
    target: str
    chance: float  # Of being drawn in a round. Faults that take long to recover from are rarer.
    holds: str  # A round has one fault for each of these.
    strike: Callable[[random.Random], AbstractContextManager[object]]

    def __str__(self) -> str:
        return f"{self.kind} {self.target}"

    def happen(self, seed: float) -> None:
        draws = random.Random(seed)
        time.sleep(draws.uniform(0, LATEST_START))
        seconds = draws.uniform(0.2, LONGEST)
        with self.strike(draws):
            time.sleep(seconds)


def rounds(faults: list[Fault], seed: int) -> Iterator[list[tuple[Fault, float]]]:
    """Faults that are to overlap, each with its own seed."""
    draws = random.Random(seed)
    named = {str(fault): fault for fault in faults}
    for names in OPENING:
        yield [(named[name], draws.random()) for name in names]
    while True:
        shuffled = draws.sample(faults, len(faults))
        chosen = {fault.holds: fault for fault in shuffled if draws.random() < fault.chance}
        yield [(fault, draws.random()) for fault in chosen.values()]


def faults_of(cluster: Cluster, shop: Shop) -> list[Fault]:
    """One Redis server is down at a time, and one Sentinel. No replicated store outlives any number."""
    group, ours = cluster.redis, [*cluster.workers, cluster.builder]

    def skewed(node: Node, draws: random.Random) -> AbstractContextManager[None]:
        return node.skewed(draws.choice([-1, 1]) * MOST_SKEW ** draws.random())

    def cut(kind: str, _: random.Random) -> ExitStack:
        cluster.wait_until(lambda: group.cut(kind), "the primary to answer", [])
        return ExitStack()

    def failed_over(stopped: Callable[[Node], AbstractContextManager[None]], lag: float) -> ExitStack:
        """For `lag` seconds before the primary stops, nothing reaches its replicas."""
        old = group.primary
        with ExitStack() as stop:
            with ExitStack() as behind:
                if lag:
                    for replica in group.replicas:
                        behind.enter_context(replica.paused())
                    cluster.wait_until(lambda: group.cut("replica"), "the primary to answer", [])
                    time.sleep(lag)
                stop.enter_context(stopped(old))
            cluster.wait_until(lambda: group.elected() not in (None, old), "a failover", [])
        return ExitStack()  # The old primary is back, and does not know yet that it has been replaced.

    def primary_disk_full(_: random.Random) -> ExitStack:
        """Redis exits when it cannot write its log, so it is started again once there is room."""
        primary, undo = group.primary, ExitStack()
        undo.callback(lambda: primary.process.poll() is None or primary.start())
        undo.callback(time.sleep, 0.5)
        undo.enter_context(group.disks[primary].full([primary]))
        return undo

    def of_process(node: Node) -> list[Fault]:
        return [
            Fault("kill", node.name, 0.08, node.name, lambda _: node.killed()),
            Fault("pause", node.name, 0.7, node.name, lambda _: node.paused()),
        ]

    return [
        *(fault for node in ours for fault in of_process(node)),
        Fault("failover", "lagging", 0.06, "redis", lambda _: failed_over(Node.killed, 1)),
        Fault("failover", "killed", 0.06, "redis", lambda _: failed_over(Node.killed, 0)),
        Fault("failover", "paused", 0.06, "redis", lambda _: failed_over(Node.paused, 0)),
        Fault("kill", "primary", 0.15, "redis", lambda _: group.primary.killed()),
        Fault("pause", "primary", 0.2, "redis", lambda _: group.primary.paused()),
        Fault("full disk", "primary", 0.08, "redis", primary_disk_full),
        Fault("kill", "replica", 0.3, "redis", lambda draws: draws.choice(group.replicas).killed()),
        Fault("pause", "replica", 0.3, "redis", lambda draws: draws.choice(group.replicas).paused()),
        Fault("kill", "sentinel", 0.4, "sentinel", lambda draws: draws.choice(group.sentinels).killed()),
        Fault("full disk", "versions", 0.4, "disk", lambda _: cluster.versions.full(ours)),
        Fault("cut", "redis clients", 0.8, "clients", partial(cut, "normal")),
        Fault("cut", "replication", 0.4, "replication", partial(cut, "replica")),
        Fault("cut", "callers", 0.4, "callers", lambda _: shop.hanging_up()),
        *(
            Fault("skew", node.name, 0.4, f"{node.name} clock", partial(skewed, node))
            for node in (*ours, *group.servers)
        ),
    ]
