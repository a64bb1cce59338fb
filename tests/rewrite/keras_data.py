"""Data for `keras_script.py`. Importing it tests that `python -m jaxlayers` puts the script's directory on sys.path."""

from support.acceleration import draw_numpy_normals


def draw_data_and_weights(model):
    return draw_numpy_normals((16, 18, 18, 4), (16, 16, 16, 4), *(w.shape for w in model.weights))
