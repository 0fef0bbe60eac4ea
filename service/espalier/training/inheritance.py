"""What a training run takes over from an earlier model: its items, their content, and what it has learned."""

import copy
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Ints
from espalier.errors import InvalidInput
from espalier.models.builtin.content import Content, ContentColumns
from espalier.models.builtin.items import KnownItems
from espalier.models.builtin.model import BuiltinModel
from espalier.models.builtin.sparse import SparseRows


def rows_in(ids: pa.Array, listed: pa.Array) -> Ints:
    """Where each of `ids` is listed, or -1."""
    return np.asarray(pc.index_in(ids, listed).fill_null(-1))


def inherit_items(items: pa.Table | None, earlier: BuiltinModel) -> pa.Table:
    """The item table, and then a blank row for each of the model's items that it lacks."""
    known = pa.table({"id": earlier.ids.cast(pa.string())})
    if items is None:
        return known
    unlisted = known.filter(pc.invert(pc.is_in(known["id"], items["id"])))
    return pa.concat_tables([items, unlisted], promote_options="default")


def inherit_content(
    catalog: pa.Table, ids: pa.Array, source: ContentColumns, earlier: BuiltinModel
) -> Content:
    """An item keeps the content that it had if the catalog gives it none, or lacks a content column."""
    had, rows = earlier.content, rows_in(ids, earlier.ids)
    fresh = Content.fit(catalog, source)
    lacks_a_column = any(name not in catalog.column_names for name in columns_of(source))
    kept = (np.diff(had.take(rows).known.starts) > 0) & (lacks_a_column | (np.diff(fresh.known.starts) == 0))
    if not kept.any():
        return fresh
    widths = had.source.embedding_width, source.embedding_width
    if all(widths) and widths[0] != widths[1]:
        raise InvalidInput(
            f"the model's embeddings have {widths[0]} numbers and the file's {widths[1]}, so the file must "
            f"describe all of the model's items, such as {ids[int(kept.argmax())].as_py()!r}"
        )
    # Old terms keep their places and weights, so that kept rows and new ones can be compared.
    added = rows_in(fresh.vocabulary, had.vocabulary) < 0
    widened = replace(
        fresh,
        vocabulary=pa.concat_arrays([had.vocabulary, fresh.vocabulary.filter(added)]),
        idf=np.append(had.idf, fresh.idf[added]),
    )
    old, new = had.known, widened.vectors(catalog)
    both = SparseRows(
        np.append(old.starts, old.starts[-1] + new.starts[1:]),
        np.append(old.columns, new.columns),
        np.append(old.weights, new.weights),
    )
    return replace(widened, known=both).take(np.where(kept, rows, len(earlier.ids) + np.arange(len(ids))))


def columns_of(source: ContentColumns) -> list[str]:
    return [*source.text_columns, *([source.embedding_column] if source.embedding_column else [])]


def inherit_vectors(known: KnownItems, earlier: KnownItems) -> None:
    """An item starts as it was, and a new one as the most similar item that is not new."""
    rows = rows_in(known.ids, earlier.ids)
    choices = np.column_stack([rows, np.where(known.similarity > 0, rows[known.lookalikes], -1)])
    rows = choices[np.arange(len(rows)), (choices >= 0).argmax(1)]
    found = rows >= 0
    known.vectors[found], known.biases[found] = earlier.vectors[rows[found]], earlier.biases[rows[found]]


def carried_over(start: BuiltinModel, earlier: BuiltinModel) -> BuiltinModel:
    """The earlier model over the items of `start`, which has its weights but lookalikes by content alone."""
    rows = rows_in(start.ids, earlier.ids)
    old = rows >= 0
    moved = rows_in(earlier.ids, start.ids)[earlier.known.lookalikes[rows[old]]]
    strengths = np.where(moved < 0, 0, earlier.known.similarity[rows[old]])
    blanks_last = np.argsort(moved < 0, axis=1, kind="stable")
    known = copy.deepcopy(start.known)
    known.lookalikes[old] = np.take_along_axis(moved.clip(0), blanks_last, 1)
    known.similarity[old] = np.take_along_axis(strengths, blanks_last, 1)
    if earlier.network.shape.repeats:
        known.habits[old] = earlier.known.habits[rows[old]]
    return BuiltinModel(earlier.network, known, start.content, start.sid_map, {})
