"""`query` through real servers: both transports, keys, the feed and swaps."""

from contextlib import closing

from espalier import RecommendRequest
from tests.inventory.workers import eventually
from tests.support.transports import ids


def test_a_server_and_a_recommender_find_the_same(api, local, catalog):
    query = catalog["item-1"]["title"].upper()[:-1]
    expected = [item.id for item in local.recommend(RecommendRequest(query=query, k=300)).items]
    assert 0 < len(expected) < 50
    assert ids(api.call("recommend", query=query, k=300)) == expected


def test_a_word_in_a_hidden_attribute_is_like_one_that_no_item_has(api, transport, server, catalog):
    region = next(
        item["regions"][0] for item in catalog.values() if item["regions"] and not item["age_rating"]
    )
    assert ids(api.call("recommend", query=f"{region} {region}"))
    with closing(transport(server, "children-secret")) as children:
        pages = [children.call("recommend", query=f"{word} {word}") for word in (region, "zzz")]
    assert [(ids(page), page.get("notices", [])) for page in pages] == [([], [])] * 2


def test_it_follows_edits_and_new_items_at_once_and_across_a_swap(open_server):
    with open_server.client() as client:

        def found(query):
            page = client.recommend(RecommendRequest(query=query, min_feed_position=position))
            return {item.id for item in page.items}, page.version

        before = client.recommend(RecommendRequest()).version
        client.write_items([{"id": "item-1", "title": "Große Zither", "available": True}])
        position = client.write_items([{"id": "zither", "title": "Kleine Zither", "available": True}])
        assert found("GROSSE zi")[0] == {"item-1"}
        assert found("zith")[0] == {"item-1", "zither"}
        eventually(lambda: found("zith")[1] > before)  # A new item brings a version.
        assert found("zith")[0] == {"item-1", "zither"}
        position = client.write_items([{"id": "zither", "title": "Harfe"}])
        assert (found("zith")[0], found("harf")[0]) == ({"item-1"}, {"zither"})
