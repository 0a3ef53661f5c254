from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Topic(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TOPIC_UNSPECIFIED: _ClassVar[Topic]
    TOPIC_STEPS: _ClassVar[Topic]
    TOPIC_STEP_STATS: _ClassVar[Topic]
    TOPIC_DEBUG_EVENTS: _ClassVar[Topic]
    TOPIC_OPERATIONS: _ClassVar[Topic]

class Compression(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    COMPRESSION_NONE: _ClassVar[Compression]
    COMPRESSION_ZSTD: _ClassVar[Compression]
TOPIC_UNSPECIFIED: Topic
TOPIC_STEPS: Topic
TOPIC_STEP_STATS: Topic
TOPIC_DEBUG_EVENTS: Topic
TOPIC_OPERATIONS: Topic
COMPRESSION_NONE: Compression
COMPRESSION_ZSTD: Compression

class Envelope(_message.Message):
    __slots__ = ("version", "topic", "producer_id", "sequence", "job", "run", "worker", "compression", "payload", "part_index", "part_count")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TOPIC_FIELD_NUMBER: _ClassVar[int]
    PRODUCER_ID_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    COMPRESSION_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    PART_INDEX_FIELD_NUMBER: _ClassVar[int]
    PART_COUNT_FIELD_NUMBER: _ClassVar[int]
    version: int
    topic: Topic
    producer_id: str
    sequence: int
    job: str
    run: str
    worker: str
    compression: Compression
    payload: bytes
    part_index: int
    part_count: int
    def __init__(self, version: _Optional[int] = ..., topic: _Optional[_Union[Topic, str]] = ..., producer_id: _Optional[str] = ..., sequence: _Optional[int] = ..., job: _Optional[str] = ..., run: _Optional[str] = ..., worker: _Optional[str] = ..., compression: _Optional[_Union[Compression, str]] = ..., payload: _Optional[bytes] = ..., part_index: _Optional[int] = ..., part_count: _Optional[int] = ...) -> None: ...

class Envelopes(_message.Message):
    __slots__ = ("envelopes",)
    ENVELOPES_FIELD_NUMBER: _ClassVar[int]
    envelopes: _containers.RepeatedCompositeFieldContainer[Envelope]
    def __init__(self, envelopes: _Optional[_Iterable[_Union[Envelope, _Mapping]]] = ...) -> None: ...
