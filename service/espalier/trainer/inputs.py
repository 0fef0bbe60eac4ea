"""What a training starts from: the live model, today's products, and the log's events."""

from dataclasses import dataclass
from datetime import datetime
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.catalog.event_types import NEGATIVE_TYPES
from espalier.catalog.table import Catalog
from espalier.catalog.values import datetime_of
from espalier.engine.times import micros_of
from espalier.errors import InvalidInput, NotReady
from espalier.events.export import in_sequence
from espalier.events.log import Log
from espalier.files.matching import product_ids
from espalier.files.variants import products_alone
from espalier.models.builtin.model import BuiltinModel
from espalier.versions.folder import Version
from espalier.versions.replica import Replica
from espalier.versions.store import Store

# An event that is dated in the future waits for its time, or it would be the newest in every test.
_USABLE = (
    "FROM events WHERE time <= make_timestamp($now) AND NOT list_contains($negative, coalesce(type, ''))"
)
_SIZE = f"SELECT count(*), epoch_us(min(received)) {_USABLE}"
_OLDEST = f"SELECT micros FROM {in_sequence(_USABLE)} ORDER BY micros DESC LIMIT 1 OFFSET $newer"
_EVENTS = f"""SELECT user_id AS "user", item_id AS item, make_timestamp(micros) AS time, type
FROM {in_sequence(_USABLE)} WHERE micros >= $oldest ORDER BY micros, user_id, item_id, type"""


@dataclass(frozen=True)
class Live:
    """What is being served."""

    version: Version
    model: BuiltinModel
    catalog: Catalog

    @classmethod
    def of(cls, store: Store) -> Self:
        if not (active := store.reconcile()):
            raise NotReady(f"{store.folder.location} holds no version yet, so there is no model to refresh")
        replica = Replica.load_sound(store, active)
        if not isinstance(model := replica.snapshot.default.model, BuiltinModel):
            raise InvalidInput(
                f"the live model, {replica.version.model}, is an imported one, and the trainer can refresh "
                "only a model that espalier train made"
            )
        replica.catch_up()
        return cls(replica.version, model, replica.snapshot.catalog)

    def products(self) -> pa.Table:
        return products_alone(self.catalog.export())


@dataclass(frozen=True)
class Logged:
    events: pa.Table  # user, item, time and type; oldest first. Each is of a positive type, and of a product.
    began: datetime | None  # When the log received the first event that it still has.

    @classmethod
    def read(cls, log: Log, live: Live, now: datetime, most: int) -> Self:
        """About the `most` newest events, less those of items that neither catalog nor model knows."""
        usable = {"now": micros_of(now), "negative": sorted(NEGATIVE_TYPES)}
        with log.reading() as db:
            ((count, began),) = db.execute(_SIZE, usable).fetchall()
            oldest = np.iinfo(np.int64).min
            if count > most:
                ((oldest,),) = db.execute(_OLDEST, usable | {"newer": most - 1}).fetchall()
            events = db.sql(_EVENTS, params=usable | {"oldest": oldest}).to_arrow_table()
        listed = live.catalog.to_arrow(attributes=())  # A deleted variant still names its product here.
        events = events.set_column(1, "item", product_ids(events["item"], listed))
        known = pa.chunked_array([*listed["id"].chunks, live.model.ids.cast(pa.string())], pa.string())
        return cls(events.filter(pc.is_in(events["item"], known)), began and datetime_of(began))
