"""How the built-in retriever reads content, and places items that it was not trained on."""

import numpy as np
import pyarrow as pa
import pytest

from espalier.catalog.table import Catalog
from espalier.engine.recommend import recommend
from espalier.errors import InvalidInput
from espalier.models.builtin.content import Content, ContentColumns, embedding_width
from espalier.training.features import as_matrix
from tests.support.engine import ask, unsorted
from tests.support.shop import trained_shop


def copies(row, count):
    """New items with the content of one of the shop's."""
    items = trained_shop().items.take([row] * count)
    return items.set_column(0, "id", pa.array([f"new-{row}-{number}" for number in range(count)]))


def page(new, history, **fields):
    shop = trained_shop()
    items = Catalog.from_arrow(pa.concat_tables([shop.items, new]).drop_columns("available"))
    snapshot = unsorted(shop.model, items)
    return recommend(snapshot, [ask(history, **fields)]).pages[0].items


def test_a_new_item_is_recommended_after_items_like_it():
    new = pa.concat_tables([copies(row, 1) for row in range(0, 300, 15)])
    for row in (0, 45, 210):
        (first,) = page(new, [f"item-{row}"], candidates=new["id"].to_pylist(), k=1)
        assert first.id == f"new-{row}-0"


def test_a_new_item_counts_as_history():
    after_new, after_known, after_none = (
        {item.id for item in page(copies(7, 1), history, exclude=["item-7", "new-7-0"])}
        for history in (["new-7-0"], ["item-7"], [])
    )
    assert len(after_new & after_known) >= 9 > len(after_new & after_none)


def test_new_items_get_sids_of_their_own_until_those_run_out():
    model = trained_shop().model
    sids = model.place(copies(7, 6)).sids
    assert (sids < model.vocab_sizes).all()
    assert len(np.unique(sids[:3], axis=0)) == len(np.unique(sids, axis=0)) == 3
    assert not {*map(tuple, sids)} & {*map(tuple, model.known.sids)}
    np.testing.assert_array_equal(model.place(copies(7, 1), taken=sids[:1]).sids, sids[1:2])


def test_a_given_sid_holds_only_for_a_new_item_and_within_the_vocabulary():
    shop = trained_shop()
    items = pa.concat_tables([shop.items[:1], copies(7, 2)])
    sids = shop.model.place(items, given=np.array([[1, 1], [2, 2], [2, 10**6]], np.int32)).sids
    own = shop.model.place(items).sids
    assert sids.tolist() == [own[0].tolist(), [2, 2], own[1].tolist()]


def test_lookalikes_are_the_nearest_by_cosine():
    content = Content.fit(trained_shop().items, ContentColumns(["title", "category", "regions"]))
    vectors = as_matrix(content.known, len(content.vocabulary)).toarray()
    expected = vectors @ vectors.T
    np.fill_diagonal(expected, 0)
    items, cosines = content.lookalikes(5)
    np.testing.assert_allclose(cosines, -np.sort(-expected)[:, :5], atol=1e-5)
    np.testing.assert_allclose(cosines, np.take_along_axis(expected, items, 1), atol=1e-5)


@pytest.mark.parametrize(
    ("spelling", "plain"),
    [
        ("<b>GREEN</b> &amp; tea https://example.com/black", "green tea"),
        ("cafe\u0301 \uff47reen", "caf\u00e9 green"),
        ("緑茶", "茶 緑"),
    ],
)
def test_markup_case_and_normal_forms_do_not_change_an_item(spelling, plain):
    content = Content.fit(pa.table({"title": ["black tea", plain, None, ""]}), ContentColumns(["title"]))
    items, cosines = content.nearest(content.vectors(pa.table({"title": [spelling]})), 1)
    assert (items[0, 0], cosines[0, 0]) == (1, pytest.approx(1))


def test_embeddings_find_their_neighbours_however_they_are_written():
    vectors = np.random.default_rng(0).standard_normal((50, 12)).round(3)
    known = pa.table({"id": list(map(str, range(50))), "v": [str(row.tolist()) for row in vectors]})
    content = Content.fit(known, ContentColumns((), "v", embedding_width(known, "v")))
    moved = pa.table({"v": [list(map(str, 2 * row + 0.1)) for row in vectors]})
    assert content.nearest(content.vectors(moved), 1)[0][:, 0].tolist() == list(range(50))


@pytest.mark.parametrize("cell", ["[1, 2, 3]", "[1, x]", "[0, 0]", "[1, 1e99]"])
def test_a_bad_embedding_names_its_item(cell):
    items = pa.table({"id": ["a", "b", "c", "d"], "v": ["[1, 2]", None, cell, "3 4"]})
    with pytest.raises(InvalidInput, match="item 'c' in v is not 2 numbers"):
        embedding_width(items, "v")
