"""Versions and models in a real S3 server, as the Kubernetes manifests keep them."""

import json
import os
import subprocess
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import fsspec
import httpx
import psutil
import pytest
import s3fs

from espalier import RecommendRequest
from espalier.errors import Damaged, StoreUnavailable
from espalier.training import fit
from espalier.versions.folder import VersionFolder
from espalier.versions.settings import BuildPolicy
from loadtest.stack import free_ports, program, wait_until
from tests.inventory.workers import Site
from tests.support.redis import RedisServer
from tests.support.server import Server
from tests.support.shop import trained_shop
from tests.trainer.shop import NEW_TASTE, Shop, events

USER, PASSWORD = "dummy-user", "dummy-password"
STORE = "s3://espalier/store"


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """A bucket on loopback. This process and those that it starts are pointed at it, and at nothing else."""
    folder, (port,) = tmp_path_factory.mktemp("s3"), free_ports(1)
    url = f"http://127.0.0.1:{port}"
    settings = {"ROOT_USER": USER, "ROOT_PASSWORD": PASSWORD, "BROWSER": "off", "UPDATE": "off"}
    variables = {"HOME": str(folder)} | {f"MINIO_{name}": value for name, value in settings.items()}
    command = [program("minio"), "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "data"]

    def is_up():
        with suppress(httpx.HTTPError):
            return httpx.get(f"{url}/minio/health/cluster").is_success

    with pytest.MonkeyPatch.context() as patch, subprocess.Popen(command, env=variables) as server:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        patch.setenv("AWS_ENDPOINT_URL", url)
        patch.setenv("AWS_ACCESS_KEY_ID", USER)
        patch.setenv("AWS_SECRET_ACCESS_KEY", PASSWORD)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        try:
            wait_until(is_up, "the S3 server")
            files = s3fs.S3FileSystem(endpoint_url=url, use_listings_cache=False)
            files.mkdir("espalier")
            yield files
        finally:
            server.kill()
            s3fs.S3FileSystem.clear_instance_cache()  # Its instances would go on calling this server.


def mapped_copies(pid):
    return {Path(each.path) for each in psutil.Process(pid).memory_maps() if "/fetched/" in each.path}


def test_a_store_is_seeded_swapped_and_reloaded(s3, tmp_path):
    shop, other = trained_shop(), trained_shop(seed=1)
    with RedisServer(tmp_path / "redis") as redis:
        flags = "--data-dir", STORE, "--redis", redis.url
        with Server.of(shop, tmp_path, *flags) as seeder, seeder.client() as client:
            first = client.status().model
            client.write_items([{"id": "item-1", "price": 1234}])
            published = client.publish(VersionFolder(STORE).add_model(other.model_path))
            assert published.model != first
            for _ in range(5):
                newest = client.activate(client.status().version)
            page = client.recommend(RecommendRequest(history=["item-3"]))

        with Server(tmp_path, *flags, "--workers", 2) as worker, worker.client() as client:
            assert client.status().version == newest.number
            assert client.recommend(RecommendRequest(history=["item-3"])).items == page.items
            one, other = map(mapped_copies, worker.pids())
            assert one == other and {"items.arrow", "items.safetensors"} <= {path.name for path in one}
            assert client.rollback().model == first
            assert client.item("item-1").fields["price"] == 1234
            kept = len(client.versions().versions)
            assert worker.stop() == 0 and not any(path.exists() for path in one)
    assert kept < newest.number
    assert len(s3.glob(f"{STORE}/versions/*/manifest.json")) == kept
    assert not (tmp_path / "data").exists()


def test_a_damaged_object_is_named(s3):
    folder = VersionFolder("s3://espalier/damaged")
    name = folder.add_model(trained_shop().model_path)
    weights = s3.glob(f"espalier/damaged/models/{name}/*.safetensors")[0]
    s3.pipe_file(weights, b"not weights")
    assert folder.add_model(trained_shop().model_path) == name  # Which mends it.
    assert s3.cat_file(weights) != b"not weights"
    s3.rm(f"espalier/damaged/models/{name}/manifest.json")
    with pytest.raises(Damaged, match=f"s3://espalier/damaged/models/{name}"), folder.reading_model(name):
        pass


def test_a_missing_bucket_is_named(s3):
    folder = VersionFolder("s3://absent/store")
    for read in (folder.published, folder.identity, lambda: folder.add_model(trained_shop().model_path)):
        with pytest.raises(StoreUnavailable, match="s3://absent/store is in a bucket that does not exist"):
            read()
    assert VersionFolder("s3://espalier/empty").published() == []


def test_refused_deletes_are_reported_and_made_up_for(s3, tmp_path, monkeypatch):
    """The builder is anonymous, so that the bucket's policy says what it may do."""

    def allow(*actions):
        resources = ["arn:aws:s3:::guarded", "arn:aws:s3:::guarded/*"]
        statement = {"Effect": "Allow", "Principal": "*", "Action": actions, "Resource": resources}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
        s3.call_s3("put_bucket_policy", Bucket="guarded", Policy=policy)

    s3.mkdir("guarded")
    allow(*(actions := ("s3:ListBucket", "s3:GetObject", "s3:PutObject")))
    monkeypatch.setitem(fsspec.config.conf, "s3", {"anon": True})
    with RedisServer(tmp_path / "redis") as redis, Site(tmp_path, redis) as site:
        worker = site.worker(data_dir="s3://guarded/store", build=BuildPolicy(keep_versions=2, keep_hours=0))
        for number in (1, 2):
            worker.activate(number)
        assert worker.events.count(("retention", "failed")) == 1 and len(worker.versions()) == 3
        allow(*actions, "s3:DeleteObject")
        worker.activate(3)
        assert worker.events.count(("retention", "failed")) == 1
    assert len(s3.ls("guarded/store/versions")) == 4  # Two versions, and their marks.


def test_no_request_has_a_checksum_header(s3):
    folder, sent = VersionFolder("s3://espalier/plain"), []
    events = folder._fs.s3.meta.events

    def note(request, **_):
        sent.append((request.method, [name for name in request.headers if "checksum" in name.lower()]))

    events.register("before-send.s3", note)
    name = folder.add_model(trained_shop().model_path)
    folder.add_model(trained_shop().model_path)
    folder.remove_model(name)
    events.unregister("before-send.s3", note)
    assert {method for method, _ in sent} >= {"PUT", "GET", "DELETE"}
    assert not any(headers for _, headers in sent) and not s3.find("espalier/plain")


def test_the_trainer_publishes_and_keeps_its_records_there(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "plan_epochs", lambda *_, **__: 1)
    with RedisServer(tmp_path / "redis", durable=False) as redis, Shop(tmp_path, redis) as shop:
        shop.settings = replace(shop.settings, data_dir="s3://espalier/trained")
        shop.open().log.add(events(NEW_TASTE, 600, days_ago=2))
        shop.operator.close()  # In this process, it would fetch versions into the trainer's scratch folder.
        training = shop.trainer().once()
        assert shop.first != shop.live() == training.model and shop.records().trainings == [training]
        assert shop.worker(model=None, items=None).snapshot.version == training.version
