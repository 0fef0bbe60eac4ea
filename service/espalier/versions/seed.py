"""The first version of an empty store."""

from dataclasses import replace
from datetime import UTC, datetime

from espalier.catalog.table import Catalog
from espalier.engine.snapshot import Snapshot
from espalier.errors import InvalidInput
from espalier.feed import entries
from espalier.feed.cursor import Cursor
from espalier.feed.lease import Fenced
from espalier.feed.push import saved_at
from espalier.files import read_items
from espalier.files.matching import check_model_knows_products, check_model_matches
from espalier.versions.build import BuildPlan, build, building
from espalier.versions.folder import Version
from espalier.versions.replica import Replica
from espalier.versions.seen import Seen, items_digest
from espalier.versions.settings import Observer
from espalier.versions.store import Store


def seed(store: Store, observe: Observer) -> None:
    """Make the first version of an empty store from the settings' model and items."""
    settings, empty = store.settings, f"{store.folder.location} holds no version yet"
    if settings.model is None:
        raise InvalidInput(f"{empty}: give --model and --items to seed it")
    if settings.items is None:
        raise InvalidInput(
            f"{empty}, and a model does not know what is in stock: give --items, a file with at least "
            "a column of IDs, or the --data-dir of the store that you mean"
        )
    with building(store, observe) as holder:
        if store.reconcile():
            raise Fenced("another worker has seeded the store")
        seen, saved = Seen(), saved_at(settings.items)
        seen.note_edit_times(saved)
        seen.items.note(settings.items, items_digest(settings.items, settings.files))
        table = read_items(settings.items, settings.files, silence=None)
        name = store.folder.add_model(settings.model)
        model = store.model(name)
        check_model_matches(settings.items, settings.files, table["id"], model.ids)
        check_model_knows_products(settings.items, settings.files, table, model.ids)
        seen.model.note(settings.model, name)
        seen.write(store.folder, table)
        # Entries that came before the seed apply on top of it. Adding one of our own gives
        # the version a count of entries, by which a replica can tell if the feed is ever flushed.
        store.feed.append(entries.EPOCH)
        base = unindexed(store, name, Catalog.from_arrow(table))
        base.catch_up()
        base.snapshot.catalog.date_sell_outs(saved)
        base.cursor = replace(base.cursor, gaps=())
        build(store, holder, BuildPlan(base, "", (name,), "seed", check=_require_some_placed))


def unindexed(store: Store, model: str, catalog: Catalog) -> Replica:
    """What comes before the first version: a catalog at the start of the feed, with no retriever."""
    cursor = Cursor(sid_map=store.model(model).sid_map)
    version = Version("", (model,), cursor.sid_map, cursor, datetime.now(UTC), "", len(catalog), 0)
    return Replica(store, version, Snapshot(catalog, {}), cursor, "")


def _require_some_placed(built: Snapshot) -> None:
    index = built.default.index
    if len(built.catalog) and not (index.placement.placed & ~index.model.strangers(index.placement)).any():
        raise InvalidInput("the model can place none of the items: are their IDs those that it was made for?")
