from stepwatch.wire.v1 import debug_pb2 as _debug_pb2
from stepwatch.wire.v1 import tfdbg_pb2 as _tfdbg_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class WatchRequest(_message.Message):
    __slots__ = ("job", "run", "worker", "pattern", "set_state", "hold_seconds", "release", "override")
    JOB_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    PATTERN_FIELD_NUMBER: _ClassVar[int]
    SET_STATE_FIELD_NUMBER: _ClassVar[int]
    HOLD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    OVERRIDE_FIELD_NUMBER: _ClassVar[int]
    job: str
    run: str
    worker: str
    pattern: str
    set_state: _tfdbg_pb2.EventReply.DebugOpStateChange.State
    hold_seconds: float
    release: bool
    override: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, job: _Optional[str] = ..., run: _Optional[str] = ..., worker: _Optional[str] = ..., pattern: _Optional[str] = ..., set_state: _Optional[_Union[_tfdbg_pb2.EventReply.DebugOpStateChange.State, str]] = ..., hold_seconds: _Optional[float] = ..., release: bool = ..., override: _Optional[_Iterable[float]] = ...) -> None: ...

class WatchList(_message.Message):
    __slots__ = ("watches",)
    WATCHES_FIELD_NUMBER: _ClassVar[int]
    watches: _containers.RepeatedCompositeFieldContainer[Watch]
    def __init__(self, watches: _Optional[_Iterable[_Union[Watch, _Mapping]]] = ...) -> None: ...

class Watch(_message.Message):
    __slots__ = ("job", "run", "worker", "key", "state", "held")
    JOB_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    job: str
    run: str
    worker: str
    key: str
    state: _tfdbg_pb2.EventReply.DebugOpStateChange.State
    held: _debug_pb2.WatchedTensor
    def __init__(self, job: _Optional[str] = ..., run: _Optional[str] = ..., worker: _Optional[str] = ..., key: _Optional[str] = ..., state: _Optional[_Union[_tfdbg_pb2.EventReply.DebugOpStateChange.State, str]] = ..., held: _Optional[_Union[_debug_pb2.WatchedTensor, _Mapping]] = ...) -> None: ...
