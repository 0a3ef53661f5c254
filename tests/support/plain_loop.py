"""The node tables by protobuf's own parse and a plain loop: the tests' oracle, and a baseline."""

from collections import defaultdict

ORDER = {
    "trace_devices": "device_index",
    "node_stats": "node_index",
    "node_memory": "node_index, memory_index",
    "node_allocations": "node_index, memory_index, allocation_index",
    "node_outputs": "node_index, output_index",
    "node_references": "node_index, reference_index",
}


def scalars(message, present=True):
    """Every field that is not a message, found by reflection so that none can be forgotten."""
    row = {}
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None:
            value = getattr(message, field.name)
            row[field.name] = (list(value) if field.is_repeated else value) if present else None
    return row


def output_row(output):
    tensor = output.tensor_description
    dtype = tensor.DESCRIPTOR.fields_by_name["dtype"].enum_type.values_by_number.get(tensor.dtype)
    dtype = dtype.name if dtype else str(tensor.dtype)
    shaped = tensor.HasField("shape")
    names = [dim.name for dim in tensor.shape.dim]
    return {
        **scalars(output),
        "dtype": dtype if output.HasField("tensor_description") else None,
        "shape": [dim.size for dim in tensor.shape.dim] if shaped else None,
        "dim_names": names if any(names) else None,
        **scalars(tensor.shape, shaped),
        **scalars(tensor.allocation_description, tensor.HasField("allocation_description")),
    }


def expected_rows(stats):
    tables = defaultdict(list)
    for device_index, device in enumerate(stats.dev_stats):
        place = {"device_index": device_index, **scalars(device)}
        tables["trace_devices"].append({**place, "thread_names": dict(device.thread_names)})
        for node in device.node_stats:
            key = {"node_index": len(tables["node_stats"])}
            tables["node_stats"].append(
                {
                    **key,
                    **place,
                    "thread_name": device.thread_names.get(node.thread_id),
                    **scalars(node),
                    **scalars(node.memory_stats, node.HasField("memory_stats")),
                }
            )
            for memory_index, memory in enumerate(node.memory):
                used = {
                    **key,
                    "memory_index": memory_index,
                    "allocator_name": memory.allocator_name,
                }
                tables["node_memory"].append({**used, **scalars(memory)})
                for index, record in enumerate(memory.allocation_records):
                    row = {**used, "allocation_index": index, **scalars(record)}
                    tables["node_allocations"].append(row)
            for index, output in enumerate(node.output):
                tables["node_outputs"].append({**key, "output_index": index, **output_row(output)})
            for index, tensor in enumerate(node.referenced_tensor):
                row = {**key, "reference_index": index, **scalars(tensor)}
                tables["node_references"].append(row)
    return tables


def assert_stored_whole(rows, stats, where, **params):
    """`rows` runs a query, and `where` picks the one trace."""
    expected = expected_rows(stats)
    for table, order in ORDER.items():
        stored = rows(
            "SELECT * EXCLUDE (job, run, worker, phase, step, step_id, started_at, trace_id) "
            f"FROM {table} WHERE {where} ORDER BY {order}",
            **params,
        )
        assert stored == expected[table], table
