"""A store in format 1 is raised at its first open, which shuts out the builds of the first release.

`Release` replays what that release sends to its log, and makes the checks that it makes.
"""

import json
import shutil
import sqlite3
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from espalier.errors import StoreUnavailable
from espalier.feed.base import START
from espalier.feed.sqlite_feed import SqliteFeed
from espalier.versions.folder import VersionFolder
from espalier.versions.settings import BuildPolicy
from tests.inventory.workers import hide

FIXTURE = Path(__file__).parents[1] / "fixtures/format-1"
QUIET = BuildPolicy(debounce=600, max_delay=600)
ITS_VERSION = "0000000099-aaaaaaaa"

ACQUIRE = """
if (redis.call('GET', lease) or ARGV[1]) ~= ARGV[1] then return 0 end
redis.call('SET', lease, ARGV[1], 'PX', ARGV[2])
return 1
"""
PUBLISH = """
local holder, parent, store, name = unpack(ARGV, 1, 4)
if redis.call('GET', lease) ~= holder or (redis.call('HGET', state, 'active') or '') ~= parent then
    return 0
end
redis.call('XADD', feed, '*', unpack(ARGV, 5))
redis.call('HSET', state, 'store', store, 'active', name)
return 1
"""


class Release:
    """A builder that has loaded the fixture's active version. It trims only after it has published."""

    def __init__(self, site):
        self.site, self.data = site, Path(site.settings.data_dir)
        self.store_id = json.loads((self.data / "store.json").read_text())["id"]
        self.parent = site.versions().published()[-1]

    def reconciles(self):
        """It must, to take another parent or to mend a log."""
        return json.loads((self.data / "store.json").read_text())["format"] <= 1

    def publishes(self, name=ITS_VERSION):
        if self.site.redis:
            self._run(ACQUIRE, "release", 60_000)
            published = self._run(PUBLISH, "release", self.parent, self.store_id, name, "_epoch", "")
            self.site.client.delete(f"{{{self.site.feed}}}:lease")
            return bool(published)
        with closing(sqlite3.connect(self.data / "feed.sqlite")) as db, db:
            now, update = time.time(), "UPDATE state SET "
            lease = "holder = ?, held_until = ? WHERE holder = ? OR held_until <= ?"
            db.execute(update + lease, ("release", now + 60, "release", now))
            publish = "store = ?, active = ? WHERE holder = ? AND held_until > ? AND active = ?"
            done = db.execute(update + publish, (self.store_id, name, "release", now, self.parent))
            db.execute(update + "held_until = 0 WHERE holder = ?", ("release",))
            return done.rowcount == 1

    def _run(self, script, *arguments):
        feed = self.site.feed
        keys = feed, f"{{{feed}}}:state", f"{{{feed}}}:lease"
        return self.site.client.eval(
            "local feed, state, lease = unpack(KEYS)\n" + script, 3, *keys, *arguments
        )


@pytest.fixture
def release(site):
    data = shutil.copytree(FIXTURE, Path(site.settings.data_dir))
    site.settings = replace(site.settings, model=None, items=None, build=QUIET)
    identity = json.loads((data / "store.json").read_text()) | {"namespace": site.settings.namespace}
    (data / "store.json").write_text(json.dumps(identity))
    if site.redis:
        with closing(SqliteFeed(data / "feed.sqlite")) as log:
            chunk = log.read(START)
        for position, fields in chunk.entries:
            site.client.xadd(site.feed, fields, str(position))
        site.client.execute_command(
            "XSETID", site.feed, str(chunk.state.last), "ENTRIESADDED", chunk.state.added
        )
        site.client.hset(
            f"{{{site.feed}}}:state", mapping={"store": identity["id"], "active": chunk.state.active}
        )
    release = Release(site)
    assert release.reconciles() and release.publishes(release.parent)
    return release


@contextmanager
def full_disk(monkeypatch):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("espalier.versions.data_folder.replace_file", refuse)
        yield


def test_the_store_opens_whole_and_the_release_can_no_longer_publish(site, release):
    worker = site.worker()
    status = worker.status()
    assert (status.version, status.indexed, status.newcomers, status.feed_gap) == (2, 25, 1, False)
    assert not release.reconciles() and not release.publishes()
    worker.change(hide("item-0"))
    assert worker.activate(2).number == 3 and not release.publishes()
    assert json.loads((site.version_path(3) / "manifest.json").read_text())["format"] == 3
    assert worker.served() == site.worker().served() and worker.served("size = 'XL'") == {"item-5"}


def test_a_version_that_the_release_publishes_in_mid_migration_is_its_last(site, release, monkeypatch):
    claim = VersionFolder.claim

    def claim_and_be_overtaken(*arguments):
        claim(*arguments)
        assert release.publishes()
        release.parent = ITS_VERSION

    monkeypatch.setattr(VersionFolder, "claim", claim_and_be_overtaken)
    store = site.store()
    store.reconcile()
    assert store.feed.state().active == ITS_VERSION and not release.publishes("0000000100-aaaaaaaa")


@pytest.mark.parametrize("site", ["redis"], indirect=True)
def test_a_flush_does_not_let_the_release_back_in(site, release):
    store = site.store()
    store.reconcile()
    site.client.delete(*site.client.keys(f"*{site.feed}*"))
    assert not release.publishes() and not release.reconciles()
    assert store.reconcile() == release.parent == store.feed.state().active and not release.publishes()


def test_on_a_full_disk_the_store_is_served_and_is_migrated_by_its_first_write(site, release, monkeypatch):
    with full_disk(monkeypatch):
        worker, store = site.worker(), site.store()
        assert worker.served("size = 'XL'") == {"item-5"} and release.reconciles()
        for write in (lambda: store.append({"id": "item-0"}), lambda: worker.activate(2)):
            with pytest.raises(StoreUnavailable, match=r"format 3: .*No space"):
                write()
    worker.reach(str(store.append({"id": "item-0", "available": "false"})))
    assert "item-0" not in worker.served() and not release.reconciles() and not release.publishes()
