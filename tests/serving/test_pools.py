"""Slow work of one kind holds up no other kind."""

import asyncio
import threading

from espalier.events.messages import UserQuery
from espalier.serving import messages, operations, users
from espalier.serving.calls import ANYONE, Call
from tests.serving.test_service import in_service  # noqa: F401


def test_a_stalled_store_of_histories_does_not_hold_up_the_catalog(in_service, monkeypatch):  # noqa: F811
    resumed = threading.Event()

    def stalling(read):
        return lambda *arguments: resumed.wait(120) and read(*arguments)

    async def test(service, recommend):
        store, call = service.histories.log.store, Call(ANYONE, timeout=30)
        for name in ("histories", "users"):
            monkeypatch.setattr(store, name, stalling(getattr(store, name)))
        stalled = asyncio.gather(
            users.get_user(service, call, messages.ById("u")), users.list_users(service, call, UserQuery())
        )
        await asyncio.sleep(0)  # Each now has its place on a thread.
        try:
            assert (await operations.list_items(service, call, messages.ItemQuery())).items
            assert not stalled.done()
        finally:
            resumed.set()
        history, listed = await stalled
        assert history.events == listed.users == []

    in_service(test)
