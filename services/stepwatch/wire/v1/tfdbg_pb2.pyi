from stepwatch.wire.v1 import payload_pb2 as _payload_pb2
from stepwatch.wire.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Stamp(_message.Message):
    __slots__ = ("job", "run", "worker", "step")
    JOB_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    job: str
    run: str
    worker: str
    step: _payload_pb2.Step
    def __init__(self, job: _Optional[str] = ..., run: _Optional[str] = ..., worker: _Optional[str] = ..., step: _Optional[_Union[_payload_pb2.Step, _Mapping]] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("wall_time", "graph_def", "summary", "log_message", "stamp")
    WALL_TIME_FIELD_NUMBER: _ClassVar[int]
    GRAPH_DEF_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    LOG_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    wall_time: float
    graph_def: bytes
    summary: Summary
    log_message: LogMessage
    stamp: Stamp
    def __init__(self, wall_time: _Optional[float] = ..., graph_def: _Optional[bytes] = ..., summary: _Optional[_Union[Summary, _Mapping]] = ..., log_message: _Optional[_Union[LogMessage, _Mapping]] = ..., stamp: _Optional[_Union[Stamp, _Mapping]] = ...) -> None: ...

class LogMessage(_message.Message):
    __slots__ = ("message",)
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    message: str
    def __init__(self, message: _Optional[str] = ...) -> None: ...

class Summary(_message.Message):
    __slots__ = ("value",)
    class Value(_message.Message):
        __slots__ = ("node_name", "tensor", "metadata")
        NODE_NAME_FIELD_NUMBER: _ClassVar[int]
        TENSOR_FIELD_NUMBER: _ClassVar[int]
        METADATA_FIELD_NUMBER: _ClassVar[int]
        node_name: str
        tensor: _tensor_pb2.TensorProto
        metadata: SummaryMetadata
        def __init__(self, node_name: _Optional[str] = ..., tensor: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., metadata: _Optional[_Union[SummaryMetadata, _Mapping]] = ...) -> None: ...
    VALUE_FIELD_NUMBER: _ClassVar[int]
    value: _containers.RepeatedCompositeFieldContainer[Summary.Value]
    def __init__(self, value: _Optional[_Iterable[_Union[Summary.Value, _Mapping]]] = ...) -> None: ...

class SummaryMetadata(_message.Message):
    __slots__ = ("plugin_data",)
    class PluginData(_message.Message):
        __slots__ = ("content",)
        CONTENT_FIELD_NUMBER: _ClassVar[int]
        content: bytes
        def __init__(self, content: _Optional[bytes] = ...) -> None: ...
    PLUGIN_DATA_FIELD_NUMBER: _ClassVar[int]
    plugin_data: SummaryMetadata.PluginData
    def __init__(self, plugin_data: _Optional[_Union[SummaryMetadata.PluginData, _Mapping]] = ...) -> None: ...

class DebuggerEventMetadata(_message.Message):
    __slots__ = ("device", "output_slot", "num_chunks", "chunk_index")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_SLOT_FIELD_NUMBER: _ClassVar[int]
    NUM_CHUNKS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_INDEX_FIELD_NUMBER: _ClassVar[int]
    device: str
    output_slot: int
    num_chunks: int
    chunk_index: int
    def __init__(self, device: _Optional[str] = ..., output_slot: _Optional[int] = ..., num_chunks: _Optional[int] = ..., chunk_index: _Optional[int] = ...) -> None: ...

class EventReply(_message.Message):
    __slots__ = ("debug_op_state_changes", "tensor")
    class DebugOpStateChange(_message.Message):
        __slots__ = ("state", "node_name", "output_slot", "debug_op")
        class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
            __slots__ = ()
            STATE_UNSPECIFIED: _ClassVar[EventReply.DebugOpStateChange.State]
            DISABLED: _ClassVar[EventReply.DebugOpStateChange.State]
            READ_ONLY: _ClassVar[EventReply.DebugOpStateChange.State]
            READ_WRITE: _ClassVar[EventReply.DebugOpStateChange.State]
        STATE_UNSPECIFIED: EventReply.DebugOpStateChange.State
        DISABLED: EventReply.DebugOpStateChange.State
        READ_ONLY: EventReply.DebugOpStateChange.State
        READ_WRITE: EventReply.DebugOpStateChange.State
        STATE_FIELD_NUMBER: _ClassVar[int]
        NODE_NAME_FIELD_NUMBER: _ClassVar[int]
        OUTPUT_SLOT_FIELD_NUMBER: _ClassVar[int]
        DEBUG_OP_FIELD_NUMBER: _ClassVar[int]
        state: EventReply.DebugOpStateChange.State
        node_name: str
        output_slot: int
        debug_op: str
        def __init__(self, state: _Optional[_Union[EventReply.DebugOpStateChange.State, str]] = ..., node_name: _Optional[str] = ..., output_slot: _Optional[int] = ..., debug_op: _Optional[str] = ...) -> None: ...
    DEBUG_OP_STATE_CHANGES_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    debug_op_state_changes: _containers.RepeatedCompositeFieldContainer[EventReply.DebugOpStateChange]
    tensor: _tensor_pb2.TensorProto
    def __init__(self, debug_op_state_changes: _Optional[_Iterable[_Union[EventReply.DebugOpStateChange, _Mapping]]] = ..., tensor: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ...) -> None: ...

class GraphDef(_message.Message):
    __slots__ = ("node",)
    NODE_FIELD_NUMBER: _ClassVar[int]
    node: _containers.RepeatedCompositeFieldContainer[NodeDef]
    def __init__(self, node: _Optional[_Iterable[_Union[NodeDef, _Mapping]]] = ...) -> None: ...

class NodeDef(_message.Message):
    __slots__ = ("name", "op", "input", "attr")
    class AttrEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: AttrValue
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[AttrValue, _Mapping]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    INPUT_FIELD_NUMBER: _ClassVar[int]
    ATTR_FIELD_NUMBER: _ClassVar[int]
    name: str
    op: str
    input: _containers.RepeatedScalarFieldContainer[str]
    attr: _containers.MessageMap[str, AttrValue]
    def __init__(self, name: _Optional[str] = ..., op: _Optional[str] = ..., input: _Optional[_Iterable[str]] = ..., attr: _Optional[_Mapping[str, AttrValue]] = ...) -> None: ...

class AttrValue(_message.Message):
    __slots__ = ("s", "b")
    S_FIELD_NUMBER: _ClassVar[int]
    B_FIELD_NUMBER: _ClassVar[int]
    s: bytes
    b: bool
    def __init__(self, s: _Optional[bytes] = ..., b: bool = ...) -> None: ...

class CallTraceback(_message.Message):
    __slots__ = ("call_type", "call_key", "origin_stack", "origin_id_to_string", "graph_traceback", "graph_version", "stamp")
    class CallType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNSPECIFIED: _ClassVar[CallTraceback.CallType]
        GRAPH_EXECUTION: _ClassVar[CallTraceback.CallType]
        EAGER_EXECUTION: _ClassVar[CallTraceback.CallType]
    UNSPECIFIED: CallTraceback.CallType
    GRAPH_EXECUTION: CallTraceback.CallType
    EAGER_EXECUTION: CallTraceback.CallType
    class OriginIdToStringEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    CALL_TYPE_FIELD_NUMBER: _ClassVar[int]
    CALL_KEY_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_STACK_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_ID_TO_STRING_FIELD_NUMBER: _ClassVar[int]
    GRAPH_TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    GRAPH_VERSION_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    call_type: CallTraceback.CallType
    call_key: str
    origin_stack: CodeDef
    origin_id_to_string: _containers.ScalarMap[int, str]
    graph_traceback: OpLogProto
    graph_version: int
    stamp: Stamp
    def __init__(self, call_type: _Optional[_Union[CallTraceback.CallType, str]] = ..., call_key: _Optional[str] = ..., origin_stack: _Optional[_Union[CodeDef, _Mapping]] = ..., origin_id_to_string: _Optional[_Mapping[int, str]] = ..., graph_traceback: _Optional[_Union[OpLogProto, _Mapping]] = ..., graph_version: _Optional[int] = ..., stamp: _Optional[_Union[Stamp, _Mapping]] = ...) -> None: ...

class CodeDef(_message.Message):
    __slots__ = ("traces",)
    class Trace(_message.Message):
        __slots__ = ("lineno", "file_id", "function_id", "line_id")
        LINENO_FIELD_NUMBER: _ClassVar[int]
        FILE_ID_FIELD_NUMBER: _ClassVar[int]
        FUNCTION_ID_FIELD_NUMBER: _ClassVar[int]
        LINE_ID_FIELD_NUMBER: _ClassVar[int]
        lineno: int
        file_id: int
        function_id: int
        line_id: int
        def __init__(self, lineno: _Optional[int] = ..., file_id: _Optional[int] = ..., function_id: _Optional[int] = ..., line_id: _Optional[int] = ...) -> None: ...
    TRACES_FIELD_NUMBER: _ClassVar[int]
    traces: _containers.RepeatedCompositeFieldContainer[CodeDef.Trace]
    def __init__(self, traces: _Optional[_Iterable[_Union[CodeDef.Trace, _Mapping]]] = ...) -> None: ...

class OpLogProto(_message.Message):
    __slots__ = ("log_entries", "id_to_string")
    class IdToStringEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    LOG_ENTRIES_FIELD_NUMBER: _ClassVar[int]
    ID_TO_STRING_FIELD_NUMBER: _ClassVar[int]
    log_entries: _containers.RepeatedCompositeFieldContainer[OpLogEntry]
    id_to_string: _containers.ScalarMap[int, str]
    def __init__(self, log_entries: _Optional[_Iterable[_Union[OpLogEntry, _Mapping]]] = ..., id_to_string: _Optional[_Mapping[int, str]] = ...) -> None: ...

class OpLogEntry(_message.Message):
    __slots__ = ("name", "code_def")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CODE_DEF_FIELD_NUMBER: _ClassVar[int]
    name: str
    code_def: CodeDef
    def __init__(self, name: _Optional[str] = ..., code_def: _Optional[_Union[CodeDef, _Mapping]] = ...) -> None: ...

class DebuggedSourceFiles(_message.Message):
    __slots__ = ("source_files", "stamp")
    SOURCE_FILES_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    source_files: _containers.RepeatedCompositeFieldContainer[DebuggedSourceFile]
    stamp: Stamp
    def __init__(self, source_files: _Optional[_Iterable[_Union[DebuggedSourceFile, _Mapping]]] = ..., stamp: _Optional[_Union[Stamp, _Mapping]] = ...) -> None: ...

class DebuggedSourceFile(_message.Message):
    __slots__ = ("host", "file_path", "last_modified", "bytes", "lines")
    HOST_FIELD_NUMBER: _ClassVar[int]
    FILE_PATH_FIELD_NUMBER: _ClassVar[int]
    LAST_MODIFIED_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    LINES_FIELD_NUMBER: _ClassVar[int]
    host: str
    file_path: str
    last_modified: int
    bytes: int
    lines: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, host: _Optional[str] = ..., file_path: _Optional[str] = ..., last_modified: _Optional[int] = ..., bytes: _Optional[int] = ..., lines: _Optional[_Iterable[str]] = ...) -> None: ...
