"""Trains a small transformer with Keras. It knows nothing of stablehlo-passes."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np

keras.utils.set_random_seed(0)
inputs = keras.Input((512, 128))
attended = keras.layers.MultiHeadAttention(8, 16)(inputs, inputs)
model = keras.Model(inputs, keras.layers.Dense(8)(inputs + attended))
model.compile(keras.optimizers.SGD(0.1), "mse")
x = np.random.default_rng(0).standard_normal((16, 512, 128), np.float32)
for loss in model.fit(x, x[..., :8], batch_size=8, epochs=4, verbose=0).history["loss"]:
    print("loss", loss)
