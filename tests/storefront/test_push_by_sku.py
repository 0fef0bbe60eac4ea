import time
from contextlib import closing

from typer.testing import CliRunner

from espalier.cli.main import build_app
from tests.support.server import Server
from tests.support.shop import trained_shop
from tests.support.transports import Http, ids


def test_an_event_that_names_a_sku_is_stored_for_its_product(tmp_path):
    file = tmp_path / "orders.csv"
    file.write_text("customer_id,sku,order_date\nann,kettle,2024-05-01\n")
    with (
        Server.of(trained_shop(), tmp_path) as server,
        server.client() as client,
        closing(Http(server)) as api,
    ):
        client.change_schema({"sku": "text"})
        client.change_items([{"id": "item-1", "sku": "kettle"}, {"id": "item-2", "sku": "jug"}])
        client.change_items([{"id": id, "available": True} for id in ("item-1", "item-2")])
        command = ["events", "push", str(file), "--url", server.url]
        CliRunner().invoke(build_app(command), command, catch_exceptions=False)
        deadline = (
            time.monotonic() + 60
        )  # On a busy machine, a read of the history can pass for a stalled one.
        while (page := api.call("recommend", user_id="ann", candidates=["item-1", "item-2"]))["notices"]:
            assert time.monotonic() < deadline
            time.sleep(0.02)
    assert (ids(page), page["unknown_ids"]) == (["item-2"], [])
