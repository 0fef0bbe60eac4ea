"""A feed and a version folder that belong together."""

import copy
import re
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Self

import structlog

from espalier.catalog.schema import shown
from espalier.errors import Conflict, Damaged, InvalidInput, NotFound, StoreUnavailable
from espalier.feed.base import Feed, FeedState, Position
from espalier.feed.redis_client import RedisClient
from espalier.feed.redis_feed import RedisFeed
from espalier.feed.sqlite_feed import SqliteFeed
from espalier.folders import read_manifest
from espalier.models import folder as models
from espalier.models.base import Model
from espalier.versions.folder import FORMAT, Identity, VersionFolder
from espalier.versions.settings import StoreSettings

FEED_FILE = "feed.sqlite"

logger = structlog.get_logger()


class Store:
    def __init__(self, settings: StoreSettings) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_.:-]{1,100}", settings.namespace):
            raise InvalidInput("a namespace is up to 100 letters, digits and any of _ . : -")
        self.settings = settings
        self.folder = VersionFolder(settings.data_dir, settings.fetched)
        self.feed = _open_feed(settings, self.folder)
        self.id = ""  # Known once `reconcile` has found a version.
        self._migrated, self._migration_error = False, ""
        self._models: weakref.WeakValueDictionary[str, Model] = weakref.WeakValueDictionary()
        self._loading = threading.Lock()

    def without_device(self) -> Self:
        """The same feed and folder, with models loaded on the CPU."""
        if self.settings.device == "cpu":
            return self
        other = copy.copy(self)
        other.settings = replace(self.settings, device="cpu", half=False)
        other._models = weakref.WeakValueDictionary()
        return other

    def reconcile(self, known: str = "") -> str:
        """Check that the feed and the folder are one store's, and return the active version's name.

        It is empty only if both are. A feed that has lost its pointer gets it back from the folder,
        or from `known`, a version that the caller has seen active. A store in an older format is migrated.
        """
        if not self.id:
            self.feed.warnings()  # Refuses an unfit feed before anything is written to it or to the folder.
        published = self.folder.published()  # Read first, or a publish in between would look like a loss.
        state = self.feed.state()
        newest = max([known, *published])
        if not newest and not state.active:
            return ""
        identity, active = self._check_identity(state.store_id), max(state.active, newest)
        self.id = identity.id
        if state.active < newest or not state.store_id:
            logger.warning("restoring the active version from the data folder", version=newest)
        try:
            self._migrate(identity, state, active)
            self._migrated = True
        except StoreUnavailable as error:  # A full disk must not keep a worker from serving.
            logger.warning(
                f"the store is read-only until it can be raised to format {FORMAT}", cause=str(error)
            )
            self._migrated, self._migration_error = False, str(error)
            if state.active < newest or not state.store_id:
                self.feed.restore(self.id, active if identity.format < FORMAT else pointer_to(active))
        if active not in published and active in self.folder.names():
            with suppress(StoreUnavailable):
                self.folder.mark_published(active)  # Its builder died after publishing it.
        return active

    def is_in_step(self, state: FeedState) -> bool:
        """Whether the feed still has this store's ID and, once migrated, a pointer in this format."""
        in_format = not self._migrated or state.pointer == pointer_to(state.active)
        return state.store_id == self.id and in_format

    def require_migrated(self) -> None:
        """Call before writing in this format: an earlier release would trim what it cannot read."""
        if not self._migrated and self.reconcile() and not self._migrated:
            raise StoreUnavailable(f"the store cannot be raised to format {FORMAT}: {self._migration_error}")

    def append(self, fields: Mapping[str, str]) -> Position:
        self.require_migrated()
        return self.feed.append(fields)

    def model(self, name: str) -> Model:
        """A stored model. It is loaded once for all the versions in memory that use it."""
        with self._loading:
            if (model := self._models.get(name)) is None:
                model = self._models[name] = self._load_model(name)
            return model

    def _load_model(self, name: str) -> Model:
        try:
            with self.folder.reading_model(name) as path:
                manifest = read_manifest(path, models.KIND, models.FORMAT, verify=False)
                if not manifest["digest"].startswith(name):
                    raise Damaged(f"{path} holds another model than the one that was published there")
                return models.load_model(path, self.settings.device, half=self.settings.half)
        except NotFound as error:
            raise Damaged(str(error)) from None

    def _migrate(self, identity: Identity, state: FeedState, active: str) -> None:
        """Raise the store's format, which shuts out the builds of every earlier release.

        An older builder can publish only while the pointer is the one that it last read, and the format's
        suffix changes that. It rereads the pointer through `reconcile`, which refuses a newer store.json.
        So store.json is raised first.
        """
        if identity.format < FORMAT:
            self.folder.claim(replace(identity, format=FORMAT))
            logger.info("raised the store's format", format=FORMAT)
        while state.store_id in ("", self.id) and (not state.store_id or state.pointer < pointer_to(active)):
            self.feed.restore(self.id, pointer_to(active))
            state = self.feed.state()
            active = max(active, state.active)  # An earlier release may have published just before.

    def _check_identity(self, id_in_feed: str) -> Identity:
        identity, location = self.folder.identity(), self.folder.location
        if identity is None and id_in_feed:
            raise Conflict(
                f"the feed belongs to store {id_in_feed}, and {location} holds no store: "
                "give that store's --data-dir, or another --namespace"
            )
        if identity is None:
            raise Damaged(f"{location} holds versions, but its store.json is missing")
        if identity.namespace != self.settings.namespace:
            raise Conflict(f"{location} belongs to the namespace {shown(identity.namespace)}")
        if id_in_feed not in ("", identity.id):
            raise Conflict(f"the feed belongs to store {id_in_feed}, and {location} to {shown(identity.id)}")
        return identity


def pointer_to(name: str) -> str:
    """What the feed holds while that version is active."""
    return name and f"{name}.format-{FORMAT}"


def _open_feed(settings: StoreSettings, folder: VersionFolder) -> Feed:
    if settings.redis is not None:
        client = RedisClient(settings.redis, "--redis", settings.allow_volatile_redis, settings.namespace)
        return RedisFeed(client, settings.namespace)
    if folder.local is None:
        raise InvalidInput(f"{folder.location} is not a local folder, so it needs --redis")
    return SqliteFeed(folder.local / FEED_FILE)
