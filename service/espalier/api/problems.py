"""The one table of errors: each code's status on HTTP and on gRPC."""

from http import HTTPStatus
from typing import TYPE_CHECKING, NamedTuple

import structlog

from espalier import errors
from espalier.serving.messages import Problem

if TYPE_CHECKING:  # It imports numba, which the client must not.
    from espalier.serving.calls import Caller


class Row(NamedTuple):
    error: type[errors.EspalierError]
    http: int
    grpc: str


TABLE = {
    row.error.code: row
    for row in (
        Row(errors.InvalidInput, 422, "INVALID_ARGUMENT"),
        Row(errors.InvalidFilter, 422, "INVALID_ARGUMENT"),
        Row(errors.LimitExceeded, 422, "INVALID_ARGUMENT"),
        Row(errors.Unauthenticated, 401, "UNAUTHENTICATED"),
        Row(errors.Forbidden, 403, "PERMISSION_DENIED"),
        Row(errors.NotFound, 404, "NOT_FOUND"),
        Row(errors.WrongMethod, 405, "UNIMPLEMENTED"),
        Row(errors.Conflict, 409, "FAILED_PRECONDITION"),
        Row(errors.Damaged, 409, "FAILED_PRECONDITION"),
        Row(errors.TooLarge, 413, "RESOURCE_EXHAUSTED"),
        Row(errors.Overloaded, 429, "RESOURCE_EXHAUSTED"),
        Row(errors.RateLimited, 429, "RESOURCE_EXHAUSTED"),
        Row(errors.EspalierError, 500, "INTERNAL"),
        Row(errors.NotReady, 503, "UNAVAILABLE"),
        Row(errors.StoreUnavailable, 503, "UNAVAILABLE"),
        Row(errors.DeadlineExceeded, 504, "DEADLINE_EXCEEDED"),
    )
}

ERROR_HEADERS = {401: [(b"www-authenticate", b"Bearer")], 429: [(b"retry-after", b"1")]}

# The texts of these errors can name Redis's address, a bucket or a path. Only an operator gets them.
REDACTED = {
    errors.NotReady.code: "the worker is not ready",
    errors.StoreUnavailable.code: "the store is unavailable",
    errors.Damaged.code: "stored data is damaged",
}


def problem_for(caller: "Caller | None", error: BaseException) -> Problem:
    """What a caller over the network is told. None is one who has not been identified."""
    problem = problem_of(error)
    if problem.code in REDACTED and not (caller and caller.is_operator):
        problem.detail = f"{REDACTED[problem.code]}; the log, or a key with 'admin', gets the cause"
    return problem


def problem_of(error: BaseException) -> Problem:
    """An error in full. The text of one that we did not foresee goes only to the log."""
    if not isinstance(error, errors.EspalierError):
        structlog.get_logger().error("internal error", exc_info=error)
        error = errors.EspalierError("an internal error, which the log describes")
    status = TABLE[error.code].http
    field, column = getattr(error, "field", None), getattr(error, "column", None)
    # gRPC changes the status of an error whose text is too long for a header.
    return Problem(HTTPStatus(status).phrase, status, error.code, str(error)[:600], field, column)


def error_of(problem: Problem) -> errors.EspalierError:
    """The error that a client raises: the same class that the service did."""
    error = TABLE.get(problem.code, TABLE["internal"]).error(problem.detail)
    if isinstance(error, errors.InvalidInput):
        error.field = problem.field
    if isinstance(error, errors.InvalidFilter):
        error.column = problem.column
    return error
