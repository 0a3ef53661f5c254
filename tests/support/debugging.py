"""A gateway to debug against, and tfdbg's messages made by hand for what TensorFlow never sends."""

import json
import time

import grpc
import numpy as np

from stepwatch.wire import rpc
from stepwatch.wire.v1.tfdbg_pb2 import Event, EventReply
from tests.support.pipeline import Pipeline
from tests.support.programs import wait_until


class Debugged:
    def __init__(self, site, settings):
        self.site = site
        env = {f"STEPWATCH_{name.upper()}": str(value) for name, value in settings.items()}
        self.gateway = site.start("gateway", env=env)
        self.address = self.gateway.grpc
        self.url = f"grpc://{self.address}"
        self.pipeline = Pipeline(site.data, site.transport)
        self.channel = grpc.insecure_channel(self.address, rpc.ANY_SIZE)
        self.send_events = self.channel.stream_stream(f"/{rpc.LISTENER}/SendEvents")

    def rows(self, sql, count=1):
        """The rows, once there are at least that many."""

        def enough():
            self.pipeline.drain()
            self.pipeline.evaluate()
            rows = self.pipeline.rows(sql)
            return [rows] if len(rows) >= count else None

        return wait_until(enough)[0]

    def tuples(self, sql, count=1):
        return [tuple(row.values()) for row in self.rows(sql, count)]

    def send(self, events):
        return [EventReply.FromString(r) for r in self.send_events(iter(events), timeout=60)]

    def watch(self, *arguments, status=0):
        flags = ["--grpc", self.address, "--format", "json"]
        done = self.site.run("watch", *arguments, *flags, status=status)
        return json.loads(done.stdout) if status == 0 else done.stderr

    def close(self):
        self.channel.close()
        self.pipeline.close()


def watch_options(tf1, session, url, debug_ops=("DebugIdentity",), **options):
    from tensorflow.python.debug import watch_graph

    run_options = tf1.RunOptions()
    watch_graph(run_options, session.graph, debug_urls=[url], debug_ops=list(debug_ops), **options)
    return run_options


def core_event(path="/job/run/0", step=0):
    core = {"global_step": -1, "executor_step_index": step, "input_names": [], "grpc_path": path}
    event = Event(wall_time=time.time() * 1e6, log_message={"message": json.dumps(core)})
    return event.SerializeToString()


def value_event(node, values, index=0, count=1, size=None, at=1.8e15, metadata=None):
    content = np.asarray(values, np.float32)
    tensor = {
        "dtype": "DT_FLOAT",
        "tensor_shape": {"dim": [{"size": size or content.size * count}]},
        "tensor_content": content.tobytes(),
    }
    metadata = metadata or json.dumps({"numChunks": count, "chunkIndex": index}).encode()
    value = {
        "node_name": f"{node}:0:DebugIdentity",
        "tensor": tensor,
        "metadata": {"plugin_data": {"content": metadata}},
    }
    return Event(wall_time=at, summary={"value": [value]}).SerializeToString()
