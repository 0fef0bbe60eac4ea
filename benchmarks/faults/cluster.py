"""Every process of the service under test."""

from collections.abc import Callable
from typing import Any

from benchmarks.faults.disk import Disk
from benchmarks.faults.node import Node
from benchmarks.faults.redis_group import RedisGroup
from loadtest.stack import Stack, wait_until

ITEMS = 1000
# A short lease and frequent checkpoints put builds, swaps and trims in the way of the faults.
BUILDER_FLAGS = "--lease=2", "--debounce=0.5", "--max-delay=2", "--checkpoint-age=3"


class Cluster:
    def __init__(self, stack: Stack, mount: bool) -> None:
        self.stack = stack
        self.versions = Disk(stack.folder / "versions", stack, mount)
        self.redis = RedisGroup(stack, mount)
        variables = {"ESPALIER_REDIS": self.redis.url, "OMP_NUM_THREADS": "1"}
        self.builder = Node(stack.builder, *BUILDER_FLAGS, **variables)
        self.workers = [Node(worker, **variables) for worker in stack.workers]
        self.nodes = [*self.redis.servers, *self.redis.sentinels, self.builder, *self.workers]

    def start(self) -> None:
        for node in (*self.redis.servers, *self.redis.sentinels):
            node.start()
        self.stack.make_shop(ESPALIER_DEMO_SIZE=str(ITEMS), ESPALIER_DEMO_EPOCHS="1", OMP_NUM_THREADS="1")
        self.wait_until(self.redis.settle, "Redis to settle", self.redis.servers)
        for node in (self.builder, *self.workers):
            node.start()

    def wait_until(
        self, condition: Callable[[], Any], what: str, needed: list[Node] | None = None, seconds: float = 180
    ) -> Any:
        """Gives up at once if a process that is needed has ended. By default all are."""

        def holds() -> Any:
            for node in self.nodes if needed is None else needed:
                if (status := node.process.poll()) is not None:
                    raise ChildProcessError(f"{node.name} ended with {status}")
            return condition()

        return wait_until(holds, what, seconds)
