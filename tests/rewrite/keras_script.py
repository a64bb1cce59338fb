"""Fits a Keras model with `accelerate` as the launcher set it, then with it off, and prints both runs' losses."""

import json
import sys

import keras
from keras_data import draw_data_and_weights

import jaxlayers as jl


def fit_model():
    zero_init = {"kernel_initializer": "zeros", "use_bias": False}  # random init is slow to compile
    first, last = keras.layers.Conv2D(8, 3, **zero_init), keras.layers.Conv2DTranspose(4, 2, strides=2, **zero_init)
    model = keras.Sequential([keras.Input((18, 18, 4)), first, keras.layers.MaxPool2D(), last])
    x, y, *weights = draw_data_and_weights(model)
    model.set_weights(weights)
    model.compile(keras.optimizers.SGD(0.001), "mse")
    return model.fit(x, y, batch_size=16, epochs=3, shuffle=False, verbose=0).history["loss"]


if __name__ == "__main__":
    accelerated_losses = fit_model()
    jl.accelerate(False)
    print(json.dumps({"arguments": sys.argv[1:], "losses": [accelerated_losses, fit_model()]}))
