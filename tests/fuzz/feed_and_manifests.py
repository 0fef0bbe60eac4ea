"""Logs odd entries in a real Redis, and damages version manifests, under a real worker and builder.

Usage: python -m tests.fuzz.feed_and_manifests SEED ROUNDS
"""

import json
import tempfile
from contextlib import closing
from pathlib import Path

import msgspec
import structlog

from espalier.errors import EspalierError
from espalier.folders import MANIFEST, write_manifest
from espalier.versions.folder import FORMAT, KIND
from espalier.versions.settings import BuildPolicy
from tests.fuzz.caps import fuzz, pick
from tests.fuzz.stored_files import ODD_VALUES
from tests.inventory.workers import ALL, Site, hide
from tests.support.redis import RedisServer

ALWAYS = BuildPolicy(max_changes=0, keep_versions=2, keep_hours=0)
KINDS = {"kind": "text", "price": "number", "new": "boolean", "added": "time", "tags": "list"}
NAMES = [*KINDS, "available", "_delete", "_as_of", "_sid", "_sid_map", "id", "", "\0", "_clock:price", "é"]
CONTROLS = ["_batch", "_schema", "_retype", "_activated", "_replaced", "_epoch"]
TEXTS = [
    *["", " ", "true", "0", "-0", "1e308", "1e999", "nan", "9" * 5000, "\u0661", "\0", "a\nb", "x" * 100_000],
    *["2020-01-01", "0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "1969-12-31", "2020-02-30"],
    *["[]", '["a"]', '["\\ud800"]', '["\\u0000"]', "[null]", "[0, 0]", "[0,0,0,0,0,0]", "[1e400]", "[NaN]"],
    *["[999999999, 1]", "[-1]", "{}", "[" * 5000, "0-0", "18446744073709551616-0", "../..", *KINDS.values()],
]
VALUES = [*ODD_VALUES, *TEXTS, True, False, 2**64, 1e308, ["a", "b"], ["../.."], [[0, 0], [1, 1]], "\ud800"]


def mangled(random, data):
    cells = bytearray(data[: random.integers(len(data) + 1)] if random.random() < 0.3 else data)
    for place in random.integers(len(cells), size=2) if cells else ():
        cells[place] = random.integers(256)
    return bytes(cells)


def record(random, values):
    """It never names F, which must come through untouched."""
    fields = {pick(random, NAMES): pick(random, values) for _ in range(random.integers(4))}
    return {"id": pick(random, "ABCDEGH"), "available": "true"} | fields


def raw_entry(random):
    match random.integers(10):
        case 0 | 1:
            fields = {"_batch": json.dumps([record(random, VALUES), pick(random, VALUES)])}
        case 2:
            kinds = {pick(random, NAMES[2:]): pick(random, [*KINDS.values(), None])}
            wide = dict.fromkeys(map(str, range(200_000)), "text") if random.random() < 0.05 else {}
            fields = {pick(random, ["_schema", "_retype"]): json.dumps(kinds | wide)}
        case 3:
            fields = {pick(random, CONTROLS): pick(random, TEXTS)}
        case _:
            fields = record(random, TEXTS)
    encoded = {name.encode(): value.encode() for name, value in fields.items()}
    name = pick(random, list(encoded))
    return encoded | ({name: mangled(random, encoded[name])} if random.random() < 0.2 else {})


def fuzz_feed(random, site):
    try:
        follow_odd_entries(random, site)
    except EspalierError as error:
        raise AssertionError(f"a raw entry cannot be refused: {error}") from None


def follow_odd_entries(random, site):
    worker = site.worker()
    worker.reach(worker.change_schema(KINDS))
    for _ in range(2):
        for _ in range(100):
            last = site.client.xadd(site.feed, raw_entry(random))
        worker.reach(last)
        before = worker.export()
        site.builder(ALWAYS).step()
        worker.reach_version(worker.versions()[0].number)
        status = worker.status()
        assert worker.export() == before and not status.feed_gap
        assert len(msgspec.json.encode(status)) < 100_000
        page = worker.page("id != ''", fields=list(worker.snapshot.catalog.schema))
        assert b'"id":"F"' in msgspec.json.encode(page)


def damage_value(random, holder):
    key = pick(random, list(holder) if isinstance(holder, dict) else range(len(holder)))
    if isinstance(holder[key], dict | list) and holder[key] and random.random() < 0.7:
        damage_value(random, holder[key])
    else:
        holder[key] = pick(random, VALUES)


def damage_manifest(random, path):
    """Half of the time, its checksum is made to fit."""
    if random.random() < 0.2:
        path.write_bytes(mangled(random, path.read_bytes()))
        return
    fields = json.loads(path.read_bytes())
    if signed := path.name == MANIFEST and random.random() < 0.6:
        fields = {key: fields[key] for key in fields if key not in ("kind", "format", "checksums", "digest")}
    damage_value(random, fields)
    if signed:
        write_manifest(path.parent, KIND, FORMAT, fields)
    else:
        path.write_text(json.dumps(fields))


def fuzz_manifests(random, site):
    with closing(site.worker()) as worker:
        worker.change(hide("A"))
        worker.publish(site.add_model(1))
        worker.activate(2)
    manifests = [site.version_path(number) / MANIFEST for number in (1, 2, 3, 3, 3)]
    damage_manifest(random, pick(random, [*manifests, site.folder / "data/store.json"]))
    try:
        worker = site.worker()
        assert worker.served() == ALL - {"A"}
        msgspec.json.encode([worker.status(), worker.versions()])
        site.builder(ALWAYS).step()
        worker.rollback()
        assert site.worker().served() == ALL - {"A"}
    finally:
        assert site.settings.model.exists()  # Retention stayed within the store.


def main():
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    with tempfile.TemporaryDirectory() as scratch, RedisServer(scratch, durable=False) as redis:

        def attempt(random):
            with tempfile.TemporaryDirectory() as folder, Site(Path(folder), redis) as site:
                pick(random, [fuzz_feed, *[fuzz_manifests] * 3])(random, site)

        fuzz(attempt, most_seconds=120)  # The first round may compile.


if __name__ == "__main__":
    main()
