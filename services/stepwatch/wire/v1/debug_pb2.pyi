from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Debug(_message.Message):
    __slots__ = ("tensors", "graph_nodes", "stacks", "calls", "op_sources", "source_files")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_NODES_FIELD_NUMBER: _ClassVar[int]
    STACKS_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    OP_SOURCES_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FILES_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[WatchedTensor]
    graph_nodes: _containers.RepeatedCompositeFieldContainer[GraphNode]
    stacks: _containers.RepeatedCompositeFieldContainer[Stack]
    calls: _containers.RepeatedCompositeFieldContainer[Call]
    op_sources: _containers.RepeatedCompositeFieldContainer[OpSource]
    source_files: _containers.RepeatedCompositeFieldContainer[SourceFile]
    def __init__(self, tensors: _Optional[_Iterable[_Union[WatchedTensor, _Mapping]]] = ..., graph_nodes: _Optional[_Iterable[_Union[GraphNode, _Mapping]]] = ..., stacks: _Optional[_Iterable[_Union[Stack, _Mapping]]] = ..., calls: _Optional[_Iterable[_Union[Call, _Mapping]]] = ..., op_sources: _Optional[_Iterable[_Union[OpSource, _Mapping]]] = ..., source_files: _Optional[_Iterable[_Union[SourceFile, _Mapping]]] = ...) -> None: ...

class WatchedTensor(_message.Message):
    __slots__ = ("phase", "step", "step_id", "started_at_micros", "watched_at_micros", "device", "node", "output_slot", "debug_op", "dtype", "shape", "element_count", "size_bytes", "nan_count", "inf_count", "min", "max", "mean", "numbers", "texts", "note")
    class Shape(_message.Message):
        __slots__ = ("sizes",)
        SIZES_FIELD_NUMBER: _ClassVar[int]
        sizes: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, sizes: _Optional[_Iterable[int]] = ...) -> None: ...
    PHASE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    STEP_ID_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    WATCHED_AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_SLOT_FIELD_NUMBER: _ClassVar[int]
    DEBUG_OP_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    ELEMENT_COUNT_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    NAN_COUNT_FIELD_NUMBER: _ClassVar[int]
    INF_COUNT_FIELD_NUMBER: _ClassVar[int]
    MIN_FIELD_NUMBER: _ClassVar[int]
    MAX_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    phase: str
    step: int
    step_id: int
    started_at_micros: int
    watched_at_micros: int
    device: str
    node: str
    output_slot: int
    debug_op: str
    dtype: str
    shape: WatchedTensor.Shape
    element_count: int
    size_bytes: int
    nan_count: int
    inf_count: int
    min: float
    max: float
    mean: float
    numbers: _containers.RepeatedScalarFieldContainer[float]
    texts: _containers.RepeatedScalarFieldContainer[str]
    note: str
    def __init__(self, phase: _Optional[str] = ..., step: _Optional[int] = ..., step_id: _Optional[int] = ..., started_at_micros: _Optional[int] = ..., watched_at_micros: _Optional[int] = ..., device: _Optional[str] = ..., node: _Optional[str] = ..., output_slot: _Optional[int] = ..., debug_op: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Union[WatchedTensor.Shape, _Mapping]] = ..., element_count: _Optional[int] = ..., size_bytes: _Optional[int] = ..., nan_count: _Optional[int] = ..., inf_count: _Optional[int] = ..., min: _Optional[float] = ..., max: _Optional[float] = ..., mean: _Optional[float] = ..., numbers: _Optional[_Iterable[float]] = ..., texts: _Optional[_Iterable[str]] = ..., note: _Optional[str] = ...) -> None: ...

class GraphNode(_message.Message):
    __slots__ = ("device", "node", "op_type", "inputs")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    OP_TYPE_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    device: str
    node: str
    op_type: str
    inputs: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, device: _Optional[str] = ..., node: _Optional[str] = ..., op_type: _Optional[str] = ..., inputs: _Optional[_Iterable[str]] = ...) -> None: ...

class Stack(_message.Message):
    __slots__ = ("id", "frames")
    class Frame(_message.Message):
        __slots__ = ("file", "line", "function", "code", "is_user")
        FILE_FIELD_NUMBER: _ClassVar[int]
        LINE_FIELD_NUMBER: _ClassVar[int]
        FUNCTION_FIELD_NUMBER: _ClassVar[int]
        CODE_FIELD_NUMBER: _ClassVar[int]
        IS_USER_FIELD_NUMBER: _ClassVar[int]
        file: str
        line: int
        function: str
        code: str
        is_user: bool
        def __init__(self, file: _Optional[str] = ..., line: _Optional[int] = ..., function: _Optional[str] = ..., code: _Optional[str] = ..., is_user: bool = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    id: int
    frames: _containers.RepeatedCompositeFieldContainer[Stack.Frame]
    def __init__(self, id: _Optional[int] = ..., frames: _Optional[_Iterable[_Union[Stack.Frame, _Mapping]]] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("kind", "call_key", "graph_version", "stack_id")
    KIND_FIELD_NUMBER: _ClassVar[int]
    CALL_KEY_FIELD_NUMBER: _ClassVar[int]
    GRAPH_VERSION_FIELD_NUMBER: _ClassVar[int]
    STACK_ID_FIELD_NUMBER: _ClassVar[int]
    kind: str
    call_key: str
    graph_version: int
    stack_id: int
    def __init__(self, kind: _Optional[str] = ..., call_key: _Optional[str] = ..., graph_version: _Optional[int] = ..., stack_id: _Optional[int] = ...) -> None: ...

class OpSource(_message.Message):
    __slots__ = ("node", "stack_id")
    NODE_FIELD_NUMBER: _ClassVar[int]
    STACK_ID_FIELD_NUMBER: _ClassVar[int]
    node: str
    stack_id: int
    def __init__(self, node: _Optional[str] = ..., stack_id: _Optional[int] = ...) -> None: ...

class SourceFile(_message.Message):
    __slots__ = ("host", "file", "modified_at_micros", "size_bytes", "text_id", "lines")
    HOST_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    MODIFIED_AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TEXT_ID_FIELD_NUMBER: _ClassVar[int]
    LINES_FIELD_NUMBER: _ClassVar[int]
    host: str
    file: str
    modified_at_micros: int
    size_bytes: int
    text_id: int
    lines: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, host: _Optional[str] = ..., file: _Optional[str] = ..., modified_at_micros: _Optional[int] = ..., size_bytes: _Optional[int] = ..., text_id: _Optional[int] = ..., lines: _Optional[_Iterable[str]] = ...) -> None: ...
