from stepwatch.wire.v1 import debug_pb2 as _debug_pb2
from stepwatch.wire.v1 import step_stats_pb2 as _step_stats_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Status(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STATUS_UNSPECIFIED: _ClassVar[Status]
    STATUS_RUNNING: _ClassVar[Status]
    STATUS_FINISHED: _ClassVar[Status]
    STATUS_FAILED: _ClassVar[Status]
    STATUS_STOPPED: _ClassVar[Status]

class Phase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PHASE_UNSPECIFIED: _ClassVar[Phase]
    PHASE_TRAIN: _ClassVar[Phase]
    PHASE_INFER: _ClassVar[Phase]

class SiteKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SITE_KIND_UNSPECIFIED: _ClassVar[SiteKind]
    SITE_KIND_ALLOCATES: _ClassVar[SiteKind]
    SITE_KIND_KEEPS: _ClassVar[SiteKind]
    SITE_KIND_UNEXPLAINED: _ClassVar[SiteKind]

class Lane(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    LANE_UNSPECIFIED: _ClassVar[Lane]
    LANE_HOST: _ClassVar[Lane]
    LANE_KERNEL: _ClassVar[Lane]
    LANE_COPY: _ClassVar[Lane]
STATUS_UNSPECIFIED: Status
STATUS_RUNNING: Status
STATUS_FINISHED: Status
STATUS_FAILED: Status
STATUS_STOPPED: Status
PHASE_UNSPECIFIED: Phase
PHASE_TRAIN: Phase
PHASE_INFER: Phase
SITE_KIND_UNSPECIFIED: SiteKind
SITE_KIND_ALLOCATES: SiteKind
SITE_KIND_KEEPS: SiteKind
SITE_KIND_UNEXPLAINED: SiteKind
LANE_UNSPECIFIED: Lane
LANE_HOST: Lane
LANE_KERNEL: Lane
LANE_COPY: Lane

class Payload(_message.Message):
    __slots__ = ("heartbeat", "steps", "traces", "debug", "operations", "samples", "diagnoses", "logs", "utilization", "drops")
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TRACES_FIELD_NUMBER: _ClassVar[int]
    DEBUG_FIELD_NUMBER: _ClassVar[int]
    OPERATIONS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    DIAGNOSES_FIELD_NUMBER: _ClassVar[int]
    LOGS_FIELD_NUMBER: _ClassVar[int]
    UTILIZATION_FIELD_NUMBER: _ClassVar[int]
    DROPS_FIELD_NUMBER: _ClassVar[int]
    heartbeat: Heartbeat
    steps: _containers.RepeatedCompositeFieldContainer[Step]
    traces: _containers.RepeatedCompositeFieldContainer[Trace]
    debug: _debug_pb2.Debug
    operations: _containers.RepeatedCompositeFieldContainer[Operation]
    samples: _containers.RepeatedCompositeFieldContainer[Step]
    diagnoses: _containers.RepeatedCompositeFieldContainer[Diagnosis]
    logs: _containers.RepeatedCompositeFieldContainer[Log]
    utilization: _containers.RepeatedCompositeFieldContainer[Utilization]
    drops: _containers.RepeatedCompositeFieldContainer[Drop]
    def __init__(self, heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., steps: _Optional[_Iterable[_Union[Step, _Mapping]]] = ..., traces: _Optional[_Iterable[_Union[Trace, _Mapping]]] = ..., debug: _Optional[_Union[_debug_pb2.Debug, _Mapping]] = ..., operations: _Optional[_Iterable[_Union[Operation, _Mapping]]] = ..., samples: _Optional[_Iterable[_Union[Step, _Mapping]]] = ..., diagnoses: _Optional[_Iterable[_Union[Diagnosis, _Mapping]]] = ..., logs: _Optional[_Iterable[_Union[Log, _Mapping]]] = ..., utilization: _Optional[_Iterable[_Union[Utilization, _Mapping]]] = ..., drops: _Optional[_Iterable[_Union[Drop, _Mapping]]] = ...) -> None: ...

class Drop(_message.Message):
    __slots__ = ("at_micros", "reason", "count")
    AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    at_micros: int
    reason: str
    count: int
    def __init__(self, at_micros: _Optional[int] = ..., reason: _Optional[str] = ..., count: _Optional[int] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("at_micros", "status", "tags", "error", "traceback", "exit_code", "signal", "host", "pid", "started_at_micros", "phase", "command", "git_commit", "gpu_model")
    class TagsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    EXIT_CODE_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    GIT_COMMIT_FIELD_NUMBER: _ClassVar[int]
    GPU_MODEL_FIELD_NUMBER: _ClassVar[int]
    at_micros: int
    status: Status
    tags: _containers.ScalarMap[str, str]
    error: str
    traceback: str
    exit_code: int
    signal: int
    host: str
    pid: int
    started_at_micros: int
    phase: Phase
    command: str
    git_commit: str
    gpu_model: str
    def __init__(self, at_micros: _Optional[int] = ..., status: _Optional[_Union[Status, str]] = ..., tags: _Optional[_Mapping[str, str]] = ..., error: _Optional[str] = ..., traceback: _Optional[str] = ..., exit_code: _Optional[int] = ..., signal: _Optional[int] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., started_at_micros: _Optional[int] = ..., phase: _Optional[_Union[Phase, str]] = ..., command: _Optional[str] = ..., git_commit: _Optional[str] = ..., gpu_model: _Optional[str] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("id", "number", "phase", "started_at_micros", "duration_nanos", "memory", "traced", "gap_nanos", "sync_wait_nanos", "dated_by_file")
    ID_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    DURATION_NANOS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    TRACED_FIELD_NUMBER: _ClassVar[int]
    GAP_NANOS_FIELD_NUMBER: _ClassVar[int]
    SYNC_WAIT_NANOS_FIELD_NUMBER: _ClassVar[int]
    DATED_BY_FILE_FIELD_NUMBER: _ClassVar[int]
    id: int
    number: int
    phase: Phase
    started_at_micros: int
    duration_nanos: int
    memory: _containers.RepeatedCompositeFieldContainer[Memory]
    traced: bool
    gap_nanos: int
    sync_wait_nanos: int
    dated_by_file: bool
    def __init__(self, id: _Optional[int] = ..., number: _Optional[int] = ..., phase: _Optional[_Union[Phase, str]] = ..., started_at_micros: _Optional[int] = ..., duration_nanos: _Optional[int] = ..., memory: _Optional[_Iterable[_Union[Memory, _Mapping]]] = ..., traced: bool = ..., gap_nanos: _Optional[int] = ..., sync_wait_nanos: _Optional[int] = ..., dated_by_file: bool = ...) -> None: ...

class Log(_message.Message):
    __slots__ = ("step", "metrics")
    STEP_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    step: Step
    metrics: _containers.RepeatedCompositeFieldContainer[Metric]
    def __init__(self, step: _Optional[_Union[Step, _Mapping]] = ..., metrics: _Optional[_Iterable[_Union[Metric, _Mapping]]] = ...) -> None: ...

class Metric(_message.Message):
    __slots__ = ("name", "value")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: float
    def __init__(self, name: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...

class Utilization(_message.Message):
    __slots__ = ("at_micros", "device", "percent")
    AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    PERCENT_FIELD_NUMBER: _ClassVar[int]
    at_micros: int
    device: str
    percent: float
    def __init__(self, at_micros: _Optional[int] = ..., device: _Optional[str] = ..., percent: _Optional[float] = ...) -> None: ...

class Memory(_message.Message):
    __slots__ = ("allocator", "peak_bytes", "held_bytes", "limit_bytes", "method", "reserved_bytes")
    ALLOCATOR_FIELD_NUMBER: _ClassVar[int]
    PEAK_BYTES_FIELD_NUMBER: _ClassVar[int]
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    RESERVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    allocator: str
    peak_bytes: int
    held_bytes: int
    limit_bytes: int
    method: str
    reserved_bytes: int
    def __init__(self, allocator: _Optional[str] = ..., peak_bytes: _Optional[int] = ..., held_bytes: _Optional[int] = ..., limit_bytes: _Optional[int] = ..., method: _Optional[str] = ..., reserved_bytes: _Optional[int] = ...) -> None: ...

class Diagnosis(_message.Message):
    __slots__ = ("at_micros", "step", "allocator", "sites")
    AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    ALLOCATOR_FIELD_NUMBER: _ClassVar[int]
    SITES_FIELD_NUMBER: _ClassVar[int]
    at_micros: int
    step: int
    allocator: str
    sites: _containers.RepeatedCompositeFieldContainer[Site]
    def __init__(self, at_micros: _Optional[int] = ..., step: _Optional[int] = ..., allocator: _Optional[str] = ..., sites: _Optional[_Iterable[_Union[Site, _Mapping]]] = ...) -> None: ...

class Site(_message.Message):
    __slots__ = ("kind", "stack", "holder", "contents", "held_bytes", "bytes_per_step", "bytes_per_second")
    KIND_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    CONTENTS_FIELD_NUMBER: _ClassVar[int]
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_STEP_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    kind: SiteKind
    stack: _containers.RepeatedCompositeFieldContainer[_debug_pb2.Stack.Frame]
    holder: str
    contents: str
    held_bytes: int
    bytes_per_step: float
    bytes_per_second: float
    def __init__(self, kind: _Optional[_Union[SiteKind, str]] = ..., stack: _Optional[_Iterable[_Union[_debug_pb2.Stack.Frame, _Mapping]]] = ..., holder: _Optional[str] = ..., contents: _Optional[str] = ..., held_bytes: _Optional[int] = ..., bytes_per_step: _Optional[float] = ..., bytes_per_second: _Optional[float] = ...) -> None: ...

class Trace(_message.Message):
    __slots__ = ("step", "index", "step_stats", "ops")
    STEP_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    STEP_STATS_FIELD_NUMBER: _ClassVar[int]
    OPS_FIELD_NUMBER: _ClassVar[int]
    step: Step
    index: int
    step_stats: _step_stats_pb2.StepStats
    ops: _containers.RepeatedCompositeFieldContainer[Op]
    def __init__(self, step: _Optional[_Union[Step, _Mapping]] = ..., index: _Optional[int] = ..., step_stats: _Optional[_Union[_step_stats_pb2.StepStats, _Mapping]] = ..., ops: _Optional[_Iterable[_Union[Op, _Mapping]]] = ...) -> None: ...

class Op(_message.Message):
    __slots__ = ("device", "lane", "node", "op_type", "start_nanos", "duration_nanos", "allocated_bytes", "total_nanos", "thread")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    LANE_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    OP_TYPE_FIELD_NUMBER: _ClassVar[int]
    START_NANOS_FIELD_NUMBER: _ClassVar[int]
    DURATION_NANOS_FIELD_NUMBER: _ClassVar[int]
    ALLOCATED_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_NANOS_FIELD_NUMBER: _ClassVar[int]
    THREAD_FIELD_NUMBER: _ClassVar[int]
    device: str
    lane: Lane
    node: str
    op_type: str
    start_nanos: int
    duration_nanos: int
    allocated_bytes: int
    total_nanos: int
    thread: int
    def __init__(self, device: _Optional[str] = ..., lane: _Optional[_Union[Lane, str]] = ..., node: _Optional[str] = ..., op_type: _Optional[str] = ..., start_nanos: _Optional[int] = ..., duration_nanos: _Optional[int] = ..., allocated_bytes: _Optional[int] = ..., total_nanos: _Optional[int] = ..., thread: _Optional[int] = ...) -> None: ...

class Operation(_message.Message):
    __slots__ = ("id", "name", "parent", "phase", "step", "started_at_micros", "ended_at_micros", "duration_ms", "memory_before", "memory_after", "memory_delta", "gpu_memory_used", "source", "heap_delta")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    ENDED_AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    DURATION_MS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BEFORE_FIELD_NUMBER: _ClassVar[int]
    MEMORY_AFTER_FIELD_NUMBER: _ClassVar[int]
    MEMORY_DELTA_FIELD_NUMBER: _ClassVar[int]
    GPU_MEMORY_USED_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    HEAP_DELTA_FIELD_NUMBER: _ClassVar[int]
    id: int
    name: str
    parent: str
    phase: Phase
    step: int
    started_at_micros: int
    ended_at_micros: int
    duration_ms: float
    memory_before: int
    memory_after: int
    memory_delta: int
    gpu_memory_used: int
    source: str
    heap_delta: int
    def __init__(self, id: _Optional[int] = ..., name: _Optional[str] = ..., parent: _Optional[str] = ..., phase: _Optional[_Union[Phase, str]] = ..., step: _Optional[int] = ..., started_at_micros: _Optional[int] = ..., ended_at_micros: _Optional[int] = ..., duration_ms: _Optional[float] = ..., memory_before: _Optional[int] = ..., memory_after: _Optional[int] = ..., memory_delta: _Optional[int] = ..., gpu_memory_used: _Optional[int] = ..., source: _Optional[str] = ..., heap_delta: _Optional[int] = ...) -> None: ...
