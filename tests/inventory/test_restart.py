"""The same `serve` command again, with files that have or have not changed."""

import os
import time

import pytest
from structlog.testing import capture_logs

from espalier import Recommender
from espalier.cli.default_store import default_store, note_store
from espalier.cli.serve import assemble
from espalier.errors import Conflict, InvalidInput, StoreUnavailable
from espalier.feed.push import differences, saved_at
from espalier.files import FileOptions, read_items
from espalier.versions.store import Store
from tests.inventory.workers import ALL, Site, hide, model

ITEMS = "id,price,stock\nA,1,5\nB,2,5\nC,3,5\nD,4,5\nE,5,5\nF,6,5\n"


class Command:
    """Each call stops the worker, writes the item file if it is given, and starts another."""

    def __init__(self, site):
        self.site, self.items, self.model = site, site.folder / "items.csv", site.folder / "model"
        model().save(self.model)
        self.worker = None

    def __call__(self, items=None):
        if self.worker:
            self.worker.close()
        if items:
            self.items.write_text(items)
        self.worker = self.site.worker(model=self.model, items=self.items)
        return self.worker


@pytest.fixture
def serve(tmp_path):
    with Site(tmp_path) as site:
        yield Command(site)


def kept(logs):
    """The items for which a start reported that it kept a live change."""
    return [id for entry in logs if "live changes were kept" in entry["event"] for id in entry["ids"]]


def test_edits_take_effect_and_the_rows_left_alone_undo_no_live_change(serve):
    serve(ITEMS.replace("F,6,5\n", "")).change(
        hide("A"), {"id": "B", "price": 20}, {"id": "E", "_delete": True}, {"id": "Z", "price": 9}
    )
    edited = "id,price,stock,size\nA,1,5,\nB,2,5,L\nC,3,0,\nE,50,5,\nF,6,5,\n"
    for worker in map(serve, (edited, None)):
        assert worker.served() == {"B", "F"}
        assert worker.catalog().keys() == set("ABCFZ")
        assert worker.catalog()["B"] == {"available": True, "price": 20, "stock": 5, "size": "L"}
    worker.change({"id": "C", "stock": 2})
    assert serve(edited).served() == set("BCF")


def test_an_edit_loses_to_what_changed_live_after_it(serve):
    worker = serve(ITEMS.replace("A,1,5", "A,1,0"))
    serve.items.write_text(ITEMS.replace("B,2", "B,7"))
    os.utime(serve.items, (0, serve.items.stat().st_mtime - 60))
    worker.change(hide("A"))
    worker.change({"id": "B", "price": 8})
    with capture_logs() as logs:
        assert serve().served() == ALL - {"A"} and serve.worker.catalog()["B"]["price"] == 8
    assert kept(logs) == ["A", "B"]


@pytest.mark.parametrize("link", [False, True], ids=["moved", "linked"])
def test_a_restored_file_undoes_the_edits_since_and_no_live_change(serve, link):
    (backup := serve.items.with_name("backup.csv")).write_text(ITEMS)
    os.utime(backup, (0, time.time() - 3600))
    before = serve(ITEMS).catalog()
    serve.worker.change(hide("D"))
    assert serve("id,price,stock\nA,1,0\nB,7,5\nC,3,0\nF,6,5\n").served() == set("BF")
    serve.worker.change(hide("C"))
    serve.items.unlink()
    serve.items.symlink_to(backup) if link else backup.rename(serve.items)
    with capture_logs() as logs:
        assert serve().served() == set("ABEF")
    assert kept(logs) == ["C", "D"]
    after = serve.worker.catalog()
    assert all(after[id] == before[id] for id in "ABEF") and after["D"]["price"] == 4


def test_a_file_whose_variants_are_the_models_items_is_refused(serve):
    grouped = "id,_parent\n" + "".join(f"{id},style-{id}\n" for id in sorted(ALL))
    refusal = pytest.raises(InvalidInput, match="knows the items by their variants")
    with refusal:
        serve(grouped)
    with refusal:
        Recommender(serve.model, serve.items)
    serve("id\n" + "\n".join(sorted(ALL)))
    with refusal:
        serve(grouped)


def test_a_file_that_has_the_models_ids_in_another_column_seeds_nothing(serve):
    with pytest.raises(InvalidInput, match="pass --id-column SKU"):
        serve("ID,SKU\n" + "".join(f"{number},{id}\n" for number, id in enumerate(sorted(ALL))))
    with pytest.raises(InvalidInput, match="pass --id-column SKU"):
        Recommender(serve.model, serve.items)
    assert serve.site.worker(items=serve.items, files=FileOptions(id_column="SKU")).served() == ALL


def test_a_file_that_was_cut_short_changes_nothing(serve):
    serve(ITEMS)
    with pytest.raises(Conflict, match=r"would remove 4 of 6 items.*feed push"):
        serve(ITEMS[: ITEMS.index("C")])
    assert serve(ITEMS).served() == ALL


def test_a_retrained_model_is_served_and_an_unchanged_one_undoes_no_rollback(serve):
    first = serve(ITEMS).status().model
    serve.worker.change(hide("A"))
    model(1).save(serve.model)
    assert serve().status().model != first and serve.worker.served() == ALL - {"A"}
    serve.worker.rollback()
    assert serve().status().model == first

    model(2).save(serve.model)
    serve.worker.publish(serve.site.add_model(2))
    serve.worker.rollback()
    assert serve().status().model == first


def test_a_store_with_no_record_takes_its_files_as_unchanged(serve):
    first = serve(ITEMS).status().model
    for path in (serve.site.folder / "data").glob("seen*"):
        path.unlink()
    model(1).save(serve.model)
    stale = ITEMS.replace("A,1,5", "A,1,0")
    assert serve(stale).served() == ALL and serve.worker.status().model == first
    assert serve(stale.replace("B,2,5", "B,2,0")).served() == ALL - {"B"}


def test_a_store_with_no_record_takes_its_stock_attribute_from_the_file(serve, monkeypatch):
    def full(*_):
        raise StoreUnavailable("the disk is full")

    serve.items.write_text(ITEMS.replace("stock", "quantity"))
    serve.site.worker(items=serve.items, files=FileOptions(available_column="none")).close()
    for path in (serve.site.folder / "data").glob("seen*"):
        path.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(Store, "append", full)
        assert serve().snapshot.catalog.schema.stock is None
    serve().change({"id": "D", "quantity": 0})
    assert serve.worker.served() == ALL - {"D"}


def test_the_files_may_be_removed_but_a_mistyped_path_is_refused(serve):
    serve(ITEMS)
    serve.items.unlink()
    assert serve().served() == ALL
    with pytest.raises(InvalidInput, match="modle does not exist"):
        serve.site.worker(model=serve.site.folder / "modle")


def test_a_shared_store_refuses_changed_files_until_their_command_has_been_run(on_redis):
    serve = Command(on_redis)
    serve(ITEMS)
    other = on_redis.worker(model=None, items=None)
    with pytest.raises(Conflict, match=r"espalier feed push \S*items.csv --replace"):
        serve(ITEMS.replace("A,1,5", "A,1,0").replace("F,6,5\n", ""))
    assert other.served() == ALL
    items = other.snapshot.catalog
    push, _ = differences(items.to_arrow(), read_items(serve.items), items.schema, saved_at(serve.items))
    other.change(*push.records())
    other.change({"id": "A", "stock": 1})
    assert serve().served() == serve(ITEMS).served() == ALL - {"F"}  # The latter, as in a rollout.

    model(1).save(serve.model)
    with pytest.raises(Conflict, match=r"espalier versions publish --model \S*model"):
        serve()
    published = other.publish(on_redis.add_model(1))
    assert serve().status().version == published.number


def test_a_shared_store_takes_a_pushed_file_whose_time_was_renewed(on_redis):
    serve = Command(on_redis)
    worker = serve(ITEMS.replace("A,1,5", "A,1,0"))
    serve.items.write_text(ITEMS)
    items = worker.snapshot.catalog
    push, _ = differences(items.to_arrow(), read_items(serve.items), items.schema, saved_at(serve.items))
    worker.change(*push.records())
    worker.change({"id": "A", "stock": 0})
    time.sleep(0.02)  # File times are coarse.
    serve.items.touch()
    with capture_logs() as logs:
        assert serve().served() == ALL - {"A"}
    assert kept(logs) == ["A"]
    with pytest.raises(Conflict, match="feed push"):  # That sell-out came before this edit could be pushed.
        serve(ITEMS.replace("A,1,5", "A,1,9"))


def test_a_forgotten_data_dir_seeds_no_second_store(serve, monkeypatch):
    serve(ITEMS).close()
    monkeypatch.chdir(serve.site.folder)
    monkeypatch.setattr("espalier.api.logs.configure", lambda _: None)
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    for data_dir in ("data", "mistyped"):
        assemble(model=serve.model, items=serve.items, data_dir=data_dir)
    with pytest.raises(Conflict, match=f"give --data-dir {serve.site.folder / 'data'},"):
        assemble(model=serve.model, items=serve.items)


@pytest.mark.parametrize("first", ["shop", "elsewhere"])
def test_the_same_command_in_another_folder_seeds_no_second_store(tmp_path, monkeypatch, first):
    files = tmp_path / "shop/model", tmp_path / "shop/items.csv"
    for folder in ("shop", "elsewhere", "other"):
        (tmp_path / folder).mkdir()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path / first)
    (store := tmp_path / first / default_store(*files)).mkdir()
    note_store(files[1], store.name)
    (store / "store.json").touch()
    assert default_store(*files) == store.name
    if first == "shop":  # A store beside the files is found by any account.
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another account"))
    monkeypatch.chdir(tmp_path / "other")
    with pytest.raises(Conflict, match=f"give --data-dir {store},"):
        default_store(*files)
    (store / "store.json").unlink()
    assert default_store(*files) == store.name
