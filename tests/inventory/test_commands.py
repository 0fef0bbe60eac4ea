"""`espalier feed` and `espalier versions`, against a running worker."""

import json
import os
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import psutil
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from espalier import RecommendRequest
from espalier.cli.main import build_app
from espalier.errors import Conflict, InvalidInput, NotFound, NotReady
from tests.inventory.workers import ALL, CATALOG, Site, eventually, hide
from tests.support.redis import RedisServer, free_port
from tests.support.server import Server

SEED = "id,kind,price\nA,shoes,1\nB,shoes,2\nC,shoes,3\nD,bags,4\nE,bags,5\nF,bags,6\n"


def with_stock(header="available", rest="yes", **cells):
    top, *rows = SEED.splitlines()
    return "\n".join([f"{top},{header}", *(f"{row},{cells.get(row[0], rest)}" for row in rows)])


class Shop:
    def __init__(self, site, server):
        self.site, self.url, self.client = site, server.url, site.enter_context(server.client())
        self.process = psutil.Process(server.process.pid)

    def run(self, *arguments):
        command = [*map(str, arguments), "--url", self.url]
        result = CliRunner().invoke(build_app(command), command, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    def push(self, text, *flags, name="push.csv"):
        (file := self.site.folder / name).write_text(text)
        return self.run("feed", "push", file, *flags)

    def catalog(self, *flags):
        rows = map(json.loads, self.run("feed", "export", *flags).splitlines())
        return {row.pop("id"): row for row in rows}

    def served(self, filter=None):
        return {item.id for item in self.client.recommend(RecommendRequest(filter=filter)).items}

    def logged(self):
        return self.site.client.xinfo_stream(self.site.feed)["entries-added"]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    pq.write_table(CATALOG, folder / "items.parquet")
    with RedisServer(folder / "redis", durable=True) as redis, Site(folder, redis) as site:
        seed = "--model", site.model_path(), "--items", folder / "items.parquet"
        with Server(folder, *seed, "--redis", redis.url, "--namespace", site.settings.namespace) as server:
            yield Shop(site, server)


@pytest.fixture
def shop(running):
    """With the seed's catalog again."""
    running.push(with_stock(), "--replace", "--force", "--as-of", "now")
    running.client.activate(running.client.status().version)
    assert running.served() == ALL
    return running


def test_a_push_sets_only_what_its_file_names(shop):
    assert "2 changed" in shop.push("SKU;Price;Kind\nA;9,5;\nB;NULL;\nE;;\n")
    shop.push('{"id": "C", "available": false}\n{"id": "D", "_delete": true}\n', name="push.jsonl")
    assert shop.served() == set("ABEF") and shop.served("price = 9.5 AND kind = 'shoes'") == {"A"}
    catalog = shop.catalog()
    assert "D" not in catalog and catalog["C"]["price"] == 3 and catalog["B"].get("price") is None
    assert catalog["E"] == {"available": True, "kind": "bags", "price": 5}


def test_unknown_ids_are_counted_apart_every_time(shop):
    for flags in (["--dry-run"], [], []):
        said = shop.push("id,available,price\nA,false,\nb,false,\n", *flags)
        assert "1 changed, 1 unknown" in said and "Unknown to the catalog: 1 ID ('b')" in said
    assert shop.catalog().keys() == ALL and shop.catalog()["A"]["price"] == 1


def test_a_change_that_loses_is_counted_and_reported_to_its_sender(shop):
    def counted():
        return float(
            httpx.get(f"{shop.url}/metrics").text.split("\nespalier_superseded_changes_total ")[1].split()[0]
        )

    before, ahead = counted(), datetime.now(UTC) + timedelta(minutes=4)
    assert not shop.client.change_items([{"id": "A", "available": True, "_as_of": ahead}]).superseded
    assert not shop.client.change_items([hide("A"), {"id": "B", "price": 8}]).superseded
    late = [{"id": "A", "available": True}, {"id": "B", "_delete": True}]
    answer = shop.client.change_items([change | {"_as_of": "2020-01-01"} for change in late])
    assert (answer.superseded, counted()) == (["A", "B"], before + 2)
    assert shop.served() == ALL - {"A"} and shop.catalog()["B"]["kind"] == "shoes"


@pytest.mark.parametrize(
    "text", [SEED, with_stock(A=""), with_stock(A="N/A"), with_stock("discontinued", "no")]
)
def test_a_replace_that_is_silent_on_stock_keeps_it(shop, text):
    shop.client.write_items([hide("A")])
    assert "1 restocked" not in shop.push(text, "--replace", "--as-of", "now")
    assert shop.served() == ALL - {"A"}


def test_a_restock_loses_to_a_sell_out_or_deletion_that_is_newer_than_its_file(shop):
    (file := shop.site.folder / "old.csv").write_text(with_stock().replace("C,shoes,3", "C,shoes,30"))
    os.utime(file, (0, time.time() - 7200))
    shop.client.write_items([hide("A"), {"id": "B", "_delete": True}, {"id": "C", "price": 4}])
    said = shop.run("feed", "push", file, "--replace")
    assert "0 added" in said and "0 restocked" in said and "kept for 2 IDs ('A', 'B')" in said
    assert shop.served() == set("CDEF") and shop.served("price = 30") == {"C"}
    assert "1 restocked" in shop.run("feed", "push", file, "--replace", "--as-of", "now")
    assert shop.catalog()["A"]["available"] and shop.catalog()["B"]["available"]


def test_catalogs_that_were_saved_ahead_apply_in_their_order(shop):
    for name, text in (("first", with_stock().replace("F,bags,6,yes", "")), ("second", with_stock())):
        (shop.site.folder / f"{name}.csv").write_text(text)
        time.sleep(0.02)  # A file's time is coarse.
    shop.client.write_items([{"id": "junk", "price": 1, "available": True}])
    said = shop.run("feed", "push", shop.site.folder / "first.csv", "--replace", "--force")
    assert shop.catalog().keys() == set("ABCDE") and "Newer" not in said
    shop.run("feed", "push", shop.site.folder / "second.csv", "--replace")
    assert shop.catalog()["F"].items() >= {"available": True, "kind": "bags", "price": 6}.items()


def test_a_restock_loses_to_a_sell_out_in_a_newer_seed(tmp_path):
    (seed := tmp_path / "seed.csv").write_text(with_stock(A="no"))
    (old := tmp_path / "old.csv").write_text(with_stock())
    os.utime(old, (0, time.time() - 7200))
    with Site(tmp_path) as site, Server(tmp_path, "--model", site.model_path(), "--items", seed) as server:
        shop = Shop(site, server)
        assert "0 restocked" in shop.run("feed", "push", old, "--replace")
        assert shop.served() == ALL - {"A"}


def test_one_stock_change_means_the_same_on_every_path(shop):
    assert "Availability now follows on_shelf" in shop.push(
        with_stock("on_shelf", "5"), "--replace", "--available-column", "on_shelf"
    )
    for level, served in ((0, set("DEF")), (2, ALL)):
        shop.site.xadd(id="A", on_shelf=level)
        shop.client.write_items([{"id": "B", "on_shelf": level}])
        shop.push(f"id,on_shelf\nC,{level}\n")
        assert shop.served() == served
    shop.client.write_items([hide("A")])
    shop.push("id,on_shelf\nA,9\nB,0\n", "--keep-availability")
    assert shop.served() == ALL - {"A"}


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_an_export_comes_back_unchanged(shop, suffix):
    shop.client.write_items(
        [{"id": "A", "kind": ""}, {"id": "B", "kind": None}, {"id": "=2+2", "kind": "@x"}]
    )
    good, file = shop.catalog(), shop.site.folder / f"all.{suffix}"
    shop.run("feed", "export", "--out", file)
    assert shop.run("feed", "push", file, "--replace") == "Nothing to change.\n"
    shop.client.write_items([{"id": "A", "kind": None}, {"id": "B", "kind": ""}])
    shop.run("feed", "push", file, "--replace", "--max-removed", 0.2)
    assert shop.catalog() == good


@pytest.mark.parametrize(
    ("text", "flags", "error", "message"),
    [
        ("id,price\nA,7\nB,cheap\n", [], InvalidInput, "'cheap'"),
        ("id,prize\nA,7\n", [], InvalidInput, "did you mean 'price'"),
        ("id,price\nA,7\n", ["--types", "price=text"], InvalidInput, "only `feed push --replace`"),
        ("id,price,_as_of\nA,7,\nB,7,2999-01-01\n", [], InvalidInput, "five minutes ahead"),
        (SEED + "G,bags,cheap\n", ["--replace"], InvalidInput, "'cheap'"),
        (SEED.replace("F,bags,6\n", ""), ["--replace"], Conflict, "would remove 1 of 6"),
        (with_stock(A="no"), ["--replace"], Conflict, "would sell out 1 of 6"),
        ("id\nA\nB\nC\nD\nE\nF\n", ["--replace"], Conflict, r"would clear values \(kind, price\) of 6 of 6"),
        (SEED, ["--replace", "--as-of", "noon"], InvalidInput, "--as-of: expected an ISO 8601"),
    ],
    ids=["value", "attribute", "retype", "future", "replace", "removal", "sell-out", "clearing", "time"],
)
def test_a_file_with_a_fault_sends_nothing(running, text, flags, error, message):
    running.push(with_stock(), "--replace", "--force", "--as-of", "now")
    logged = running.logged()
    with pytest.raises(error, match=message):
        running.push(text, *flags, "--batch-size", 1)
    assert running.logged() == logged


def test_a_replace_sends_only_the_differences_and_adds_attributes(shop):
    logged = shop.logged()
    assert shop.push(SEED, "--replace") == "Nothing to change.\n"
    text = "id,kind,price,size\nA,shoes,1,9\nB,shoes,20,\nC,shoes,3,\nD,bags,4,\nE,bags,5,\nG,bags,7,\n"
    said = shop.push(text, "--replace", "--max-removed", 0.2, "--dry-run")
    assert "New attribute: size (number)" in said and "1 added, 2 changed, 1 removed" in said
    assert shop.logged() == logged
    shop.push(text, "--replace", "--max-removed", 0.2)
    ((_, entry),) = shop.site.client.xrevrange(shop.site.feed, count=1)
    sent = json.loads(entry["_batch"])
    assert sent[2].pop("_as_of") == sent[3].pop("_as_of") and sent == [
        {"id": "A", "size": 9},
        {"id": "B", "price": 20},
        {"id": "G", "available": True, "kind": "bags", "price": 7},
        {"id": "F", "_delete": True},
    ]
    assert shop.served("size = 9") == {"A"} and shop.client.item("G").state == "pending"
    assert "Retyped attribute: size (text)" in shop.push(text, "--replace", "--types", "size=text")
    assert shop.served("size = '9'") == {"A"}


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_an_export_of_an_earlier_version_undoes_a_bad_feed_and_keeps_todays_stock(shop, suffix):
    good, version = shop.catalog(), shop.client.status().version
    shop.push(
        "id,kind,price\nA,junk,0\nB,junk,0\nC,junk,0\nD,junk,0\nE,junk,0\nZ,junk,0\n", "--replace", "--force"
    )
    shop.client.write_items([hide("A")])
    file = shop.site.folder / f"good.{suffix}"
    shop.run("feed", "export", "--version", version, "--out", file)
    shop.run("feed", "push", file, "--replace", "--keep-availability", "--force")
    assert shop.catalog() == good | {"A": good["A"] | {"available": False}}
    assert shop.served() == ALL - {"A"}


def test_a_replace_closes_a_gap_but_not_without_the_stock(shop):
    shop.site.client.flushall()
    eventually(lambda: shop.client.status().feed_gap)
    assert "stays open" in shop.push(with_stock(), "--replace", "--keep-availability")
    assert "stays open" in shop.push(SEED, "--replace")
    assert shop.client.status().feed_gap
    assert "closed the feed gap" in shop.push(with_stock(), "--replace")
    with closing(shop.site.worker()) as late:
        assert not shop.client.status().feed_gap and not late.status().feed_gap


def test_a_model_is_published_listed_rolled_back_and_activated(shop):
    first = shop.client.status()
    said = shop.run("versions", "publish", "--model", shop.site.model_path(1))
    second = shop.client.status()
    assert second.model != first.model and f"Serving version {second.version}: model {second.model}" in said
    starred, earlier = shop.run("versions", "list").splitlines()[1:3]
    assert starred.split()[:2] == ["*", str(second.version)] and first.model in earlier
    shop.client.write_items([hide("A")])
    assert first.model in shop.run("versions", "rollback")
    assert second.model in shop.run("versions", "activate", second.version)
    assert json.loads(shop.run("versions", "list", "--json"))["versions"][0]["active"]
    assert shop.served() == ALL - {"A"}

    with pytest.raises(Conflict, match="cannot place 1 of 5"):
        shop.run("versions", "publish", "--model", shop.site.model_path(2, "ABCDE"))
    with pytest.raises(InvalidInput, match="not a model folder"):
        shop.run("versions", "publish", "--model", shop.site.folder)
    with pytest.raises(InvalidInput, match="holds no store"):
        shop.run("versions", "publish", "--model", shop.site.model_path(), "--data-dir", shop.site.folder)
    with pytest.raises(NotFound, match="no version 999"):
        shop.run("versions", "activate", 999)
    assert shop.client.status().model == second.model


def test_swaps_leave_behind_no_metric_series_open_files_or_mapped_versions(shop):
    def after_swaps(count):
        for _ in range(count):
            shop.client.activate(shop.client.status().version)
            assert shop.served("price > 0") == ALL
            with pytest.raises(InvalidInput):
                shop.served("prize > 0")
        lines = httpx.get(f"{shop.url}/metrics").text.splitlines()
        return {line.rpartition(" ")[0] for line in lines if not line.startswith("#")}, shop.process.num_fds()

    def mapped_versions():
        return {Path(map.path).parent for map in shop.process.memory_maps() if "/data/versions/" in map.path}

    after_swaps(1)
    series, files = after_swaps(1)
    later_series, later_files = after_swaps(20)
    assert later_series == series and later_files < files + 10
    eventually(lambda: len(mapped_versions()) == 1)


def test_a_service_that_is_not_there_is_named():
    command = ["versions", "list", "--url", f"http://127.0.0.1:{free_port()}"]
    with pytest.raises(NotReady, match=r"cannot reach http://127\.0\.0\.1"):
        CliRunner().invoke(build_app(command), command, catch_exceptions=False)
