"""Damages a model folder and an index behind their checksums, and serves from whatever still loads.

Usage: NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=OWN_FOLDER python -m tests.fuzz.stored_files SEED ROUNDS

With those settings a kernel's stray index raises IndexError. The folder must hold no kernel without checks.
"""

import gc
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from safetensors.numpy import load_file, save_file

from espalier.catalog.filters.parser import parse
from espalier.catalog.stored import load_catalog, save_catalog
from espalier.catalog.table import Catalog
from espalier.engine.index import Index
from espalier.engine.recommend import recommend
from espalier.engine.snapshot import Snapshot
from espalier.folders import MANIFEST, write_manifest
from espalier.models.folder import FORMAT, KIND, load_model
from tests.fuzz.caps import fuzz, pick
from tests.support.engine import ask
from tests.support.shop import trained_shop

ODD_NUMBERS = [-(2**31), -3, -2, -1, 0, 1, 2, 7, 255, 299, 300, 301, 305, 70_000, 2**31 - 1]
ODD_VALUES = [*ODD_NUMBERS, None, "", "x", 1.5, [], [0], [2**31 - 1], [4, 4, 4], {}]


def damaged_array(random, array):
    match random.integers(8):
        case 0:
            return array[: random.integers(len(array) + 1)]
        case 1:
            return array[..., :-1]
        case 2:
            return array.astype(pick(random, [np.int8, np.int64, np.float32, np.float64]))
    cells = array.copy().reshape(-1)
    whole = cells.view(f"i{cells.itemsize}")  # Some float arrays hold indexes, bit for bit.
    for place in random.integers(len(cells), size=pick(random, [1, 3, 200])) if len(cells) else ():
        whole[place] = np.int64(pick(random, ODD_NUMBERS)).astype(whole.dtype)
    return cells.reshape(array.shape)


def damage_value(random, holder):
    key = pick(random, list(holder))
    if isinstance(holder[key], dict) and holder[key] and random.random() < 0.9:
        damage_value(random, holder[key])
    else:
        holder[key] = pick(random, ODD_VALUES)


def damage(random, path):
    if path.name == MANIFEST:
        manifest = json.loads(path.read_bytes())
        fields = {key: manifest[key] for key in ("family", "sid_map", "shape", "content")}
        damage_value(random, fields)
        path.write_text(json.dumps(manifest | fields))
    elif path.suffix == ".npy" and random.random() < 0.9:
        np.save(path, damaged_array(random, np.load(path)))
    elif path.suffix == ".safetensors" and random.random() < 0.9:
        arrays = load_file(path)
        name = pick(random, sorted(arrays))
        save_file(arrays | {name: np.ascontiguousarray(damaged_array(random, arrays[name]))}, path)
    else:
        data = np.fromfile(path, np.uint8)
        reach = pick(random, [min(200, len(data)), len(data)])
        data[random.integers(reach, size=3)] = random.integers(256, size=3)
        data.tofile(path)


def sign(model):
    manifest = json.loads((model / MANIFEST).read_bytes())
    fields = {key: value for key, value in manifest.items() if key not in ("checksums", "digest")}
    write_manifest(model, KIND, FORMAT, fields)


def serve(folder, items):
    model = load_model(folder / "model")
    catalog = load_catalog(folder / "index")
    snapshot = Snapshot(catalog, {"model": Index.read(folder / "index", model, len(catalog))})
    snapshot.warm_up()
    ids, filter = items["id"].to_pylist(), parse("id != ''", None, snapshot.catalog.schema)
    histories = [ids[start : start + 8] for start in range(0, len(ids), 8)]
    requests = [ask(history, 5, filter, fields=list(snapshot.catalog.schema)) for history in histories]
    for page in recommend(snapshot, [*requests, ask(k=len(ids))]).pages:
        if isinstance(page, Exception):
            raise page
        assert len({item.id for item in page.items}) == len(page.items)
    model.place(items.slice(len(items) - 3))


def main():
    gc.freeze()
    gc.set_threshold(50_000)  # Compiling makes objects by the million.
    shop = trained_shop()
    new = shop.items.slice(0, 10).set_column(0, "id", pa.array([f"new-{number}" for number in range(10)]))
    items = pa.concat_tables([shop.items, new.cast(shop.items.schema)])
    with tempfile.TemporaryDirectory() as whole:
        shutil.copytree(shop.model_path, Path(whole, "model"))
        Path(whole, "index").mkdir()
        save_catalog(catalog := Catalog.from_arrow(items), Path(whole, "index"))
        Index.build(shop.model, catalog).write(Path(whole, "index"))
        serve(Path(whole), items)
        files = sorted(path.relative_to(whole) for path in Path(whole).glob("*/*"))

        def attempt(random):
            with tempfile.TemporaryDirectory() as broken:
                shutil.copytree(whole, broken, dirs_exist_ok=True)
                damage(random, Path(broken, pick(random, files)))
                sign(Path(broken, "model"))
                serve(Path(broken), items)

        fuzz(attempt, most_seconds=60)


if __name__ == "__main__":
    main()
