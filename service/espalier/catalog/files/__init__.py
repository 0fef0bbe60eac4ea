"""Users' files, as they save them: one reader for training, serving and the feed."""

from espalier.catalog.files.events import read_events
from espalier.catalog.files.export import write_items
from espalier.catalog.files.items import read_changes, read_items
from espalier.catalog.files.options import FileOptions
from espalier.catalog.files.sids import SidMap, read_sids

__all__ = [
    "FileOptions",
    "SidMap",
    "read_changes",
    "read_events",
    "read_items",
    "read_sids",
    "write_items",
]
