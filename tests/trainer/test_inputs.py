import asyncio
from datetime import UTC, datetime

from espalier.events.messages import Event
from espalier.events.stores import open_histories
from espalier.trainer.inputs import Live, Logged
from tests.inventory.workers import Site


def test_rows_that_were_pushed_with_no_time_keep_their_sequence(tmp_path):
    async def read(live):
        histories = open_histories(str(tmp_path / "log"), None, "test", 10, 60)
        await histories.append([Event("u", item, 0) for item in "DBCA"])
        found = [Logged.read(histories.log, live, datetime.now(UTC), most).events for most in (9, 2)]
        await histories.close()
        return found

    with Site(tmp_path) as site:
        site.worker()
        whole, newest = asyncio.run(read(Live.of(site.store())))
    assert (whole["item"].to_pylist(), len(whole["time"].unique())) == (list("DBCA"), 4)
    assert newest["item"].to_pylist() == list("CA")
