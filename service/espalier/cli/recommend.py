"""`espalier recommend`."""

import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from espalier.cli.file_options import ITEM_FLAGS, file_flags
from espalier.cli.interrupts import Interrupts
from espalier.cli.service_options import DEFAULT_URL, KeyFlag, UrlFlag
from espalier.errors import InvalidInput

if TYPE_CHECKING:
    from espalier.engine.answers import Page
    from espalier.files import FileOptions
    from espalier.serving.local import Recommender

_LINES_AT_ONCE = 256


@file_flags(ITEM_FLAGS)
def command(
    *,
    model: Annotated[Path | None, typer.Option(help="A model folder.")] = None,
    items: Annotated[Path | None, typer.Option(help="An item file.")] = None,
    requests: Annotated[
        Path | None, typer.Option(help="One JSON request a line, as for /v1/recommend.")
    ] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    all_users: Annotated[
        bool, typer.Option("--all-users", help="Ask the service at --url for a page for each stored user.")
    ] = False,
    request: Annotated[
        str | None, typer.Option(help="With --all-users, the other fields of each request, as JSON.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="With --all-users, the JSON Lines file to write.")] = None,
    batch_size: Annotated[int, typer.Option(help="With --all-users, requests in one call.", min=1)] = 64,
    url: UrlFlag = DEFAULT_URL,
    key: KeyFlag = None,
    files: "FileOptions",
) -> None:
    """Answer a file of requests with no server, one response a line. Exits with 1 if any was refused.

    With --all-users, write a running service's page for each stored user instead.
    """
    if all_users:
        if model or items or requests or out is None:
            raise typer.BadParameter("--all-users needs --out, and takes no --model, --items or --requests")
        _write_all_users(url, key, request or "{}", batch_size, out)
    elif out or request:
        raise typer.BadParameter("--out and --request go with --all-users")
    elif model and items and requests:
        _answer_file(model, items, requests, device, files)
    else:
        raise typer.BadParameter("give --model, --items and --requests, or --all-users and --out")


def _write_all_users(url: str, key: str | None, fields: str, size: int, out: Path) -> None:
    import msgspec

    from espalier.api.client import Client
    from espalier.cli.all_users import pages_of_all
    from espalier.engine.messages import RecommendRequest
    from espalier.events.scratch import private_file
    from espalier.serving.messages import from_json

    try:
        request = from_json(os.fsencode(fields), RecommendRequest)
        if request.user_id is not None:
            raise InvalidInput("it must have no user_id")
    except InvalidInput as error:
        raise error.at("--request") from None
    count = 0
    with private_file(out) as draft, draft.open("wb") as file, Client(url, key) as client:
        for user, page in pages_of_all(client, request, size):
            file.write(msgspec.json.encode({"user_id": user, **msgspec.to_builtins(page)}) + b"\n")
            count += 1
    typer.echo(f"Wrote pages for {count:,} users to {out}.")


def _answer_file(model: Path, items: Path, requests: Path, device: str, files: "FileOptions") -> None:
    import msgspec

    from espalier.api.problems import problem_of
    from espalier.serving.local import Recommender
    from espalier.serving.messages import Refusal

    refused = 0
    with requests.open(encoding="utf-8-sig") as file, Interrupts():
        recommender = Recommender(model, items, device=device, files=files)
        try:
            for number, answer in _answers(recommender, enumerate(file, 1)):
                if isinstance(answer, Exception):
                    refused += 1
                    typer.echo(f"error: {requests}, line {number}: {answer}", err=True)
                response = Refusal(problem_of(answer)) if isinstance(answer, Exception) else answer
                sys.stdout.buffer.write(msgspec.json.encode(response) + b"\n")
                sys.stdout.buffer.flush()  # An interrupt exits without flushing.
        except UnicodeDecodeError:
            raise InvalidInput(f"{requests} is not UTF-8 text") from None
    raise typer.Exit(1 if refused else 0)


def _answers(
    recommender: "Recommender", lines: Iterator[tuple[int, str]]
) -> Iterator[tuple[int, "Page | Exception"]]:
    from espalier.engine.messages import RecommendRequest
    from espalier.serving.messages import from_json

    while chunk := list(itertools.islice(lines, _LINES_AT_ONCE)):
        sound: dict[int, RecommendRequest] = {}
        answers: dict[int, Page | Exception] = {}
        for number, line in chunk:
            try:
                if line.strip():
                    sound[number] = from_json(line.encode(), RecommendRequest)
            except InvalidInput as error:
                answers[number] = error
        answers.update(zip(sound, recommender.recommend_batch(list(sound.values())), strict=True))
        yield from sorted(answers.items())
