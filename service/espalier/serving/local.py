"""The recommender without a server."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path

import msgspec
import pyarrow as pa

from espalier.catalog.table import Catalog
from espalier.engine.answers import Explanation, Page
from espalier.engine.explain import explain
from espalier.engine.messages import ExplainRequest, RecommendRequest
from espalier.engine.recommend import recommend
from espalier.engine.request import Request
from espalier.engine.resolve import resolve
from espalier.engine.retriever import Runtime
from espalier.engine.snapshot import Snapshot
from espalier.errors import InvalidInput
from espalier.files import read_items
from espalier.files.matching import check_model_knows_products, check_model_matches
from espalier.files.options import DEFAULTS, FileOptions
from espalier.models.folder import load_model
from espalier.serving.devices import choose_device
from espalier.serving.limits import Limits
from espalier.serving.messages import from_values


class Recommender:
    """A model over a fixed catalog, in this process. It takes the service's requests, and gives its answers.

    `items` is an item file, or an Arrow table with a text column `id`. Threads may share a recommender.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        items: str | os.PathLike[str] | pa.Table,
        *,
        device: str = "cpu",
        limits: Limits | None = None,
        files: FileOptions = DEFAULTS,
    ) -> None:
        device = choose_device(device)
        loaded = load_model(Path(model), device)
        table: pa.Table = items
        if not isinstance(items, pa.Table):
            table = read_items(Path(items), files)
            check_model_matches(Path(items), files, table["id"], loaded.ids)
            check_model_knows_products(Path(items), files, table, loaded.ids)
        self._snapshot = Snapshot.of(loaded, Catalog.from_arrow(table), Runtime(device))
        self._limits = limits or Limits()
        self._lock = threading.Lock()

    def recommend(self, request: RecommendRequest) -> Page:
        (page,) = self.recommend_batch([request])
        if isinstance(page, Exception):
            raise page
        return page

    def recommend_batch(self, requests: Sequence[RecommendRequest]) -> list[Page | Exception]:
        """A page or an error for each request, however many there are."""
        answers: dict[int, Page | Exception] = {}
        sound: dict[int, Request] = {}
        for place, request in enumerate(requests):
            try:
                sound[place] = self._resolve(request)
            except InvalidInput as error:
                answers[place] = error
        places = list(sound)
        for start in range(0, len(places), self._limits.max_batch):
            batch = places[start : start + self._limits.max_batch]
            with self._lock:
                pages = recommend(self._snapshot, [sound[place] for place in batch]).pages
            answers.update(zip(batch, pages, strict=True))
        return [answers[place] for place in range(len(requests))]

    def explain(self, request: ExplainRequest) -> Explanation:
        resolved = self._resolve(request)
        with self._lock:
            return explain(self._snapshot, resolved, request.item_id)

    def _resolve(self, request: RecommendRequest) -> Request:
        try:  # Making a message checks nothing.
            request = from_values(msgspec.to_builtins(request), type(request))
        except TypeError as error:
            raise InvalidInput(f"a request holds only what JSON can: {error}") from None
        for field in ("user_id", "min_feed_position"):
            if getattr(request, field):
                raise InvalidInput("only a running service has stored histories and a feed").at(field)
        self._limits.check_request(request)
        return resolve(request, self._snapshot.catalog.schema, None, self._limits.filters)
