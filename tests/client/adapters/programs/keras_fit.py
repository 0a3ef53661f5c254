"""A Keras model that learns nothing, so that each batch's loss can be worked out beforehand."""

import json
import threading
from pathlib import Path

import keras
import numpy as np


class Threads(keras.callbacks.Callback):
    """Keras calls this from a pool, unless some callback makes it wait for each batch."""

    async_safe, runs_ahead = True, False

    def on_train_batch_end(self, batch, logs=None):
        self.runs_ahead = threading.current_thread() is not threading.main_thread()


threads = Threads()
layer = keras.layers.Dense(1, kernel_initializer="zeros")
model = keras.Sequential([keras.Input([1]), layer])
model.compile(keras.optimizers.SGD(0.0), "mse")
x, y = np.ones((10, 1)), np.arange(10.0).reshape(10, 1)
model.fit(x, y, 4, 2, 0, [threads], shuffle=False, validation_data=(x[:4], y[:4]))
model.predict(x, batch_size=4, verbose=0)
counts = {
    "iterations": int(model.optimizer.iterations.numpy()),
    "runs_ahead": threads.runs_ahead,
    "losses": [np.square(y[start : start + 4]).mean() for start in (0, 4, 8)],
}
Path("counts-0.json").write_text(json.dumps(counts))
