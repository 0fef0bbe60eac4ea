"""`espalier recommend`."""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from espalier.cli.file_options import ITEM_FLAGS, file_flags
from espalier.cli.interrupts import Interrupts
from espalier.errors import InvalidInput

if TYPE_CHECKING:
    from espalier.engine.answers import Page
    from espalier.files import FileOptions
    from espalier.serving.local import Recommender

_LINES_AT_ONCE = 256


@file_flags(ITEM_FLAGS)
def command(
    *,
    model: Annotated[Path, typer.Option(help="A model folder.")],
    items: Annotated[Path, typer.Option(help="An item file.")],
    requests: Annotated[Path, typer.Option(help="One JSON request a line, as for /v1/recommend.")],
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    files: "FileOptions",
) -> None:
    """Answer a file of requests with no server, one response a line. Exits with 1 if any was refused."""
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
