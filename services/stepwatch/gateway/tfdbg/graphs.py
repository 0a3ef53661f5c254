"""A debugged graph: the user's nodes, and the watches that the debugger put between them."""

from dataclasses import dataclass

from google.protobuf.message import DecodeError

from stepwatch.errors import BadInputError
from stepwatch.wire.v1.debug_pb2 import Debug
from stepwatch.wire.v1.tfdbg_pb2 import GraphDef, NodeDef

_COPY, _WATCH = "__copy_", "__dbg_"


@dataclass(frozen=True)
class Graph:
    nodes: Debug
    watches: dict[str, bool]
    """Each watch's `node:slot:DebugOp`, and whether it is gated."""


def read_graph(device: str, content: bytes) -> Graph:
    try:
        nodes = GraphDef.FromString(content).node
    except DecodeError as error:
        raise BadInputError("a graph that does not parse") from error
    copied = {n.name: n.input[0] for n in nodes if n.name.startswith(_COPY) and n.input}
    graph = Graph(Debug(), {})
    for node in nodes:
        if node.name.startswith(_WATCH):
            # `__dbg_<node>:<slot>_<n>_<op>`
            tensor = node.name.removeprefix(_WATCH).rsplit("_", 2)[0]
            graph.watches[f"{tensor}:{node.op}"] = node.attr["gated_grpc"].b
        elif not node.name.startswith(_COPY):
            inputs = [
                copied.get(name, name)
                for name in node.input
                if not name.lstrip("^").startswith(_WATCH)
            ]
            graph.nodes.graph_nodes.add(
                device=device, node=node.name, op_type=node.op, inputs=inputs + _sender(node)
            )
    return graph


def _sender(node: NodeDef) -> list[str]:
    """An edge between devices is cut, and its receiving end names it `edge_<n>_<node>`."""
    if node.op not in ("_Recv", "_HostRecv"):
        return []
    return node.attr["tensor_name"].s.decode(errors="replace").split("_", 2)[2:]
