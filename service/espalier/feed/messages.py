"""How a worker reports a raw entry that it could not read in full. What it could read was applied."""

from msgspec import Struct


class Rejection(Struct):
    position: str
    item_id: str | None
    problem: str
