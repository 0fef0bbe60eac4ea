"""One SQLite file, for the feed or for histories: its format, its durability, and a disk that is full."""

import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import structlog

from espalier.errors import Damaged, StoreUnavailable

Migration = Callable[[sqlite3.Connection], None]

BUSY_SECONDS = 3.0

_RETRY_SECONDS = 0.005
_SIDE_FILES = ("-wal", "-shm")

logger = structlog.get_logger()


class SqliteFile:
    """Any thread may use it. A commit is on the disk, and a read never waits for one.

    `migrations[n]` takes the file from format n to n + 1. A file that cannot be written is opened for
    reading in the format that it has, and each write tries again to open it in full. A `private` file
    is closed to other accounts, and what is deleted from it is overwritten.
    """

    def __init__(self, path: Path, kind: str, migrations: Sequence[Migration], private: bool = False) -> None:
        self._path, self._kind, self._migrations, self._private = path, kind, migrations, private
        self._writing, self._reading = threading.Lock(), threading.Lock()  # Taken in this order.
        self._writer: sqlite3.Connection | None = None
        self._reader: sqlite3.Connection | None = None
        self._closed = False
        self._failure: str | None = None
        path.parent.mkdir(parents=True, exist_ok=True)
        if private:
            self._keep_private()
        try:
            with self._connected_writer():
                pass
        except StoreUnavailable:
            with self.reading() as db:
                self._check_format(db)

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """A transaction that sees one state of the file."""
        with self._reading, self._translating_errors():
            if self._reader is None:
                self._reader = self._connect() if self._writer else self._connect_read_only()
            with self._reader as db:
                db.execute("BEGIN")
                yield db

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """A transaction on the newest format, which is committed at the block's end."""
        with self._connected_writer() as db:
            before = db.total_changes
            with db:
                db.execute("BEGIN IMMEDIATE")
                yield db
            if self._failure and db.total_changes > before:  # An empty commit works on a full disk.
                logger.info("writes work again", file=str(self._path))
                self._failure = None

    def purge(self) -> None:
        """Empty the write-ahead log, which holds earlier copies of what has been deleted."""
        deadline = time.monotonic() + BUSY_SECONDS
        # SQLite waits for readers and writers, but gives up at once on another process's checkpoint.
        while time.monotonic() < deadline:
            with self._connected_writer() as db:
                busy, _, _ = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
            if not busy:
                return
            time.sleep(_RETRY_SECONDS)
        raise StoreUnavailable(f"{self._path} keeps what was deleted while another program reads it")

    def warnings(self) -> list[str]:
        """Why writes are failing, if they are. It never blocks."""
        failure = self._failure
        return [f"writes are failing, as on a full disk: {failure}"] if failure else []

    def close(self) -> None:
        with self._writing, self._reading:
            self._closed = True
            for db in filter(None, (self._reader, self._writer)):
                db.close()

    @contextmanager
    def _connected_writer(self) -> Iterator[sqlite3.Connection]:
        with self._writing:
            try:
                with self._translating_errors():
                    if self._writer is None:
                        with self._reading:
                            self._writer = self._connect_writer()
                    yield self._writer
            except StoreUnavailable as error:
                if self._failure is None and not self._closed:
                    logger.error("writes are failing", cause=str(error))
                self._failure = str(error)
                raise

    def _connect_writer(self) -> sqlite3.Connection:
        # A process maps the -shm file once, so an open read-only connection would keep it read-only.
        if self._reader is not None:
            self._reader.close()
            self._reader = None
        with ExitStack() as on_failure:
            db = on_failure.enter_context(closing(self._connect()))
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA synchronous = FULL")
            db.execute("PRAGMA fullfsync = ON")  # On macOS a plain sync stops at the drive's cache.
            if self._private:
                db.execute("PRAGMA secure_delete = ON")
            with db:
                db.execute("BEGIN IMMEDIATE")
                found = self._check_format(db)
                for number, migrate in enumerate(self._migrations[found:], found + 1):
                    migrate(db)
                    db.execute(f"PRAGMA user_version = {number}")
            on_failure.pop_all()
        return db

    def _connect_read_only(self) -> sqlite3.Connection:
        """SQLite needs 32 KiB in the -shm file even to read, unless it is told not to write that file.

        It then indexes the write-ahead log in memory. The side files must exist, but may be empty.
        """
        with suppress(OSError):
            for suffix in _SIDE_FILES:
                _create(Path(f"{self._path.resolve()}{suffix}"), self._path.stat().st_mode & 0o777)
        return self._connect("?mode=ro&readonly_shm=1")

    def _connect(self, options: str = "") -> sqlite3.Connection:
        uri = self._path.absolute().as_uri() + options
        return sqlite3.connect(uri, BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True)

    def _check_format(self, db: sqlite3.Connection) -> int:
        found, newest = format_of(db), len(self._migrations)
        if found > newest:
            raise Damaged(f"{self._path} has {self._kind} format {found}; this release reads up to {newest}")
        return found

    def _keep_private(self) -> None:
        """SQLite gives a new side file the mode of the main one. Those that exist keep their own."""
        _create(self._path, 0o600)
        for suffix in ("", *_SIDE_FILES):
            with suppress(FileNotFoundError):
                if (file := Path(f"{self._path.resolve()}{suffix}")).stat().st_mode & 0o077:
                    file.chmod(0o600)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        if self._closed:
            raise StoreUnavailable(f"{self._path} is unavailable: it is closed")
        try:
            yield
        except (sqlite3.OperationalError, sqlite3.ProgrammingError) as error:
            raise StoreUnavailable(f"{self._path} is unavailable: {error}") from None
        except sqlite3.DatabaseError as error:
            raise Damaged(f"{self._path} is damaged: {error}") from None


def format_of(db: sqlite3.Connection) -> int:
    """0 is a file with no tables yet."""
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def _create(path: Path, mode: int) -> None:
    """Create the file if it is missing. Opening and closing one that exists would drop our locks on it."""
    with suppress(FileExistsError):
        path.touch(mode, exist_ok=False)
