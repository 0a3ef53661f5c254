"""Real Keras, TensorFlow 1 and PyTorch."""

import subprocess

import numpy as np
import pytest

import stepwatch
from tests.support.programs import free_port, torch_python

PHASES = """SELECT phase, count(*), min(step), max(step), count_if(traced)::INTEGER FROM steps
            GROUP BY phase ORDER BY phase DESC"""
TORCH_MODEL = """
    import torch, stepwatch
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
    optimizer = torch.optim.Adam(model.parameters())

    def train():
        optimizer.zero_grad()
        model(torch.randn(128, 64)).square().mean().backward()
        optimizer.step()
"""


@pytest.fixture
def model(tf1):
    import keras

    model = keras.Sequential([keras.Input([8]), keras.layers.Dense(16), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def test_keras_fit_evaluate_and_predict(stored, model, caplog):
    x, y = np.ones((40, 8)), np.ones((40, 1))
    model.fit(x, y, batch_size=10, verbose=0)
    with stepwatch.init("keras", trace_every=4) as run:
        options = {"batch_size": 10, "callbacks": [run.keras_callback()], "verbose": 0}
        model.fit(x, y, epochs=2, validation_data=(x[:10], y[:10]), **options)
        model.evaluate(x[:20], y[:20], **options)
        model.predict(x[:30], **options)
    assert stored(PHASES) == [("train", 8, 4, 11, 2), ("infer", 7, 0, 6, 1)]
    assert stored("SELECT DISTINCT phase FROM ops WHERE op_type LIKE '%MatMul%' ORDER BY 1") == [
        ("infer",),
        ("train",),
    ]
    assert not [record for record in caplog.records if record.name == "stepwatch"]


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_keras_dataset_of_unknown_length_makes_no_phantom_step(stored, model, tf1):
    batches = tf1.data.Dataset.from_tensor_slices((np.ones((3, 2, 8)), np.ones((3, 2, 1))))
    with stepwatch.init("keras") as run:
        unknown = batches.filter(lambda x, y: True)
        model.fit(unknown, epochs=2, callbacks=[run.keras_callback()], verbose=0, shuffle=False)
    assert stored("SELECT list(step ORDER BY step) FROM steps") == [(list(range(6)),)]


@pytest.mark.parametrize("failing_batch", [0, 1], ids=["plain batch", "traced batch"])
def test_keras_fit_that_is_tried_again_after_an_error_is_traced(stored, model, failing_batch):
    import keras

    def run_out_of_memory(batch, logs):
        if batch == failing_batch:
            raise MemoryError

    x, y = np.ones((40, 8)), np.ones((40, 1))
    failing = keras.callbacks.LambdaCallback(on_train_batch_begin=run_out_of_memory)
    with stepwatch.init("keras", trace_every=2) as run:
        with pytest.raises(MemoryError):
            model.fit(x, y, batch_size=10, callbacks=[run.keras_callback(), failing], verbose=0)
        model.fit(x, y, batch_size=10, callbacks=[run.keras_callback()], verbose=0)
    assert stored(PHASES) == [("train", 4 + failing_batch, 0, 3 + failing_batch, 2)]


def test_session_hook_traces_every_nth_step(stored, tf1):
    with tf1.Graph().as_default(), stepwatch.init("tf1") as run:
        step = tf1.Variable(100, dtype=tf1.int64, trainable=False)
        tf1.add_to_collection(tf1.GraphKeys.GLOBAL_STEP, step)
        inputs = tf1.data.make_one_shot_iterator(tf1.data.Dataset.range(7)).get_next()
        loss = tf1.square(tf1.get_variable("w", []) - tf1.cast(inputs, tf1.float32))
        train = tf1.train.GradientDescentOptimizer(0.1).minimize(loss, step)
        with tf1.train.MonitoredSession(hooks=[run.session_hook(trace_every=3)]) as session:
            while not session.should_stop():
                session.run(train)
    assert stored(PHASES) == [("train", 7, 100, 106, 2)]
    assert stored("SELECT DISTINCT step FROM node_stats ORDER BY 1") == [(102,), (105,)]


def test_pytorch_phase_follows_autograd_and_tracing_fakes_no_leak(site):
    program = """
    with stepwatch.init("torch", trace_every=20) as run:
        for _ in range(1000):
            with run.step():
                train()
        with torch.no_grad():
            for phase in (None, "train"):
                with run.step(phase):
                    model(torch.randn(1, 64))
        with torch.inference_mode(), run.step():
            pass"""
    job = site.job(TORCH_MODEL + program, torch_python(), stderr=subprocess.PIPE)
    assert "stepwatch:" not in job.communicate()[1]
    assert job.returncode == 0
    phases = site.sql(PHASES.replace("min(step), max(step), ", ""))
    assert [list(row.values()) for row in phases] == [["train", 1001, 50], ["infer", 2, 0]]
    assert site.sql(
        """SELECT DISTINCT count_if(op_type = 'aten::addmm')::INTEGER AS n FROM ops GROUP BY step"""
    ) == [{"n": 2}]
    [drift] = site.sql(
        """SELECT min(held_bytes) FILTER (step > 800) - min(held_bytes) FILTER (step < 400) AS bytes
           FROM step_memory WHERE allocator = 'host' AND step > 200"""
    )
    assert drift["bytes"] < 8 << 20
    assert site.sql("FROM alerts") == []


@pytest.mark.long
def test_two_ranks_of_torchrun_share_a_run_and_the_next_launch_is_another(site):
    program = """
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
    with stepwatch.init("ddp") as run:
        for _ in range(5):
            with run.step():
                train()
    torch.distributed.destroy_process_group()"""
    for _ in range(2):
        where = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", *where]
        env = {"GLOO_SOCKET_IFNAME": "lo"}
        assert site.job(TORCH_MODEL + program, torch_python(), env, launcher).wait() == 0
    assert (
        site.sql(
            """SELECT list(DISTINCT worker ORDER BY worker) AS workers, count(*) AS steps, status
               FROM steps JOIN runs USING (job, run) GROUP BY run, status"""
        )
        == [{"workers": ["0", "1"], "steps": 10, "status": "finished"}] * 2
    )
