"""`query` in a service: through the feed and swaps, and with no indexing on the engine's thread."""

import asyncio
import threading

from espalier.catalog.apply import apply_changes
from espalier.catalog.changes import Change
from espalier.catalog.word_index import WordIndex
from espalier.engine.messages import ExplainRequest, RecommendRequest
from espalier.serving import queries
from espalier.serving.calls import ANYONE, Call
from tests.serving.test_service import in_service  # noqa: F401


def test_a_missing_index_and_many_edits_are_indexed_beside_the_engine(in_service, monkeypatch):  # noqa: F811
    threads, updated = set(), WordIndex.updated

    def noted(*arguments):
        threads.add(threading.current_thread().name.partition("_")[0])
        return updated(*arguments)

    async def test(service, recommend):
        async def found(query, **fields):
            page = await queries.recommend(service, Call(ANYONE), RecommendRequest(query=query, **fields))
            return {item.id for item in page.items}

        monkeypatch.setattr(WordIndex, "updated", noted)
        monkeypatch.setattr(queries, "MOST_UNINDEXED", 2)
        catalog = service.inventory.snapshot.catalog
        word = catalog.values(catalog.rows(["item-1"]), ["title"])[0]["title"]
        expected = await found(word)
        assert expected and not threads  # The version has the index.

        catalog.words.clear()
        assert await asyncio.gather(found(word), found(word)) == [expected] * 2
        assert threads == {"browsing"}
        catalog.words.clear()
        told = await queries.explain(service, Call(ANYONE), ExplainRequest(item_id="item-1", query="zzz"))
        assert "unmatched" in told.reasons

        threads.clear()
        edits = [Change(f"item-{number}", {"title": "Zither", "available": True}) for number in range(1, 6)]
        await asyncio.to_thread(service.batcher.on_engine, lambda: apply_changes(catalog, edits, 2**60, ""))
        assert await found("zith") == {edit.id for edit in edits}
        assert threads == {"browsing"}

    in_service(test)
