"""The workers under test, behind what a load balancer would do: poll readiness, and choose a ready one."""

import json
import random
import socket
from http.client import HTTPException
from typing import Any

import gevent
import grpc
from geventhttpclient import HTTPClient
from google.protobuf import json_format
from grpc.experimental.gevent import init_gevent

from espalier.v1.espalier_pb2 import RecommendRequest
from espalier.v1.espalier_pb2_grpc import EspalierServiceStub

init_gevent()  # Or one gRPC call would block every user.

TIMEOUT_SECONDS = 60
POLL_SECONDS = 0.25
SERVICE_CONFIG = '{"loadBalancingConfig": [{"round_robin": {}}], "healthCheckConfig": {"serviceName": ""}}'


class CallFailed(Exception):
    """Its text is the service's error code, where there is one."""


class Worker:
    """`target` is an HTTP URL and, after a comma, a gRPC address."""

    def __init__(self, target: str, key: str | None, stub: EspalierServiceStub | None) -> None:
        self._url, self._stub = target.partition(",")[0], stub
        self._headers = {"authorization": f"Bearer {key}"} if key else {}
        self.ready = False

    def poll(self) -> None:
        if not self.ready:
            self._connect()  # It may have restarted, which leaves the old connections dead.
        try:
            self.http("GET", "/readyz")
            self.ready = True
        except CallFailed:
            self.ready = False

    def http(self, method: str, path: str, body: object = None) -> Any:
        content = b"" if body is None else json.dumps(body).encode()
        try:
            with self._client.request(method, path, content, self._headers) as response:
                answer = response.read()
        except (OSError, HTTPException) as error:
            raise CallFailed(type(error).__name__) from None
        if response.status_code == 200:
            return json.loads(answer)
        is_ours = response.get("content-type") == "application/problem+json"
        raise CallFailed(json.loads(answer)["code"] if is_ours else f"HTTP {response.status_code}")

    def grpc_recommend(self, body: dict[str, Any]) -> dict[str, Any]:
        """The channel picks the worker, as a gRPC client's does."""
        if self._stub is None:
            raise CallFailed("no target has a gRPC address")
        request = json_format.ParseDict(body, RecommendRequest())
        try:
            page = self._stub.Recommend(
                request, TIMEOUT_SECONDS, list(self._headers.items()), wait_for_ready=True
            )
        except grpc.RpcError as error:
            trailers = dict(error.trailing_metadata() or ())
            raise CallFailed(trailers.get("error-code", error.code().name)) from None
        return json_format.MessageToDict(
            page, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
        )

    def _connect(self) -> None:
        self._client = HTTPClient.from_url(self._url, concurrency=10_000, network_timeout=TIMEOUT_SECONDS)


def _balanced_stub(targets: list[str]) -> EspalierServiceStub | None:
    """One channel over every worker that has a gRPC address, set up as docs/serving.md says."""
    addresses = [address.rpartition(":") for target in targets if (address := target.partition(",")[2])]
    if not addresses:
        return None
    listed = ",".join(f"{socket.gethostbyname(host)}:{port}" for host, _, port in addresses)
    options = [("grpc.service_config", SERVICE_CONFIG), ("grpc.max_reconnect_backoff_ms", 1000)]
    return EspalierServiceStub(grpc.insecure_channel(f"ipv4:{listed}", options))


class Fleet:
    def __init__(self, targets: list[str], key: str | None) -> None:
        stub = _balanced_stub(targets)
        self._workers = [Worker(target, key, stub) for target in targets]
        for worker in self._workers:
            worker.poll()
            gevent.spawn(self._watch, worker)

    def choose(self) -> Worker:
        if not (ready := [worker for worker in self._workers if worker.ready]):
            raise CallFailed("no worker is ready")
        return random.choice(ready)

    @staticmethod
    def _watch(worker: Worker) -> None:
        while True:
            gevent.sleep(POLL_SECONDS)
            worker.poll()
