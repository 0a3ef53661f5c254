"""Real traced steps for the benchmarks. No two are alike, as copies would flatter compression."""

import os

import numpy as np

from stepwatch.wire.times import first_start_micros
from stepwatch.wire.v1.payload_pb2 import Trace
from stepwatch.wire.v1.step_stats_pb2 import StepStats
from tests.support.pipeline import make_step


def record_steps(count):
    """Training steps of a residual network with 12 blocks, on batches of varying size."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow

    tf = tensorflow.compat.v1
    random = np.random.default_rng(0)
    with tf.Graph().as_default(), tf.Session() as session:
        inputs = hidden = tf.placeholder(tf.float32, [None, 128])
        for block in range(12):
            with tf.variable_scope(f"block_{block}"):
                mean, variance = tf.nn.moments(hidden, [1], keepdims=True)
                normal = (hidden - mean) * tf.rsqrt(variance + 1e-5)
                wide = tf.nn.relu(normal @ tf.get_variable("up", [128, 512]))
                hidden += wide @ tf.get_variable("down", [512, 128])
        train = tf.train.AdamOptimizer().minimize(tf.reduce_mean((hidden - inputs) ** 2))
        session.run(tf.global_variables_initializer())
        options = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE)
        steps = []
        for _ in range(count):
            metadata = tf.RunMetadata()
            batch = random.standard_normal((random.integers(64, 256), 128))
            session.run(train, {inputs: batch}, options, metadata)
            steps.append(StepStats.FromString(metadata.step_stats.SerializeToString()))
    return steps


def count_nodes(steps):
    return sum(len(device.node_stats) for step in steps for device in step.dev_stats)


def as_traces(steps):
    timed = (make_step(n, started_at_micros=first_start_micros(s)) for n, s in enumerate(steps))
    return [Trace(step=step, step_stats=s) for step, s in zip(timed, steps, strict=True)]
