"""The built-in retriever's folder."""

import shutil
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest
from safetensors.numpy import load_file, save_file

from espalier.catalog.table import Catalog
from espalier.engine.messages import PastEvent
from espalier.engine.recommend import recommend
from espalier.errors import Damaged
from espalier.folders import read_manifest, write_manifest
from espalier.models.folder import FORMAT, KIND, load_model
from tests.support.engine import ask, unsorted
from tests.support.shop import trained_shop


def test_a_loaded_model_is_the_saved_one(tmp_path):
    shop = trained_shop()
    loaded = load_model(shop.model_path)
    loaded.save(tmp_path / "again")
    assert read_manifest(tmp_path / "again", KIND, FORMAT) == read_manifest(shop.model_path, KIND, FORMAT)
    assert loaded.known.ids == shop.model.known.ids
    np.testing.assert_array_equal(loaded.known.vectors, shop.model.known.vectors)
    assert {path.suffix for path in shop.model_path.iterdir()} == {".json", ".safetensors"}


def test_a_loaded_models_items_are_mapped_from_its_files():
    model = load_model(path := trained_shop().model_path)
    spans = [
        each.addr.split("-")
        for each in psutil.Process().memory_maps(False)
        if each.path.startswith(str(path))
    ]
    arrays = [model.known.vectors, model.known.similarity, model.known.lookalikes, *model.content.known]
    assert all(
        any(int(low, 16) <= array.ctypes.data < int(high, 16) for low, high in spans) for array in arrays
    )


def test_all_of_its_files_have_the_usual_permissions():
    """A server may run as another user than the one who trained."""
    assert len({path.stat().st_mode for path in trained_shop().model_path.iterdir()}) == 1


@pytest.mark.parametrize(
    ("file", "name", "change"),
    [
        ("items", "lookalikes", lambda array: array + 10**6),
        ("items", "sids", lambda array: array[::-1]),
        ("items", "sids", lambda array: array - 1),
        ("items", "sids", lambda array: array.astype(np.float32)),
        ("items", "sids", lambda array: array + np.array([0, 2**30], np.int32)),
        ("items", "vectors", lambda array: array[:, :8]),
        ("items", "text_ends", lambda array: array + 10**6),
        ("content", "columns", lambda array: array + 10**6),
        ("content", "starts", lambda array: array[::-1]),
        ("content", "weights", lambda array: 0 * array),
        ("content", "directions", lambda array: np.ones((3, 3), np.float32)),
        ("companions", "items", lambda array: array + 10**6),
        ("companions", "starts", lambda array: array[::-1]),
        ("companions", "weights", lambda array: np.nan * array),
        ("companions", "weights", lambda array: array.astype(np.float64)),
        ("companions", "baskets", lambda array: array[1:]),
        ("companions", "bases", lambda array: array[1:]),
        ("companions", "bases", lambda array: np.nan * array),
        ("network", "code_output.weight", lambda array: array[1:]),
    ],
)
def test_arrays_that_a_kernel_could_not_read_safely_are_refused(tmp_path, file, name, change):
    """The checksums are right, so only the model's own checks stand in the way."""
    folder = shutil.copytree(trained_shop().model_path, tmp_path / "model")
    manifest = read_manifest(folder, KIND, FORMAT)
    arrays = load_file(folder / f"{file}.safetensors")
    save_file(arrays | {name: np.ascontiguousarray(change(arrays[name]))}, tmp_path / "changed")
    (tmp_path / "changed").replace(folder / f"{file}.safetensors")
    fields = {key: manifest[key] for key in ("family", "sid_map", "shape", "content")}
    write_manifest(folder, KIND, FORMAT, fields)
    with pytest.raises(Damaged, match="not a consistent model"):
        load_model(folder)


def test_a_format_2_model_gives_the_scores_that_it_gave():
    model = load_model(Path(__file__).parents[1] / "fixtures/model-format-2")
    now, day = 1_717_200_000, 86_400
    events = [
        ("item-3", "purchase", now - 9 * day),
        ("item-7", "purchase", now - 9 * day),
        ("item-1", "cart", now - day),
    ]
    request = ask(
        k=4, events=[PastEvent(*each) for each in events], at=now, goal="purchase", exclude_history=False
    )
    (page,) = recommend(unsorted(model, Catalog.from_arrow(pa.table({"id": model.ids}))), [request]).pages
    scores = {"item-7": -1.981, "item-3": -1.999, "item-1": -2.194, "item-8": -3.274}
    assert {item.id: item.score for item in page.items} == pytest.approx(scores, abs=2e-3)


def test_a_format_3_model_gives_the_companions_that_it_gave():
    model = load_model(Path(__file__).parents[1] / "fixtures/model-format-3")
    request = ask(k=3, shelf="together", anchors=["item-3", "item-7"])
    (page,) = recommend(unsorted(model, Catalog.from_arrow(pa.table({"id": model.ids}))), [request]).pages
    scores = {"item-0": -0.892, "item-6": -0.955, "item-2": -0.998}
    assert {item.id: item.score for item in page.items} == pytest.approx(scores, abs=2e-3)
