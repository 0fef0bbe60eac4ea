"""A small trained shop for any test that needs a real model. A run trains it once, in seconds."""

import atexit
import shutil
import tempfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq

from espalier.models.builtin.model import BuiltinModel
from espalier.models.folder import load_model
from espalier.training import start
from espalier.training.fit import train
from espalier.training.plan import plan_shape
from espalier.training.settings import Settings
from espalier.training.synthetic import make_shop
from tests.support.shared import shared_folder, turn


@dataclass(frozen=True)
class TrainedShop:
    items: pa.Table  # item-0 to item-299, some of them unavailable.
    events: pa.Table
    model: BuiltinModel
    model_path: Path
    items_path: Path
    events_path: Path


@cache
def trained_shop(seed=0):
    """The same shop for every seed, with a model and a SID map that differ by seed. Change none of it."""
    shop = make_shop(items=300, users=600)
    if shared_folder():
        folder = shared_folder() / f"shop-{seed}"
        with turn(folder.name):
            if not folder.exists():
                _write(shop, seed, Path(tempfile.mkdtemp(dir=folder.parent))).rename(folder)
    else:
        folder = _write(shop, seed, Path(tempfile.mkdtemp(prefix="espalier-shop-")))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    paths = folder / "model", folder / "items.parquet", folder / "events.parquet"
    return TrainedShop(shop.items, shop.events, load_model(paths[0]), *paths)


def _write(shop, seed, folder):
    # Its model reads no times, so a stored history gives the page of its IDs whenever it is asked.
    with mock.patch.object(start, "plan_shape", lambda *given: replace(plan_shape(*given), longest_wait=0.0)):
        train(shop.events, shop.items, Settings(epochs=3, seed=seed)).save(folder / "model")
    pq.write_table(shop.items, folder / "items.parquet")
    pq.write_table(shop.events.rename_columns(["user_id", "item_id", "time"]), folder / "events.parquet")
    return folder
