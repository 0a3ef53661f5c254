"""A Keras model that learns nothing, so that each batch's loss can be worked out beforehand."""

import json
from pathlib import Path

import keras
import numpy as np

layer = keras.layers.Dense(1, kernel_initializer="zeros")
model = keras.Sequential([keras.Input([1]), layer])
model.compile(keras.optimizers.SGD(0.0), "mse")
x, y = np.ones((10, 1)), np.arange(10.0).reshape(10, 1)
model.fit(x, y, batch_size=4, epochs=2, shuffle=False, validation_data=(x[:4], y[:4]), verbose=0)
model.predict(x, batch_size=4, verbose=0)
counts = {
    "iterations": int(model.optimizer.iterations.numpy()),
    "losses": [np.square(y[start : start + 4]).mean() for start in (0, 4, 8)],
}
Path("counts-0.json").write_text(json.dumps(counts))
