import datetime

from google.protobuf import struct_pb2 as _struct_pb2
from google.protobuf import timestamp_pb2 as _timestamp_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RecommendRequest(_message.Message):
    __slots__ = ("history", "user_id", "k", "filter", "params", "candidates", "exclude", "exclude_history", "beam", "exact", "fields", "min_feed_position", "timeout_ms", "boosts", "slots", "caps", "events", "exclude_types", "goal", "at", "placement", "shelf", "anchors", "query")
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    USER_ID_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    FILTER_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    CANDIDATES_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_HISTORY_FIELD_NUMBER: _ClassVar[int]
    BEAM_FIELD_NUMBER: _ClassVar[int]
    EXACT_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    MIN_FEED_POSITION_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    BOOSTS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    CAPS_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_TYPES_FIELD_NUMBER: _ClassVar[int]
    GOAL_FIELD_NUMBER: _ClassVar[int]
    AT_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    SHELF_FIELD_NUMBER: _ClassVar[int]
    ANCHORS_FIELD_NUMBER: _ClassVar[int]
    QUERY_FIELD_NUMBER: _ClassVar[int]
    history: _containers.RepeatedScalarFieldContainer[str]
    user_id: str
    k: int
    filter: str
    params: _struct_pb2.Struct
    candidates: IdList
    exclude: _containers.RepeatedScalarFieldContainer[str]
    exclude_history: bool
    beam: int
    exact: bool
    fields: _containers.RepeatedScalarFieldContainer[str]
    min_feed_position: str
    timeout_ms: int
    boosts: _containers.RepeatedCompositeFieldContainer[Boost]
    slots: _containers.RepeatedCompositeFieldContainer[Slot]
    caps: _containers.RepeatedCompositeFieldContainer[Cap]
    events: _containers.RepeatedCompositeFieldContainer[PastEvent]
    exclude_types: _containers.RepeatedScalarFieldContainer[str]
    goal: str
    at: _timestamp_pb2.Timestamp
    placement: str
    shelf: str
    anchors: _containers.RepeatedScalarFieldContainer[str]
    query: str
    def __init__(self, history: _Optional[_Iterable[str]] = ..., user_id: _Optional[str] = ..., k: _Optional[int] = ..., filter: _Optional[str] = ..., params: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., candidates: _Optional[_Union[IdList, _Mapping]] = ..., exclude: _Optional[_Iterable[str]] = ..., exclude_history: _Optional[bool] = ..., beam: _Optional[int] = ..., exact: _Optional[bool] = ..., fields: _Optional[_Iterable[str]] = ..., min_feed_position: _Optional[str] = ..., timeout_ms: _Optional[int] = ..., boosts: _Optional[_Iterable[_Union[Boost, _Mapping]]] = ..., slots: _Optional[_Iterable[_Union[Slot, _Mapping]]] = ..., caps: _Optional[_Iterable[_Union[Cap, _Mapping]]] = ..., events: _Optional[_Iterable[_Union[PastEvent, _Mapping]]] = ..., exclude_types: _Optional[_Iterable[str]] = ..., goal: _Optional[str] = ..., at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., placement: _Optional[str] = ..., shelf: _Optional[str] = ..., anchors: _Optional[_Iterable[str]] = ..., query: _Optional[str] = ...) -> None: ...

class PastEvent(_message.Message):
    __slots__ = ("item_id", "type", "time")
    ITEM_ID_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    item_id: str
    type: str
    time: _timestamp_pb2.Timestamp
    def __init__(self, item_id: _Optional[str] = ..., type: _Optional[str] = ..., time: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class IdList(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, ids: _Optional[_Iterable[str]] = ...) -> None: ...

class Boost(_message.Message):
    __slots__ = ("filter", "factor")
    FILTER_FIELD_NUMBER: _ClassVar[int]
    FACTOR_FIELD_NUMBER: _ClassVar[int]
    filter: str
    factor: float
    def __init__(self, filter: _Optional[str] = ..., factor: _Optional[float] = ...) -> None: ...

class Slot(_message.Message):
    __slots__ = ("filter", "positions")
    FILTER_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    filter: str
    positions: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, filter: _Optional[str] = ..., positions: _Optional[_Iterable[int]] = ...) -> None: ...

class Cap(_message.Message):
    __slots__ = ("attribute", "max")
    ATTRIBUTE_FIELD_NUMBER: _ClassVar[int]
    MAX_FIELD_NUMBER: _ClassVar[int]
    attribute: str
    max: int
    def __init__(self, attribute: _Optional[str] = ..., max: _Optional[int] = ...) -> None: ...

class RecommendResponse(_message.Message):
    __slots__ = ("items", "certified", "score_tolerance", "exhausted", "unknown_ids", "notices", "version", "feed_position", "error", "recommendation_id", "experiment", "arm")
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    CERTIFIED_FIELD_NUMBER: _ClassVar[int]
    SCORE_TOLERANCE_FIELD_NUMBER: _ClassVar[int]
    EXHAUSTED_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_IDS_FIELD_NUMBER: _ClassVar[int]
    NOTICES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FEED_POSITION_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    RECOMMENDATION_ID_FIELD_NUMBER: _ClassVar[int]
    EXPERIMENT_FIELD_NUMBER: _ClassVar[int]
    ARM_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[Item]
    certified: bool
    score_tolerance: float
    exhausted: bool
    unknown_ids: _containers.RepeatedScalarFieldContainer[str]
    notices: _containers.RepeatedScalarFieldContainer[str]
    version: int
    feed_position: str
    error: Problem
    recommendation_id: str
    experiment: str
    arm: str
    def __init__(self, items: _Optional[_Iterable[_Union[Item, _Mapping]]] = ..., certified: _Optional[bool] = ..., score_tolerance: _Optional[float] = ..., exhausted: _Optional[bool] = ..., unknown_ids: _Optional[_Iterable[str]] = ..., notices: _Optional[_Iterable[str]] = ..., version: _Optional[int] = ..., feed_position: _Optional[str] = ..., error: _Optional[_Union[Problem, _Mapping]] = ..., recommendation_id: _Optional[str] = ..., experiment: _Optional[str] = ..., arm: _Optional[str] = ...) -> None: ...

class Item(_message.Message):
    __slots__ = ("id", "score", "boost", "source", "fields", "variant_id")
    ID_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    BOOST_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    VARIANT_ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    score: float
    boost: float
    source: str
    fields: _struct_pb2.Struct
    variant_id: str
    def __init__(self, id: _Optional[str] = ..., score: _Optional[float] = ..., boost: _Optional[float] = ..., source: _Optional[str] = ..., fields: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., variant_id: _Optional[str] = ...) -> None: ...

class Problem(_message.Message):
    __slots__ = ("title", "status", "code", "detail", "field", "column")
    TITLE_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    title: str
    status: int
    code: str
    detail: str
    field: str
    column: int
    def __init__(self, title: _Optional[str] = ..., status: _Optional[int] = ..., code: _Optional[str] = ..., detail: _Optional[str] = ..., field: _Optional[str] = ..., column: _Optional[int] = ...) -> None: ...

class RecommendBatchRequest(_message.Message):
    __slots__ = ("requests",)
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[RecommendRequest]
    def __init__(self, requests: _Optional[_Iterable[_Union[RecommendRequest, _Mapping]]] = ...) -> None: ...

class RecommendBatchResponse(_message.Message):
    __slots__ = ("responses",)
    RESPONSES_FIELD_NUMBER: _ClassVar[int]
    responses: _containers.RepeatedCompositeFieldContainer[RecommendResponse]
    def __init__(self, responses: _Optional[_Iterable[_Union[RecommendResponse, _Mapping]]] = ...) -> None: ...

class ExplainRequest(_message.Message):
    __slots__ = ("history", "user_id", "k", "filter", "params", "candidates", "exclude", "exclude_history", "beam", "exact", "fields", "min_feed_position", "timeout_ms", "boosts", "slots", "caps", "events", "exclude_types", "goal", "at", "placement", "shelf", "anchors", "query", "item_id")
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    USER_ID_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    FILTER_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    CANDIDATES_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_HISTORY_FIELD_NUMBER: _ClassVar[int]
    BEAM_FIELD_NUMBER: _ClassVar[int]
    EXACT_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    MIN_FEED_POSITION_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    BOOSTS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    CAPS_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_TYPES_FIELD_NUMBER: _ClassVar[int]
    GOAL_FIELD_NUMBER: _ClassVar[int]
    AT_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    SHELF_FIELD_NUMBER: _ClassVar[int]
    ANCHORS_FIELD_NUMBER: _ClassVar[int]
    QUERY_FIELD_NUMBER: _ClassVar[int]
    ITEM_ID_FIELD_NUMBER: _ClassVar[int]
    history: _containers.RepeatedScalarFieldContainer[str]
    user_id: str
    k: int
    filter: str
    params: _struct_pb2.Struct
    candidates: IdList
    exclude: _containers.RepeatedScalarFieldContainer[str]
    exclude_history: bool
    beam: int
    exact: bool
    fields: _containers.RepeatedScalarFieldContainer[str]
    min_feed_position: str
    timeout_ms: int
    boosts: _containers.RepeatedCompositeFieldContainer[Boost]
    slots: _containers.RepeatedCompositeFieldContainer[Slot]
    caps: _containers.RepeatedCompositeFieldContainer[Cap]
    events: _containers.RepeatedCompositeFieldContainer[PastEvent]
    exclude_types: _containers.RepeatedScalarFieldContainer[str]
    goal: str
    at: _timestamp_pb2.Timestamp
    placement: str
    shelf: str
    anchors: _containers.RepeatedScalarFieldContainer[str]
    query: str
    item_id: str
    def __init__(self, history: _Optional[_Iterable[str]] = ..., user_id: _Optional[str] = ..., k: _Optional[int] = ..., filter: _Optional[str] = ..., params: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., candidates: _Optional[_Union[IdList, _Mapping]] = ..., exclude: _Optional[_Iterable[str]] = ..., exclude_history: _Optional[bool] = ..., beam: _Optional[int] = ..., exact: _Optional[bool] = ..., fields: _Optional[_Iterable[str]] = ..., min_feed_position: _Optional[str] = ..., timeout_ms: _Optional[int] = ..., boosts: _Optional[_Iterable[_Union[Boost, _Mapping]]] = ..., slots: _Optional[_Iterable[_Union[Slot, _Mapping]]] = ..., caps: _Optional[_Iterable[_Union[Cap, _Mapping]]] = ..., events: _Optional[_Iterable[_Union[PastEvent, _Mapping]]] = ..., exclude_types: _Optional[_Iterable[str]] = ..., goal: _Optional[str] = ..., at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., placement: _Optional[str] = ..., shelf: _Optional[str] = ..., anchors: _Optional[_Iterable[str]] = ..., query: _Optional[str] = ..., item_id: _Optional[str] = ...) -> None: ...

class ExplainResponse(_message.Message):
    __slots__ = ("item_id", "eligible", "reasons", "score", "sid", "level_scores", "boost", "version", "feed_position", "variant_id", "plan")
    ITEM_ID_FIELD_NUMBER: _ClassVar[int]
    ELIGIBLE_FIELD_NUMBER: _ClassVar[int]
    REASONS_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    SID_FIELD_NUMBER: _ClassVar[int]
    LEVEL_SCORES_FIELD_NUMBER: _ClassVar[int]
    BOOST_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FEED_POSITION_FIELD_NUMBER: _ClassVar[int]
    VARIANT_ID_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    item_id: str
    eligible: bool
    reasons: _containers.RepeatedScalarFieldContainer[str]
    score: float
    sid: _containers.RepeatedScalarFieldContainer[int]
    level_scores: _struct_pb2.ListValue
    boost: float
    version: int
    feed_position: str
    variant_id: str
    plan: str
    def __init__(self, item_id: _Optional[str] = ..., eligible: _Optional[bool] = ..., reasons: _Optional[_Iterable[str]] = ..., score: _Optional[float] = ..., sid: _Optional[_Iterable[int]] = ..., level_scores: _Optional[_Union[_struct_pb2.ListValue, _Mapping]] = ..., boost: _Optional[float] = ..., version: _Optional[int] = ..., feed_position: _Optional[str] = ..., variant_id: _Optional[str] = ..., plan: _Optional[str] = ...) -> None: ...

class ListItemsRequest(_message.Message):
    __slots__ = ("q", "filter", "cursor", "limit")
    Q_FIELD_NUMBER: _ClassVar[int]
    FILTER_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    q: str
    filter: str
    cursor: str
    limit: int
    def __init__(self, q: _Optional[str] = ..., filter: _Optional[str] = ..., cursor: _Optional[str] = ..., limit: _Optional[int] = ...) -> None: ...

class ListItemsResponse(_message.Message):
    __slots__ = ("items", "next_cursor")
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    NEXT_CURSOR_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[GetItemResponse]
    next_cursor: str
    def __init__(self, items: _Optional[_Iterable[_Union[GetItemResponse, _Mapping]]] = ..., next_cursor: _Optional[str] = ...) -> None: ...

class GetItemRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class GetItemResponse(_message.Message):
    __slots__ = ("id", "available", "state", "fields", "parent")
    ID_FIELD_NUMBER: _ClassVar[int]
    AVAILABLE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    id: str
    available: bool
    state: str
    fields: _struct_pb2.Struct
    parent: str
    def __init__(self, id: _Optional[str] = ..., available: _Optional[bool] = ..., state: _Optional[str] = ..., fields: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., parent: _Optional[str] = ...) -> None: ...

class WriteItemsRequest(_message.Message):
    __slots__ = ("items",)
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[_struct_pb2.Struct]
    def __init__(self, items: _Optional[_Iterable[_Union[_struct_pb2.Struct, _Mapping]]] = ...) -> None: ...

class WriteItemsResponse(_message.Message):
    __slots__ = ("feed_position", "superseded", "unknown_ids")
    FEED_POSITION_FIELD_NUMBER: _ClassVar[int]
    SUPERSEDED_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_IDS_FIELD_NUMBER: _ClassVar[int]
    feed_position: str
    superseded: _containers.RepeatedScalarFieldContainer[str]
    unknown_ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, feed_position: _Optional[str] = ..., superseded: _Optional[_Iterable[str]] = ..., unknown_ids: _Optional[_Iterable[str]] = ...) -> None: ...

class ExportItemsRequest(_message.Message):
    __slots__ = ("version",)
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: int
    def __init__(self, version: _Optional[int] = ...) -> None: ...

class ExportItemsResponse(_message.Message):
    __slots__ = ("parquet",)
    PARQUET_FIELD_NUMBER: _ClassVar[int]
    parquet: bytes
    def __init__(self, parquet: _Optional[bytes] = ...) -> None: ...

class GetSchemaRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetSchemaResponse(_message.Message):
    __slots__ = ("attributes", "stock")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    STOCK_FIELD_NUMBER: _ClassVar[int]
    attributes: _containers.ScalarMap[str, str]
    stock: str
    def __init__(self, attributes: _Optional[_Mapping[str, str]] = ..., stock: _Optional[str] = ...) -> None: ...

class ChangeSchemaRequest(_message.Message):
    __slots__ = ("attributes", "retype", "stock")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    RETYPE_FIELD_NUMBER: _ClassVar[int]
    STOCK_FIELD_NUMBER: _ClassVar[int]
    attributes: _containers.ScalarMap[str, str]
    retype: bool
    stock: str
    def __init__(self, attributes: _Optional[_Mapping[str, str]] = ..., retype: _Optional[bool] = ..., stock: _Optional[str] = ...) -> None: ...

class ChangeSchemaResponse(_message.Message):
    __slots__ = ("feed_position",)
    FEED_POSITION_FIELD_NUMBER: _ClassVar[int]
    feed_position: str
    def __init__(self, feed_position: _Optional[str] = ...) -> None: ...

class CloseGapRequest(_message.Message):
    __slots__ = ("since",)
    SINCE_FIELD_NUMBER: _ClassVar[int]
    since: str
    def __init__(self, since: _Optional[str] = ...) -> None: ...

class CloseGapResponse(_message.Message):
    __slots__ = ("feed_position",)
    FEED_POSITION_FIELD_NUMBER: _ClassVar[int]
    feed_position: str
    def __init__(self, feed_position: _Optional[str] = ...) -> None: ...

class AddEventsRequest(_message.Message):
    __slots__ = ("events",)
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    events: _containers.RepeatedCompositeFieldContainer[Event]
    def __init__(self, events: _Optional[_Iterable[_Union[Event, _Mapping]]] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("user_id", "item_id", "time", "event_id", "type", "value", "quantity", "recommendation_id")
    USER_ID_FIELD_NUMBER: _ClassVar[int]
    ITEM_ID_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    EVENT_ID_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    QUANTITY_FIELD_NUMBER: _ClassVar[int]
    RECOMMENDATION_ID_FIELD_NUMBER: _ClassVar[int]
    user_id: str
    item_id: str
    time: _timestamp_pb2.Timestamp
    event_id: str
    type: str
    value: float
    quantity: float
    recommendation_id: str
    def __init__(self, user_id: _Optional[str] = ..., item_id: _Optional[str] = ..., time: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., event_id: _Optional[str] = ..., type: _Optional[str] = ..., value: _Optional[float] = ..., quantity: _Optional[float] = ..., recommendation_id: _Optional[str] = ...) -> None: ...

class AddEventsResponse(_message.Message):
    __slots__ = ("accepted",)
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    accepted: int
    def __init__(self, accepted: _Optional[int] = ...) -> None: ...

class EraseUserRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class EraseUserResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListUsersRequest(_message.Message):
    __slots__ = ("cursor", "limit")
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    cursor: str
    limit: int
    def __init__(self, cursor: _Optional[str] = ..., limit: _Optional[int] = ...) -> None: ...

class ListUsersResponse(_message.Message):
    __slots__ = ("users", "next_cursor")
    USERS_FIELD_NUMBER: _ClassVar[int]
    NEXT_CURSOR_FIELD_NUMBER: _ClassVar[int]
    users: _containers.RepeatedScalarFieldContainer[str]
    next_cursor: str
    def __init__(self, users: _Optional[_Iterable[str]] = ..., next_cursor: _Optional[str] = ...) -> None: ...

class GetUserRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class GetUserResponse(_message.Message):
    __slots__ = ("events",)
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    events: _containers.RepeatedCompositeFieldContainer[KeptEvent]
    def __init__(self, events: _Optional[_Iterable[_Union[KeptEvent, _Mapping]]] = ...) -> None: ...

class KeptEvent(_message.Message):
    __slots__ = ("item_id", "time", "type", "value", "quantity")
    ITEM_ID_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    QUANTITY_FIELD_NUMBER: _ClassVar[int]
    item_id: str
    time: str
    type: str
    value: float
    quantity: float
    def __init__(self, item_id: _Optional[str] = ..., time: _Optional[str] = ..., type: _Optional[str] = ..., value: _Optional[float] = ..., quantity: _Optional[float] = ...) -> None: ...

class MergeUserRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    FROM_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ..., **kwargs) -> None: ...

class MergeUserResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ExportEventsRequest(_message.Message):
    __slots__ = ("since", "user")
    SINCE_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    since: _timestamp_pb2.Timestamp
    user: str
    def __init__(self, since: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., user: _Optional[str] = ...) -> None: ...

class ExportEventsResponse(_message.Message):
    __slots__ = ("parquet",)
    PARQUET_FIELD_NUMBER: _ClassVar[int]
    parquet: bytes
    def __init__(self, parquet: _Optional[bytes] = ...) -> None: ...

class GetReportRequest(_message.Message):
    __slots__ = ("days",)
    DAYS_FIELD_NUMBER: _ClassVar[int]
    days: int
    def __init__(self, days: _Optional[int] = ...) -> None: ...

class GetReportResponse(_message.Message):
    __slots__ = ("rows", "window_days")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    WINDOW_DAYS_FIELD_NUMBER: _ClassVar[int]
    rows: _containers.RepeatedCompositeFieldContainer[ReportRow]
    window_days: int
    def __init__(self, rows: _Optional[_Iterable[_Union[ReportRow, _Mapping]]] = ..., window_days: _Optional[int] = ...) -> None: ...

class ReportRow(_message.Message):
    __slots__ = ("day", "shelf", "placement", "pages", "clicks", "purchases", "value")
    DAY_FIELD_NUMBER: _ClassVar[int]
    SHELF_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    CLICKS_FIELD_NUMBER: _ClassVar[int]
    PURCHASES_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    day: str
    shelf: str
    placement: str
    pages: int
    clicks: int
    purchases: int
    value: float
    def __init__(self, day: _Optional[str] = ..., shelf: _Optional[str] = ..., placement: _Optional[str] = ..., pages: _Optional[int] = ..., clicks: _Optional[int] = ..., purchases: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...

class StartExperimentRequest(_message.Message):
    __slots__ = ("name", "placement", "arms")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    ARMS_FIELD_NUMBER: _ClassVar[int]
    name: str
    placement: str
    arms: _containers.RepeatedCompositeFieldContainer[Arm]
    def __init__(self, name: _Optional[str] = ..., placement: _Optional[str] = ..., arms: _Optional[_Iterable[_Union[Arm, _Mapping]]] = ...) -> None: ...

class Arm(_message.Message):
    __slots__ = ("name", "weight", "model", "boosts", "slots", "caps", "goal", "shelf")
    NAME_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    BOOSTS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    CAPS_FIELD_NUMBER: _ClassVar[int]
    GOAL_FIELD_NUMBER: _ClassVar[int]
    SHELF_FIELD_NUMBER: _ClassVar[int]
    name: str
    weight: float
    model: str
    boosts: _containers.RepeatedCompositeFieldContainer[Boost]
    slots: _containers.RepeatedCompositeFieldContainer[Slot]
    caps: _containers.RepeatedCompositeFieldContainer[Cap]
    goal: str
    shelf: str
    def __init__(self, name: _Optional[str] = ..., weight: _Optional[float] = ..., model: _Optional[str] = ..., boosts: _Optional[_Iterable[_Union[Boost, _Mapping]]] = ..., slots: _Optional[_Iterable[_Union[Slot, _Mapping]]] = ..., caps: _Optional[_Iterable[_Union[Cap, _Mapping]]] = ..., goal: _Optional[str] = ..., shelf: _Optional[str] = ...) -> None: ...

class StartExperimentResponse(_message.Message):
    __slots__ = ("name", "placement", "arms", "started", "stopped", "promoted")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    ARMS_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    STOPPED_FIELD_NUMBER: _ClassVar[int]
    PROMOTED_FIELD_NUMBER: _ClassVar[int]
    name: str
    placement: str
    arms: _containers.RepeatedCompositeFieldContainer[Arm]
    started: str
    stopped: str
    promoted: str
    def __init__(self, name: _Optional[str] = ..., placement: _Optional[str] = ..., arms: _Optional[_Iterable[_Union[Arm, _Mapping]]] = ..., started: _Optional[str] = ..., stopped: _Optional[str] = ..., promoted: _Optional[str] = ...) -> None: ...

class ListExperimentsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListExperimentsResponse(_message.Message):
    __slots__ = ("experiments",)
    EXPERIMENTS_FIELD_NUMBER: _ClassVar[int]
    experiments: _containers.RepeatedCompositeFieldContainer[Experiment]
    def __init__(self, experiments: _Optional[_Iterable[_Union[Experiment, _Mapping]]] = ...) -> None: ...

class Experiment(_message.Message):
    __slots__ = ("name", "placement", "arms", "started", "stopped", "promoted")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    ARMS_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    STOPPED_FIELD_NUMBER: _ClassVar[int]
    PROMOTED_FIELD_NUMBER: _ClassVar[int]
    name: str
    placement: str
    arms: _containers.RepeatedCompositeFieldContainer[Arm]
    started: str
    stopped: str
    promoted: str
    def __init__(self, name: _Optional[str] = ..., placement: _Optional[str] = ..., arms: _Optional[_Iterable[_Union[Arm, _Mapping]]] = ..., started: _Optional[str] = ..., stopped: _Optional[str] = ..., promoted: _Optional[str] = ...) -> None: ...

class GetExperimentRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class GetExperimentResponse(_message.Message):
    __slots__ = ("name", "placement", "started", "stopped", "promoted", "arms", "balanced", "winner", "verdict", "looks")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    STOPPED_FIELD_NUMBER: _ClassVar[int]
    PROMOTED_FIELD_NUMBER: _ClassVar[int]
    ARMS_FIELD_NUMBER: _ClassVar[int]
    BALANCED_FIELD_NUMBER: _ClassVar[int]
    WINNER_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    LOOKS_FIELD_NUMBER: _ClassVar[int]
    name: str
    placement: str
    started: str
    stopped: str
    promoted: str
    arms: _containers.RepeatedCompositeFieldContainer[ArmResult]
    balanced: bool
    winner: str
    verdict: str
    looks: _containers.RepeatedCompositeFieldContainer[Look]
    def __init__(self, name: _Optional[str] = ..., placement: _Optional[str] = ..., started: _Optional[str] = ..., stopped: _Optional[str] = ..., promoted: _Optional[str] = ..., arms: _Optional[_Iterable[_Union[ArmResult, _Mapping]]] = ..., balanced: _Optional[bool] = ..., winner: _Optional[str] = ..., verdict: _Optional[str] = ..., looks: _Optional[_Iterable[_Union[Look, _Mapping]]] = ...) -> None: ...

class ArmResult(_message.Message):
    __slots__ = ("name", "weight", "model", "users", "pages", "clicks", "purchases", "value", "lift")
    NAME_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    USERS_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    CLICKS_FIELD_NUMBER: _ClassVar[int]
    PURCHASES_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    LIFT_FIELD_NUMBER: _ClassVar[int]
    name: str
    weight: float
    model: str
    users: int
    pages: int
    clicks: int
    purchases: int
    value: float
    lift: Lift
    def __init__(self, name: _Optional[str] = ..., weight: _Optional[float] = ..., model: _Optional[str] = ..., users: _Optional[int] = ..., pages: _Optional[int] = ..., clicks: _Optional[int] = ..., purchases: _Optional[int] = ..., value: _Optional[float] = ..., lift: _Optional[_Union[Lift, _Mapping]] = ...) -> None: ...

class Lift(_message.Message):
    __slots__ = ("clicks", "purchases", "value")
    CLICKS_FIELD_NUMBER: _ClassVar[int]
    PURCHASES_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    clicks: Interval
    purchases: Interval
    value: Interval
    def __init__(self, clicks: _Optional[_Union[Interval, _Mapping]] = ..., purchases: _Optional[_Union[Interval, _Mapping]] = ..., value: _Optional[_Union[Interval, _Mapping]] = ...) -> None: ...

class Interval(_message.Message):
    __slots__ = ("estimate", "low", "high")
    ESTIMATE_FIELD_NUMBER: _ClassVar[int]
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    estimate: float
    low: float
    high: float
    def __init__(self, estimate: _Optional[float] = ..., low: _Optional[float] = ..., high: _Optional[float] = ...) -> None: ...

class Look(_message.Message):
    __slots__ = ("time", "arm", "lift")
    TIME_FIELD_NUMBER: _ClassVar[int]
    ARM_FIELD_NUMBER: _ClassVar[int]
    LIFT_FIELD_NUMBER: _ClassVar[int]
    time: str
    arm: str
    lift: Lift
    def __init__(self, time: _Optional[str] = ..., arm: _Optional[str] = ..., lift: _Optional[_Union[Lift, _Mapping]] = ...) -> None: ...

class StopExperimentRequest(_message.Message):
    __slots__ = ("name", "promote")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PROMOTE_FIELD_NUMBER: _ClassVar[int]
    name: str
    promote: str
    def __init__(self, name: _Optional[str] = ..., promote: _Optional[str] = ...) -> None: ...

class StopExperimentResponse(_message.Message):
    __slots__ = ("name", "placement", "arms", "started", "stopped", "promoted")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    ARMS_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    STOPPED_FIELD_NUMBER: _ClassVar[int]
    PROMOTED_FIELD_NUMBER: _ClassVar[int]
    name: str
    placement: str
    arms: _containers.RepeatedCompositeFieldContainer[Arm]
    started: str
    stopped: str
    promoted: str
    def __init__(self, name: _Optional[str] = ..., placement: _Optional[str] = ..., arms: _Optional[_Iterable[_Union[Arm, _Mapping]]] = ..., started: _Optional[str] = ..., stopped: _Optional[str] = ..., promoted: _Optional[str] = ...) -> None: ...

class ListVersionsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListVersionsResponse(_message.Message):
    __slots__ = ("versions", "data_dir")
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    DATA_DIR_FIELD_NUMBER: _ClassVar[int]
    versions: _containers.RepeatedCompositeFieldContainer[Version]
    data_dir: str
    def __init__(self, versions: _Optional[_Iterable[_Union[Version, _Mapping]]] = ..., data_dir: _Optional[str] = ...) -> None: ...

class Version(_message.Message):
    __slots__ = ("number", "active", "model", "created", "reason", "items", "indexed", "unplaced", "feed_position", "feed_gap", "can_roll_back")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ACTIVE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    INDEXED_FIELD_NUMBER: _ClassVar[int]
    UNPLACED_FIELD_NUMBER: _ClassVar[int]
    FEED_POSITION_FIELD_NUMBER: _ClassVar[int]
    FEED_GAP_FIELD_NUMBER: _ClassVar[int]
    CAN_ROLL_BACK_FIELD_NUMBER: _ClassVar[int]
    number: int
    active: bool
    model: str
    created: str
    reason: str
    items: int
    indexed: int
    unplaced: int
    feed_position: str
    feed_gap: bool
    can_roll_back: bool
    def __init__(self, number: _Optional[int] = ..., active: _Optional[bool] = ..., model: _Optional[str] = ..., created: _Optional[str] = ..., reason: _Optional[str] = ..., items: _Optional[int] = ..., indexed: _Optional[int] = ..., unplaced: _Optional[int] = ..., feed_position: _Optional[str] = ..., feed_gap: _Optional[bool] = ..., can_roll_back: _Optional[bool] = ...) -> None: ...

class PublishModelRequest(_message.Message):
    __slots__ = ("model", "force")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    model: str
    force: bool
    def __init__(self, model: _Optional[str] = ..., force: _Optional[bool] = ...) -> None: ...

class PublishModelResponse(_message.Message):
    __slots__ = ("version",)
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: Version
    def __init__(self, version: _Optional[_Union[Version, _Mapping]] = ...) -> None: ...

class ActivateVersionRequest(_message.Message):
    __slots__ = ("number", "force")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    number: int
    force: bool
    def __init__(self, number: _Optional[int] = ..., force: _Optional[bool] = ...) -> None: ...

class ActivateVersionResponse(_message.Message):
    __slots__ = ("version",)
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: Version
    def __init__(self, version: _Optional[_Union[Version, _Mapping]] = ...) -> None: ...

class RollBackRequest(_message.Message):
    __slots__ = ("force",)
    FORCE_FIELD_NUMBER: _ClassVar[int]
    force: bool
    def __init__(self, force: _Optional[bool] = ...) -> None: ...

class RollBackResponse(_message.Message):
    __slots__ = ("version",)
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: Version
    def __init__(self, version: _Optional[_Union[Version, _Mapping]] = ...) -> None: ...

class GetStatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetStatusResponse(_message.Message):
    __slots__ = ("ready", "version", "active_version", "model", "feed_position", "feed_lag_seconds", "feed_connected", "feed_gap", "items", "indexed", "newcomers", "pending", "unplaced", "rejected_entries", "recent_rejections", "refused_version", "warnings", "queue_depth", "latency_ms", "scopes")
    READY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ACTIVE_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    FEED_POSITION_FIELD_NUMBER: _ClassVar[int]
    FEED_LAG_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FEED_CONNECTED_FIELD_NUMBER: _ClassVar[int]
    FEED_GAP_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    INDEXED_FIELD_NUMBER: _ClassVar[int]
    NEWCOMERS_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    UNPLACED_FIELD_NUMBER: _ClassVar[int]
    REJECTED_ENTRIES_FIELD_NUMBER: _ClassVar[int]
    RECENT_REJECTIONS_FIELD_NUMBER: _ClassVar[int]
    REFUSED_VERSION_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_DEPTH_FIELD_NUMBER: _ClassVar[int]
    LATENCY_MS_FIELD_NUMBER: _ClassVar[int]
    SCOPES_FIELD_NUMBER: _ClassVar[int]
    ready: bool
    version: int
    active_version: int
    model: str
    feed_position: str
    feed_lag_seconds: float
    feed_connected: bool
    feed_gap: bool
    items: int
    indexed: int
    newcomers: int
    pending: int
    unplaced: int
    rejected_entries: int
    recent_rejections: _containers.RepeatedCompositeFieldContainer[Rejection]
    refused_version: str
    warnings: _containers.RepeatedScalarFieldContainer[str]
    queue_depth: int
    latency_ms: Latency
    scopes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, ready: _Optional[bool] = ..., version: _Optional[int] = ..., active_version: _Optional[int] = ..., model: _Optional[str] = ..., feed_position: _Optional[str] = ..., feed_lag_seconds: _Optional[float] = ..., feed_connected: _Optional[bool] = ..., feed_gap: _Optional[bool] = ..., items: _Optional[int] = ..., indexed: _Optional[int] = ..., newcomers: _Optional[int] = ..., pending: _Optional[int] = ..., unplaced: _Optional[int] = ..., rejected_entries: _Optional[int] = ..., recent_rejections: _Optional[_Iterable[_Union[Rejection, _Mapping]]] = ..., refused_version: _Optional[str] = ..., warnings: _Optional[_Iterable[str]] = ..., queue_depth: _Optional[int] = ..., latency_ms: _Optional[_Union[Latency, _Mapping]] = ..., scopes: _Optional[_Iterable[str]] = ...) -> None: ...

class Rejection(_message.Message):
    __slots__ = ("position", "item_id", "problem")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    ITEM_ID_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    position: str
    item_id: str
    problem: str
    def __init__(self, position: _Optional[str] = ..., item_id: _Optional[str] = ..., problem: _Optional[str] = ...) -> None: ...

class Latency(_message.Message):
    __slots__ = ("p50", "p99")
    P50_FIELD_NUMBER: _ClassVar[int]
    P99_FIELD_NUMBER: _ClassVar[int]
    p50: float
    p99: float
    def __init__(self, p50: _Optional[float] = ..., p99: _Optional[float] = ...) -> None: ...
