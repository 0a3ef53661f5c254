"""The other side: ClickHouse reads the same protobuf into MergeTree tables with the same columns.

It decodes and flattens in its own engine, through materialized views. It has the easier job: it
keeps no offsets, looks for no repeats, and derives no peaks or lanes.
"""

import json
import re
from pathlib import Path

import zstandard
from chdb.session import Session
from google.protobuf.internal.encoder import _VarintBytes

from stepwatch.resources import data_folder

BUFFER = """requested_bytes Int64, allocated_bytes Int64, allocator_name String,
    allocation_id Int64, has_single_reference Bool, ptr UInt64"""
TIMINGS = [
    f"{name}_{unit}"
    for unit in ("micros", "nanos")
    for name in ("all_start", "op_start_rel", "op_end_rel", "all_end_rel", "scheduled")
]
MEMORY_STATS = {
    prefix + name: kind
    for prefix in ("", "device_")
    for name, kind in (
        ("temp_memory_size", "Int64"),
        ("persistent_memory_size", "Int64"),
        ("persistent_tensor_alloc_ids", "Array(Int64)"),
    )
}
TRACE = f"""
    step Tuple(id Int64, number Int64, started_at_micros Int64),
    step_stats Tuple(dev_stats Array(Tuple(device String, node_stats Array(Tuple(
        node_name String, timeline_label String, thread_id UInt32,
        {", ".join(f"{name} Int64" for name in TIMINGS)},
        memory_stats Tuple({", ".join(map(" ".join, MEMORY_STATS.items()))}),
        memory Array(Tuple(
            allocator_name String, total_bytes Int64, peak_bytes Int64, live_bytes Int64,
            allocator_bytes_in_use Int64,
            allocation_records Array(Tuple(alloc_micros Int64, alloc_bytes Int64)))),
        output Array(Tuple(slot Int32, tensor_description Tuple(
            dtype String,
            shape Tuple(dim Array(Tuple(size Int64, name String)), unknown_rank Bool),
            allocation_description Tuple({BUFFER})))),
        referenced_tensor Array(Tuple({BUFFER})))))))"""

NAME, NUMBER, RISING = "LowCardinality(String)", "Int64", "Int64 CODEC(Delta, ZSTD(3))"
KEYS = {
    "job": (NAME, "'job'"),
    "run": (NAME, "'run0'"),
    "worker": (NAME, "'0'"),
    "step": (RISING, "tupleElement(step_, 'number')"),
    "started_at_micros": (RISING, "tupleElement(step_, 'started_at_micros')"),
    "trace_id": (NUMBER, "tupleElement(step_, 'id')"),
    "node_index": ("Int32 CODEC(Delta, ZSTD(3))", "place - 1"),
}


def fields(under, kinds):
    return {name: (kind, f"{under}.{name}") for name, kind in kinds.items()}


def buffer(under):
    kinds = dict(re.findall(r"(\w+) (\w+)", BUFFER.replace("String", "Name")))
    return fields(under, {name: NAME if kind == "Name" else kind for name, kind in kinds.items()})


def items(under, name):
    return f"ARRAY JOIN {under} AS {name}, arrayEnumerate({under}) AS {name}_place"


# For each table: how its rows are reached from a node `n`, and each column's type and source.
TABLES = {
    "nodes": (
        "",
        {
            "device": (NAME, "d.device"),
            **fields("n", {"node_name": NAME, "timeline_label": NAME, "thread_id": "UInt32"}),
            **fields("n", {name: NUMBER if "_rel_" in name else RISING for name in TIMINGS}),
            **fields("n.memory_stats", MEMORY_STATS),
            "op_type": (NAME, r"extract(toLowCardinality(n.timeline_label), ' = (\\w+)')"),
        },
    ),
    "node_memory": (
        items("n.memory", "m"),
        {
            "memory_index": ("Int32", "m_place - 1"),
            **fields("m", {"allocator_name": NAME, "allocator_bytes_in_use": RISING}),
            **fields("m", dict.fromkeys(("total_bytes", "peak_bytes", "live_bytes"), NUMBER)),
        },
    ),
    "node_allocations": (
        f"{items('n.memory', 'm')} {items('m.allocation_records', 'a')}",
        {
            "memory_index": ("Int32", "m_place - 1"),
            "allocation_index": ("Int32", "a_place - 1"),
            **fields("m", {"allocator_name": NAME}),
            **fields("a", {"alloc_micros": RISING, "alloc_bytes": NUMBER}),
        },
    ),
    "node_outputs": (
        items("n.output", "o"),
        {
            "output_index": ("Int32", "o_place - 1"),
            "slot": ("Int32", "o.slot"),
            "dtype": (NAME, "o.tensor_description.dtype"),
            "shape": ("Array(Int64)", "o.tensor_description.shape.dim.size"),
            "dim_names": (f"Array({NAME})", "o.tensor_description.shape.dim.name"),
            "unknown_rank": ("Bool", "o.tensor_description.shape.unknown_rank"),
            **buffer("o.tensor_description.allocation_description"),
        },
    ),
    "node_references": (
        items("n.referenced_tensor", "r"),
        {"reference_index": ("Int32", "r_place - 1"), **buffer("r")},
    ),
}


class ClickHouse:
    def __init__(self, folder: Path):
        self._folder = folder
        self._session = Session(str(folder / "clickhouse"))
        # Its reader takes one file, so the imports are written into it.
        schemas = data_folder("schemas") / "stepwatch" / "wire" / "v1"
        texts = [
            (schemas / f"{n}.proto").read_text()
            for n in ("tensor", "step_stats", "debug", "payload")
        ]
        body = re.sub(r"(?m)^(syntax|package|import) .*", "", "\n".join(texts))
        (folder / "wire.proto").write_text(f'syntax = "proto3";\n{body}')
        self.run(f"CREATE TABLE arriving ({TRACE}) ENGINE = Null")
        for table, (reach, own) in TABLES.items():
            columns = KEYS | own
            kinds = (k if "CODEC" in k else f"{k} CODEC(ZSTD(3))" for k, _ in columns.values())
            declared = ", ".join(map(" ".join, zip(columns, kinds, strict=True)))
            self.run(
                f"""CREATE TABLE {table} ({declared})
                    ENGINE = MergeTree ORDER BY (job, run, worker, started_at_micros)"""
            )
            self.run(
                f"""CREATE MATERIALIZED VIEW into_{table} TO {table} AS
                    SELECT {", ".join(f"{source} AS {n}" for n, (_, source) in columns.items())}
                    FROM (SELECT step AS step_, step_stats FROM arriving)
                    ARRAY JOIN step_stats.dev_stats AS d
                    ARRAY JOIN d.node_stats AS n, arrayEnumerate(d.node_stats) AS place {reach}"""
            )

    def run(self, sql):
        printed = str(self._session.query(sql, "JSONCompactEachRow"))
        return [tuple(json.loads(line)) for line in printed.splitlines()]

    def stage(self, traces):
        """The topic's stand-in: a file of the same messages, compressed as envelopes are."""
        with (self._folder / "traces.zst").open("wb") as file:
            for trace in traces:
                content = trace.SerializeToString()
                file.write(zstandard.compress(_VarintBytes(len(content)) + content))

    def ingest(self):
        self.run(
            f"""INSERT INTO arriving FROM INFILE '{self._folder}/traces.zst'
                SETTINGS format_schema = '{self._folder}/wire.proto:Trace' FORMAT Protobuf"""
        )

    def measure_bytes(self):
        """After merging, which is its best."""
        for table in TABLES:
            self.run(f"OPTIMIZE TABLE {table} FINAL")
        return int(self.run("SELECT sum(bytes_on_disk) FROM system.parts WHERE active")[0][0])

    def close(self):
        self._session.close()
