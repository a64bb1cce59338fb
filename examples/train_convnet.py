"""Trains 32c5-ReLU-LRN-pool-64c5-ReLU-LRN-pool-256-dropout-10 on Fashion-MNIST or MNIST."""

import jax
import optax
from common import cli, idx, plots, training
from common.training import Params
from jax import Array

import jaxlayers as jl

DROPOUT_RATE = 0.4
SETTINGS = {
    "model": "convnet",
    "activation": "relu",
    "bias": True,
    "dropout rate": DROPOUT_RATE,
    "optimizer": "adagrad",
}
# AdaGrad's first steps move every weight by the full learning rate, so the rate is warmed up.
OPTIMIZER = jl.adagrad(optax.linear_schedule(0.001, 0.025, transition_steps=100), eps=1e-4)


def init_params(key: Array) -> Params:
    keys = jax.random.split(key, 4)
    return {
        "conv1": jl.init_conv(keys[0], 1, 32, (5, 5)),
        "conv2": jl.init_conv(keys[1], 32, 64, (5, 5)),
        "dense1": jl.init_dense(keys[2], 7 * 7 * 64, 256),
        "dense2": jl.init_dense(keys[3], 256, 10),
    }


def compute_logits(params: Params, images: Array, key: Array | None = None) -> Array:
    """Returns the logits for `images` of shape (batch, 28, 28, 1). `key` enables dropout."""
    x = jl.max_pool(jl.lrn(jax.nn.relu(jl.conv(images, **params["conv1"], padding="SAME"))), 2)
    x = jl.max_pool(jl.lrn(jax.nn.relu(jl.conv(x, **params["conv2"], padding="SAME"))), 2)
    x = jl.dense(x.reshape(len(x), -1), **params["dense1"], activation="relu")
    x = jl.dropout(key, x, DROPOUT_RATE, training=key is not None)
    return jl.dense(x, **params["dense2"])


def main(argv: list[str] | None = None) -> None:
    parser = cli.create_training_parser(__doc__, default_epochs=10)
    parser.add_argument(
        "--data", type=cli.parse_path, default=idx.SUBSET_DIRECTORY, metavar="DIR", help="a directory of four IDX files"
    )
    options = parser.parse_args(argv)

    train, test = idx.load_datasets(options.data)
    model = training.Model(init_params, compute_logits, OPTIMIZER, batch_size=128, settings=SETTINGS)
    params, history = training.fit_model(model, train, test, options, unit="images")
    print(f"test accuracy: {history[-1]['accuracy']:.4f}")
    if options.plot:
        plots.plot_convnet(options.plot, history, model, params, test)


if __name__ == "__main__":
    main()
