"""A small TensorFlow training job, with faults to plant.

`python tests/reports/workload.py RUN` reports one healthy run of the job `mlp`.
"""

import sys

import numpy as np

import stepwatch

PLANTED_BYTES = 2048 * 2048 * 4


class Trainer:
    def __init__(self, tf1, run, plant=None):
        self._tf1, self._run = tf1, run
        with tf1.Graph().as_default():
            self._inputs = values = tf1.placeholder(tf1.float32, [256, 256])
            for layer in range(3):
                values = tf1.nn.relu(values @ tf1.get_variable(f"w{layer}", [256, 256]))
            loss = tf1.reduce_mean(tf1.square(values - 1))
            self._fetches = [tf1.train.GradientDescentOptimizer(0.01).minimize(loss)]
            if plant == "slow op":
                matrix = tf1.tile(self._inputs, [2, 2])
                self._fetches.append(tf1.linalg.svd(matrix, compute_uv=False, name="planted")[0])
            elif plant == "large tensor":
                self._fetches.append(tf1.reduce_max(tf1.tile(self._inputs, [8, 8], "planted")))
            threads = {"intra_op_parallelism_threads": 1, "inter_op_parallelism_threads": 1}
            self._session = tf1.Session(config=tf1.ConfigProto(**threads))
            self._session.run(tf1.global_variables_initializer())
        self._batch = np.random.default_rng(0).random((256, 256), np.float32)

    def step(self, traced):
        tf1 = self._tf1
        options = tf1.RunOptions(trace_level=tf1.RunOptions.SOFTWARE_TRACE) if traced else None
        metadata = tf1.RunMetadata() if traced else None
        with self._run.step("train"):
            with self._run.operation("update"):
                self._session.run(self._fetches, {self._inputs: self._batch}, options, metadata)
            if traced:
                self._run.log_step_stats(metadata)

    def close(self):
        self._session.close()
        self._run.close()


if __name__ == "__main__":
    import tensorflow

    trainer = Trainer(tensorflow.compat.v1, stepwatch.init("mlp", run=sys.argv[1]))
    for number in range(300):
        trainer.step(traced=number % 10 == 9)
    trainer.close()
