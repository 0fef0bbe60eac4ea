"""The one table of calls. Both transports, the OpenAPI document and the metrics' labels come from it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from espalier.api.problems import problem_for
from espalier.engine.answers import Explanation, Page
from espalier.engine.messages import ExplainRequest, RecommendRequest
from espalier.errors import Forbidden
from espalier.events.messages import EventExport, History, Merge, UserQuery, Users
from espalier.experiments import messages as x
from espalier.serving import experiments, operations, queries, token_calls, users
from espalier.serving import messages as m
from espalier.serving.calls import Call, Caller, Scope
from espalier.serving.service import Service
from espalier.versions.messages import Experiment, NewExperiment, Status


@dataclass(frozen=True)
class Route:
    handle: Callable[[Service, Call, Any], Awaitable[Any]]
    method: str
    path: str
    scope: Scope | None  # None admits any key.
    request: type
    response: type
    summary: str

    @property
    def name(self) -> str:
        return self.handle.__name__

    @property
    def rpc(self) -> str:
        return self.name.title().replace("_", "")

    def admit(self, caller: Caller) -> "Route":
        """The form of this route that serves `caller`, who is refused if there is none."""
        if caller.token is None:
            if self.scope:
                caller.require(self.scope)
            return self
        if (route := FOR_TOKENS.get(self.name)) is None:
            raise Forbidden("a user token may only ask for pages, read an item and add events")
        return route


async def recommend_batch(service: Service, call: Call, batch: m.BatchRequest) -> m.BatchResponse:
    each = token_calls.recommend_each if call.caller.token else queries.recommend_each
    pages = await each(service, call, batch.requests)
    return m.BatchResponse(
        [page if isinstance(page, Page) else m.Refusal(problem_for(call.caller, page)) for page in pages]
    )


# fmt: off
ROUTES = (
    Route(queries.recommend, "POST", "/v1/recommend", "query", RecommendRequest, Page,
          "The best items for a history, under any constraints"),
    Route(recommend_batch, "POST", "/v1/recommend/batch", "query", m.BatchRequest, m.BatchResponse,
          "Several requests, each answered or refused on its own"),
    Route(queries.explain, "POST", "/v1/explain", "query", ExplainRequest, Explanation,
          "Whether an item is eligible for a request, and how it scores"),
    Route(operations.list_items, "GET", "/v1/items", "query", m.ItemQuery, m.ItemList,
          "Search the catalog, in order of ID"),
    Route(operations.get_item, "GET", "/v1/items/{id}", "query", m.ById, m.CatalogItem,
          "One item"),
    Route(operations.write_items, "POST", "/v1/items", "write", m.Changes, m.Changed,
          "Change items, all or none. Answers once the changes are stored and applied on this worker"),
    Route(operations.export_items, "GET", "/v1/export", "write", m.ExportRequest, m.Export,
          "The whole catalog as Parquet, as it is now or was at a version"),
    Route(operations.get_schema, "GET", "/v1/schema", None, m.Nothing, m.Attributes,
          "The attributes, and the kind of each"),
    Route(operations.change_schema, "POST", "/v1/schema", "write", m.SchemaChange, m.Written,
          "Add attributes, or retype them"),
    Route(operations.close_gap, "POST", "/v1/feed/replaced", "write", m.Replaced, m.Written,
          "Declare that the whole catalog was written again, which ends a feed gap"),
    Route(users.add_events, "POST", "/v1/events", "users", m.Events, m.Accepted,
          "Append to stored histories, and to the event log"),
    Route(users.erase_user, "DELETE", "/v1/users/{id}", "users", m.ById, m.Nothing,
          "Erase a user's history, and their part of the event log"),
    Route(users.list_users, "GET", "/v1/users", "users", UserQuery, Users,
          "The users who have a stored history. It also needs the scope admin"),
    Route(users.get_user, "GET", "/v1/users/{id}", "users", m.ById, History,
          "A stored history"),
    Route(users.merge_user, "POST", "/v1/users/{id}/merge", "users", Merge, m.Nothing,
          "Move a visitor's events to a user"),
    Route(users.export_events, "GET", "/v1/events/export", "admin", EventExport, m.Export,
          "The event log as Parquet"),
    Route(experiments.get_report, "GET", "/v1/reports", "admin", x.ReportQuery, x.Report,
          "Pages, and the clicks, purchases and value credited to them"),
    Route(experiments.start_experiment, "POST", "/v1/experiments", "admin", NewExperiment, Experiment,
          "Start an experiment"),
    Route(experiments.list_experiments, "GET", "/v1/experiments", "admin", m.Nothing, x.Experiments,
          "All experiments so far"),
    Route(experiments.get_experiment, "GET", "/v1/experiments/{name}", "admin", x.ByName, x.Results,
          "An experiment's results"),
    Route(experiments.stop_experiment, "POST", "/v1/experiments/{name}/stop", "admin", x.Stop, Experiment,
          "Stop an experiment, and perhaps make an arm's model the live one"),
    Route(operations.list_versions, "GET", "/v1/versions", "admin", m.Nothing, m.Versions,
          "The versions that the store keeps"),
    Route(operations.publish_model, "POST", "/v1/versions", "admin", m.Publish, m.Built,
          "Serve a model that is in the store, over today's catalog"),
    Route(operations.activate_version, "POST", "/v1/versions/{number}/activate", "admin", m.Activate, m.Built,
          "Serve a version's model, over today's catalog"),
    Route(operations.roll_back, "POST", "/v1/versions/rollback", "admin", m.Rollback, m.Built,
          "Serve the previous model, over today's catalog"),
    Route(operations.get_status, "GET", "/v1/status", None, m.Nothing, Status,
          "This worker's version, feed lag and latency"),
)
# fmt: on

_NAMED = {route.name: route for route in ROUTES}

# A user token reaches only these, each through a handler that holds it to its user.
FOR_TOKENS = {
    "recommend": replace(_NAMED["recommend"], handle=token_calls.recommend),
    "recommend_batch": _NAMED["recommend_batch"],
    "get_item": replace(_NAMED["get_item"], handle=token_calls.get_item),
    "add_events": replace(
        _NAMED["add_events"], handle=token_calls.add_events, request=token_calls.TokenEvents
    ),
}
