"""Requests and snapshots for tests that call the engine itself."""

from espalier.catalog.apply import apply_changes
from espalier.catalog.changes import parse_changes
from espalier.catalog.values import now_micros
from espalier.engine.index import Index
from espalier.engine.messages import Boost, Cap, RecommendRequest, Slot
from espalier.engine.request import Request
from espalier.engine.retriever import Runtime
from espalier.engine.snapshot import Snapshot


def ask(
    history=(), k=10, filter=None, *, key_filter=None, retriever=None, slots=(), boosts=(), caps=(), **fields
):
    """Filters are parsed already, and rules are pairs."""
    asked = RecommendRequest(
        list(history),
        k=k,
        slots=[Slot(rule.key, positions) for rule, positions in slots],
        boosts=[Boost(rule.key, factor) for rule, factor in boosts],
        caps=[Cap(*cap) for cap in caps],
        **fields,
    )
    rules = [rule for rule, _ in slots], [rule for rule, _ in boosts]
    return Request(asked, filter, *rules, key_filter, retriever_name=retriever)


def unsorted(model, catalog, placement=None, **runtime):
    """A snapshot over the catalog as it is, so that its rows are not the trie's positions."""
    snapshot = Snapshot(catalog, {"model": Index.build(model, catalog, placement)}, Runtime(**runtime))
    snapshot.default.kernel  # noqa: B018 (On a GPU, this loads and checks it.)
    return snapshot


def change(snapshot, *records):
    """As a worker applies one chunk of the feed."""
    catalog, now = snapshot.catalog, now_micros()
    apply_changes(catalog, parse_changes(records, catalog.schema, now), now, snapshot.default.model.sid_map)
    snapshot.admit_newcomers()
