"""Users' files, as they save them: one reader for training, serving and the feed."""

from espalier.files.events import read_events
from espalier.files.export import write_items
from espalier.files.items import read_changes, read_items
from espalier.files.options import FileOptions
from espalier.files.sids import SidMap, read_sids

__all__ = [
    "FileOptions",
    "SidMap",
    "read_changes",
    "read_events",
    "read_items",
    "read_sids",
    "write_items",
]
