"""The errors that users see. Each has a stable code, and a one-line message that names the cause."""

from typing import Self


class EspalierError(Exception):
    code = "internal"


class InvalidInput(EspalierError, ValueError):
    """A request, file or setting that cannot be used as it is."""

    code = "invalid"
    field: str | None = None

    def at(self, field: str) -> Self:
        """Name the field of a request that holds the fault."""
        self.field = field
        self.args = (f"{field}: {self}",)
        return self


class InvalidFilter(InvalidInput):
    code = "invalid_filter"

    def __init__(self, message: str, column: int | None = None) -> None:
        super().__init__(message if column is None else f"{message} (column {column})")
        self.column = column


class LimitExceeded(InvalidInput):
    code = "limit_exceeded"


class Damaged(EspalierError):
    """Stored data that fails its checksum, contradicts itself, or has an unknown format."""

    code = "damaged"


class Unauthenticated(EspalierError):
    code = "unauthenticated"


class Forbidden(EspalierError):
    code = "forbidden"


class NotFound(EspalierError):
    code = "not_found"


class WrongMethod(EspalierError):
    code = "wrong_method"


class Conflict(EspalierError):
    """A sound call that the present state refuses, such as a rollback with no earlier model."""

    code = "conflict"


class TooLarge(EspalierError):
    code = "too_large"


class Overloaded(EspalierError):
    code = "overloaded"


class RateLimited(EspalierError):
    """One caller is over an allowance of their own, whatever the load."""

    code = "rate_limited"


class NotReady(EspalierError):
    code = "not_ready"


class StoreUnavailable(EspalierError):
    code = "store_unavailable"


class DeadlineExceeded(EspalierError):
    code = "deadline_exceeded"
