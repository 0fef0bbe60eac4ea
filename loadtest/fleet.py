"""The workers under test, behind what a load balancer would do: poll readiness, and choose a ready one."""

import json
import random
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


class CallFailed(Exception):
    """Its text is the service's error code, where there is one."""


class Worker:
    """`target` is an HTTP URL and, after a comma, a gRPC address."""

    def __init__(self, target: str, key: str | None) -> None:
        self._url, _, self._grpc_address = target.partition(",")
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
        if not self._grpc_address:
            raise CallFailed("the target has no gRPC address")
        request = json_format.ParseDict(body, RecommendRequest())
        try:
            page = self._stub.Recommend(request, TIMEOUT_SECONDS, list(self._headers.items()))
        except grpc.RpcError as error:
            trailers = dict(error.trailing_metadata() or ())
            raise CallFailed(trailers.get("error-code", error.code().name)) from None
        return json_format.MessageToDict(
            page, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
        )

    def _connect(self) -> None:
        self._client = HTTPClient.from_url(self._url, concurrency=10_000, network_timeout=TIMEOUT_SECONDS)
        if self._grpc_address:
            own_connection = [("grpc.use_local_subchannel_pool", 1)]  # A shared one remembers its back-off.
            self._stub = EspalierServiceStub(grpc.insecure_channel(self._grpc_address, own_connection))


class Fleet:
    def __init__(self, targets: list[str], key: str | None) -> None:
        self._workers = [Worker(target, key) for target in targets]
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
