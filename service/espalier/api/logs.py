"""Logs: one JSON object a line, on stderr. No line holds a key, a history or a user's ID."""

import itertools
import logging
import os
import re
import secrets
import sys
from collections.abc import MutableMapping
from contextvars import ContextVar
from typing import Any

import structlog

from espalier.api.problems import REDACTED
from espalier.serving.calls import Call

_request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
_PLAIN = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)
_process = secrets.token_hex(6)
_serial = itertools.count(1)
_calls = logging.getLogger("espalier.calls")

# These can come thousands of times a second. The metrics count them, and the level `debug` logs them.
_ROUTINE = {"recommend", "recommend_batch", "explain", "list_items", "get_item", "get_schema", "get_status"}
_ROUTINE |= {"add_events", "list_versions", "get_user", "merge_user", "list_users"}
_ROUTINE |= {"get_report", "list_experiments", "get_experiment"}


def _rename_process() -> None:
    global _process
    _process = secrets.token_hex(6)


os.register_at_fork(after_in_child=_rename_process)  # Or two workers would give the same request IDs.


def configure(level: str) -> None:
    """Send our lines and those of libraries through one formatter."""
    stamps: list[Any] = [
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper("iso", key="time"),
        _add_origin,
        structlog.processors.format_exc_info,
    ]
    formatter = structlog.stdlib.ProcessorFormatter
    structlog.configure(
        [structlog.stdlib.filter_by_level, *stamps, formatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
    )
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(
        formatter(
            structlog.processors.JSONRenderer(), foreign_pre_chain=[structlog.stdlib.ExtraAdder(), *stamps]
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("espalier").setLevel(level.upper())
    logging.captureWarnings(True)


def _add_origin(_: Any, __: str, event: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
    event.setdefault("pid", os.getpid())
    if (current := _request_id.get()) is not None:
        event["request_id"] = current
    return event


def request_id(given: str | None) -> str:
    """The caller's own, if it is plain text, or else a new one."""
    return given if given and _PLAIN.fullmatch(given) else f"{_process}-{next(_serial)}"


def begin_call(given: str | None) -> str:
    """Give this task's lines a request ID."""
    _request_id.set(chosen := request_id(given))
    return chosen


def log_call(
    transport: str, method: str, status: str, call: Call | None, seconds: float, cause: str = ""
) -> None:
    """An error's `cause` may quote the request, so it is logged only if it is about the store."""
    routine = status in ("overloaded", "rate_limited") or (status == "ok" and method in _ROUTINE)
    level = logging.DEBUG if routine else logging.INFO
    if _calls.isEnabledFor(level):
        fields = {"transport": transport, "method": method, "status": status, "ms": round(1e3 * seconds, 3)}
        if status in REDACTED:
            fields["cause"] = cause
        _calls.log(level, "call", extra=fields | {"caller": call and call.caller.name})
