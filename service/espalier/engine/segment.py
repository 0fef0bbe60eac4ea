"""One trie of a retriever, with the ways to search it. Its callers speak of catalog rows."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from time import perf_counter
from typing import Any, Generic, TypeAlias, TypeVar

from torch import Tensor

from espalier.arrays import Floats, Ints
from espalier.catalog.mask import Mask
from espalier.catalog.matches import MatchedMask
from espalier.catalog.shortlist import Shortlist
from espalier.engine.differences import Differences
from espalier.engine.listing import Listing
from espalier.engine.plan import Plan, choose_plan
from espalier.index.bitmap import Bitmap
from espalier.index.order import Order
from espalier.models.base import Model, Searcher
from espalier.search.beam import Array, Kernel
from espalier.search.decoder import Decoder
from espalier.search.narrowing import Narrowing
from espalier.search.proof import beam_search
from espalier.search.query import Query, Result
from espalier.search.scan import scan

T = TypeVar("T")
Selection: TypeAlias = Mask | MatchedMask | Shortlist


@dataclass(slots=True)
class Search:
    """A `Query` in terms of the catalog, which suits any of a retriever's segments."""

    k: int
    owner: int
    mask: Selection
    exclude: list[int]
    candidates: list[int] | None = None
    bonuses: Sequence[tuple[Selection, float]] = ()
    beam: int | None = None
    exact: bool = False
    listing: Listing | None = None
    without: Sequence[Mask] = ()  # Their members are not allowed either.
    floor: float = -math.inf


class _Lazy(Generic[T]):
    """As `cached_property`, which before Python 3.12 holds one lock for all instances.

    The engine would wait on it for another thread's segment, which on a GPU may be waiting for the engine.
    """

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make = make

    def __get__(self, instance: Any, _: type) -> T:
        value = vars(instance)[self._make.__name__] = self._make(instance)
        return value


class Segment:
    def __init__(
        self,
        model: Model,
        order: Order,
        sids: Callable[[], Ints],
        id_rank: Ints,
        load_kernel: Callable[[], Kernel],
        device: str,
    ) -> None:
        """`sids` and `id_rank` are by position. All else is made at first use, so never by a builder."""
        self.order, self._model, self._id_rank = order, model, id_rank
        self._read_sids, self._load_kernel, self._device = sids, load_kernel, device
        self._differences = Differences()

    @_Lazy
    def kernel(self) -> Kernel:
        return self._load_kernel()

    def plan(self, search: Search) -> Plan:
        return self._prepare([search])[1][0]

    def search(self, decoder: Decoder, searches: Sequence[Search]) -> tuple[list[Result], list[Plan]]:
        queries, plans = self._prepare(searches)
        if self._searcher and not any(query.beam for query in queries):
            results = self._searcher.search(decoder, queries, [plan is Plan.SCAN for plan in plans])
        else:
            results = self._search_apart(decoder, queries, plans)
        if self.order.is_mapped:
            rows = iter(self.order.rows([item for result in results for item in result.items]).tolist())
            for result in results:
                result.items = list(islice(rows, len(result.items)))
        return results, plans

    @_Lazy
    def _sids(self) -> Ints:
        return self._read_sids()

    @_Lazy
    def _searcher(self) -> Searcher | None:
        return self._model.searcher(self._sids, self._id_rank)

    def _prepare(self, searches: Sequence[Search]) -> tuple[list[Query], list[Plan]]:
        """Each as a query of this trie, and its plan. Those that share a mask share the work on it."""
        order, queries, plans = self.order, [], []
        is_mapped = order.is_mapped
        bitmaps: dict[int, Bitmap] = {}  # By the mask's identity.
        planned: dict[tuple[Bitmap | None, int], Plan] = {}
        for search in searches:
            mask, exclude, candidates = search.mask, search.exclude, search.candidates
            if is_mapped:
                exclude, candidates = order.positions(exclude), candidates and order.positions(candidates)
            if isinstance(mask, Shortlist):
                bitmap, candidates = None, order.position_array(mask.products).tolist()
            else:
                if (bitmap := bitmaps.get(id(mask))) is None:
                    bitmap = bitmaps[id(mask)] = mask.bitmap(order)
                if search.without:
                    bitmap = self._differences.get(bitmap, [other.bitmap(order) for other in search.without])
            bonuses = (
                [(each.bitmap(order), bonus) for each, bonus in search.bonuses] if search.bonuses else ()
            )
            query = Query(
                search.k,
                search.owner,
                bitmap,
                exclude,
                candidates,
                bonuses,
                search.beam,
                search.exact,
                search.floor,
            )
            queries.append(query)
            if query.beam:
                plans.append(Plan.BEAM)
            elif candidates is not None:
                plans.append(self._plan(query))
            else:
                key = bitmap, query.k
                plans.append(planned.get(key) or planned.setdefault(key, self._plan(query)))
        return queries, plans

    def _plan(self, query: Query) -> Plan:
        eligible = self.order.size if query.mask is None else len(query.mask)
        if query.candidates is not None:
            eligible = min(eligible, len(query.candidates))
        return choose_plan(eligible, self.order.size, query.k, self._model.costs)

    def _search_apart(self, decoder: Decoder, queries: list[Query], plans: list[Plan]) -> list[Result]:
        """Each query goes to the model's searcher or else, by its plan, to a search that suits any."""
        # A GPU runs the model and the search as one graph, so there only encoding counts as the model.
        timed, results = _Timed(decoder) if self._device == "cpu" else decoder, dict[int, Result]()
        ways: Sequence[Plan | None] = plans
        if self._searcher:
            ways = [plan if query.beam else None for query, plan in zip(queries, plans, strict=True)]
        for way in dict.fromkeys(ways):
            places = [place for place, other in enumerate(ways) if other is way]
            theirs = [queries[place] for place in places]
            if way is Plan.BEAM:
                # A GPU's kernels compute every row of a beam, so later passes are narrowed.
                kernel = self.kernel if self._device == "cpu" else Narrowing(self.kernel)
                found = beam_search(kernel, timed, theirs, self._id_rank)
            elif way is Plan.SCAN:
                found = scan(timed, self._sids, theirs, self._id_rank, self._device)
            elif self._searcher:
                found = self._searcher.search(
                    decoder, theirs, [plans[place] is Plan.SCAN for place in places]
                )
            if len(places) == len(queries):
                return found
            results.update(zip(places, found, strict=True))
        return [results[place] for place in range(len(queries))]


class _Timed(Decoder):
    """Adds to another decoder's `seconds` the time that it takes, which may be level by level."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self.normalized = decoder, decoder.normalized
        self.proof_width, self.exact_width = decoder.proof_width, decoder.exact_width

    def logits(self, owners: Tensor, codes: Tensor, levels: range) -> Iterator[Tensor]:
        return self._timed(lambda: self._decoder.logits(owners, codes, levels))

    def arrays(self, owners: Ints, codes: Ints, levels: range) -> Iterator[Floats]:
        return self._timed(lambda: self._decoder.arrays(owners, codes, levels))

    def _timed(self, ask: Callable[[], Iterable[Array]]) -> Iterator[Array]:
        started = perf_counter()
        for logits in ask():
            self._decoder.seconds += perf_counter() - started
            yield logits
            started = perf_counter()
