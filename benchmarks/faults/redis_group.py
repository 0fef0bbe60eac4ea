"""A Redis primary, two replicas and three Sentinels."""

from contextlib import suppress
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from benchmarks.faults.disk import Disk
from benchmarks.faults.node import Node
from loadtest.stack import REDIS, Container, Stack, free_ports

SERVICE = "espalier"

# Settings go in files, where Redis records a change of role, so that a restart keeps it.
_SERVER = """
appendonly yes
appendfsync always
maxmemory-policy noeviction
save ""
repl-diskless-sync-delay 0
repl-diskless-load on-empty-db
"""
_SENTINEL = f"""
sentinel monitor {SERVICE} 127.0.0.1 {{primary}} 2
sentinel down-after-milliseconds {SERVICE} 1500
sentinel failover-timeout {SERVICE} 3000
"""


class RedisGroup:
    def __init__(self, stack: Stack, mount: bool) -> None:
        self._stack = stack
        primary, *others = free_ports(6)
        replicas, sentinels = others[:2], others[2:]
        self.servers: list[Node] = []
        self.disks: dict[Node, Disk] = {}
        for number, port in enumerate([primary, *replicas]):
            disk = Disk(stack.folder / f"redis-{number}", stack, mount)
            role = f"replicaof 127.0.0.1 {primary}\n" if number else ""
            self.servers.append(self._node(f"redis-{number}", port, f'{_SERVER}dir "{disk.folder}"\n{role}'))
            self.disks[self.servers[-1]] = disk
        # Left to itself, a Sentinel takes up to 10 s to learn of the replicas.
        known = "".join(f"sentinel known-replica {SERVICE} 127.0.0.1 {port}\n" for port in replicas)
        self.sentinels = [
            self._node(f"sentinel-{number}", port, _SENTINEL.format(primary=primary) + known, "--sentinel")
            for number, port in enumerate(sentinels)
        ]
        self.url = f"redis+sentinel://{','.join(f'127.0.0.1:{port}' for port in sentinels)}/{SERVICE}"
        self.primary = self.servers[0]  # As of the last time that the group was settled.

    @property
    def replicas(self) -> list[Node]:
        return [server for server in self.servers if server is not self.primary]

    def elected(self) -> Node | None:
        """The primary that the running Sentinels all name, unless one doubts it or is replacing it."""
        try:
            running = [each for each in self.sentinels if each.process.poll() is None]
            views = [_call(each, "SENTINEL MASTER", SERVICE) for each in running]
        except redis.RedisError:
            return None
        pairs = [dict(zip(view[::2], view[1::2], strict=True)) for view in views]
        named = {(int(view["port"]), view["flags"], view["num-other-sentinels"]) for view in pairs}
        return next((each for each in self.servers if named == {(_port(each), "master", "2")}), None)

    def settle(self) -> bool:
        """Whether there is one primary, whose replicas are in step and have their data on disk."""
        if (primary := self.elected()) is None:
            return False
        try:
            states = {server: _call(server, "INFO") for server in self.servers}
            for server, state in states.items():
                if server is not primary and f"master_port:{_port(primary)}\r" not in state:
                    if "role:master" in states[primary] and self.elected() is primary:
                        # Sentinel does the same to an old primary, but only after some 10 s.
                        _call(server, "REPLICAOF", "127.0.0.1", _port(primary))
                        _call(server, "CONFIG REWRITE")
                    return False
        except redis.RedisError:
            return False
        self.primary = primary
        saved = "aof_rewrite_in_progress:0", "aof_rewrite_scheduled:0", "aof_last_write_status:ok"
        return (
            states[primary].count("state=online") == len(self.replicas)
            and all("master_link_status:up" in states[server] for server in self.replicas)
            and all(line in state for state in states.values() for line in saved)
        )

    def cut(self, kind: str) -> bool:
        """Close the primary's connections of a kind, `normal` or `replica`. False if it gives no answer."""
        with suppress(redis.RedisError):
            _call(self.primary, "CLIENT KILL", "TYPE", kind)
            return True
        return False

    def _node(self, name: str, port: int, settings: str, *flags: str) -> Node:
        file = self._stack.folder / f"{name}.conf"
        file.write_text(f"bind 127.0.0.1\nport {port}\n{settings}")
        service = {"command": ["redis-server"], "volumes": []}
        container = Container(service, file.with_suffix(".log"), {REDIS: port})
        self._stack.callback(container.kill)
        return Node(container, str(file), *flags)


def _port(node: Node) -> int:
    return node.container.ports[REDIS]


def _call(node: Node, command: str, *arguments: str | int) -> Any:
    """The reply as Redis sent it."""
    options = {"protocol": 2, "decode_responses": True, "socket_timeout": 1, "retry": Retry(NoBackoff(), 0)}
    connection = redis.Connection(host="127.0.0.1", port=_port(node), **options)
    try:
        connection.send_command(command, *arguments)
        return connection.read_response()
    finally:
        connection.disconnect()
