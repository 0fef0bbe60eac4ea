"""Merchant Center's RSS and Atom feeds, as records with the names and cells of its text feeds."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from espalier.errors import InvalidInput

XML_START = re.compile(
    rb"(?:\xef\xbb\xbf)?\s*<(?:\?xml|!DOCTYPE|!--|rss\b|feed\b)|\xff\xfe<\0\?|\xfe\xff\0<\0\?"
)

_GOOGLE = "base.google.com/ns/"
_FEED_NAMES = {"summary": "description", "content": "description"}  # Atom's own.


def feed_items(path: Path, file: Any) -> Iterator[tuple[int, dict[str, str]]]:
    """Each item with its number. The file declares its own encoding."""
    number = 0
    try:
        for _, element in iterparse(file):
            if _name(element) in ("item", "entry"):
                number += 1
                yield number, _record(element)
                element.clear()
    except DefusedXmlException:
        raise InvalidInput(f"{path} declares XML entities, which are not read") from None
    except (ParseError, LookupError, ValueError) as error:
        raise InvalidInput(f"{path} is not valid XML ({error})") from None
    if not number:
        raise InvalidInput(f"{path} holds no items: XML must be an RSS or Atom feed for Merchant Center")


def _record(item: Element) -> dict[str, str]:
    """Google's element wins over the feed's own of that name, and one that repeats is joined by commas."""
    own: dict[str, list[str]] = {}
    google: dict[str, list[str]] = {}
    for element in item:
        parts = [text.strip() for text in element.itertext() if text.strip()]
        value = ":".join(parts) or element.get("href", "")
        name = _name(element)
        (google if _GOOGLE in element.tag else own).setdefault(_FEED_NAMES.get(name, name), []).append(value)
    return {name: ",".join(values) for name, values in (own | google).items()}


def _name(element: Element) -> str:
    return element.tag.rpartition("}")[2]
