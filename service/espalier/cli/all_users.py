"""`espalier recommend --all-users`: a page for each stored user, from a running service."""

import time
from collections.abc import Iterator

from msgspec.structs import replace

from espalier.api.client import Client
from espalier.engine.answers import Page
from espalier.engine.messages import RecommendRequest
from espalier.errors import DeadlineExceeded, EspalierError, NotReady, Overloaded, StoreUnavailable

PAUSES = (0.2, 0.5, 1.0, 2.0, 4.0)  # Seconds before each new attempt.

_PASSING = (DeadlineExceeded, NotReady, Overloaded, StoreUnavailable)


def pages_of_all(client: Client, request: RecommendRequest, size: int) -> Iterator[tuple[str, Page]]:
    """Each user once, in calls of `size` requests."""
    seen: set[str] = set()
    cursor = None
    while True:
        listed = client.users(cursor)
        users = [user for user in dict.fromkeys(listed.users) if user not in seen]
        seen.update(users)
        for start in range(0, len(users), size):
            yield from _pages(client, request, users[start : start + size])
        if not (cursor := listed.next_cursor):
            return


def _pages(client: Client, request: RecommendRequest, users: list[str]) -> Iterator[tuple[str, Page]]:
    """A busy service is asked again. So is one that left out a history, since that page is anyone's."""
    for pause in (0.0, *PAUSES):
        time.sleep(pause)
        answers: list[Page | EspalierError]
        try:
            answers = client.recommend_batch([replace(request, user_id=user) for user in users])
        except _PASSING as error:
            answers = [error] * len(users)
        failed: dict[str, EspalierError] = {}
        for user, answer in zip(users, answers, strict=True):
            if isinstance(answer, _PASSING):
                failed[user] = answer
            elif isinstance(answer, EspalierError):
                raise answer
            elif "history_unavailable" in answer.notices:
                failed[user] = StoreUnavailable("the service cannot read stored histories")
            else:
                yield user, answer
        if not (users := list(failed)):
            return
    raise failed[users[0]]
