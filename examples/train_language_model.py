"""Trains CSLM's feed-forward language model, and compares it with a smoothed bigram model."""

import functools
import math

import jax
import optax
from common import bigram, cli, corpus, plots, training
from common.training import Params
from jax import Array

import jaxlayers as jl

CONTEXT_SIZE, BATCH_SIZE, DROPOUT_RATE = 4, 128, 0.2
SETTINGS = {"model": "language model", "activation": "tanh", "bias": True, "dropout rate": DROPOUT_RATE}
OPTIMIZERS = {
    "scaled_sgd": jl.scaled_sgd(lambda step: 0.1 / (1 + step / 2000), BATCH_SIZE, weight_decay=0.01),
    "adagrad": jl.adagrad(optax.linear_schedule(0.005, 0.05, 100), weight_decay=0.01, eps=1e-2, max_grad_norm=200.0),
}


def init_params(key: Array, vocabulary_size: int, hidden_size: int) -> Params:
    keys, embedding_size = jax.random.split(key, 4), math.ceil(hidden_size / 2)
    return {
        "embeddings": 0.1 * jax.random.normal(keys[0], (vocabulary_size, embedding_size)),
        "dense1": jl.init_dense(keys[1], CONTEXT_SIZE * embedding_size, hidden_size),
        "dense2": jl.init_dense(keys[2], hidden_size, hidden_size),
        "dense3": jl.init_dense(keys[3], hidden_size, vocabulary_size),
    }


def compute_logits(params: Params, word_ids: Array, key: Array | None = None) -> Array:
    """Returns the next word's logits for `word_ids` of shape (batch, CONTEXT_SIZE). `key` enables dropout."""
    x = jl.concat([params["embeddings"][column] for column in word_ids.T], axis=-1)
    keys = [None, None] if key is None else jax.random.split(key)
    for name, layer_key in zip(["dense1", "dense2"], keys, strict=True):
        x = jl.dense(x, **params[name], activation="tanh")
        x = jl.dropout(layer_key, x, DROPOUT_RATE, training=key is not None, inverted=False)
    return jl.dense(x, **params["dense3"])


def main(argv: list[str] | None = None) -> None:
    parser = cli.create_training_parser(__doc__, default_epochs=8)
    parser.add_argument(
        "--text", type=cli.parse_path, metavar="FILE", help="a UTF-8 text (default: Python's reference)"
    )
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="scaled_sgd", help="(default: %(default)s)")
    parser.add_integer_option("--hidden", 128, "units in each tanh layer; an embedding has half as many")
    options = parser.parse_args(argv)

    text = corpus.read_text_file(options.text) if options.text else None
    words = corpus.split_words(text) if text else corpus.load_python_reference()

    def explain_data_mismatch(saved_hash: str) -> str | None:
        if text:
            return corpus.explain_tokenizer_mismatch(text, CONTEXT_SIZE, saved_hash)
        return corpus.DEFAULT_TEXT_MISMATCH_MESSAGE

    train, test, vocabulary_size = corpus.build_datasets(words, CONTEXT_SIZE)
    print(f"{len(train.labels)} training words, {len(test.labels)} test words, vocabulary of {vocabulary_size}")
    init_model = functools.partial(init_params, vocabulary_size=vocabulary_size, hidden_size=options.hidden)
    settings = SETTINGS | {"hidden size": options.hidden, "optimizer": options.optimizer}
    model = training.Model(init_model, compute_logits, OPTIMIZERS[options.optimizer], BATCH_SIZE, settings)
    _, history = training.fit_model(
        model, train, test, options, unit="words", explain_data_mismatch=explain_data_mismatch
    )

    bigram_perplexity = bigram.compute_perplexity(train, test, vocabulary_size)
    print(f"bigram perplexity: {bigram_perplexity:.1f}")
    print(f"test perplexity: {math.exp(history[-1]['test loss']):.1f}")
    if options.plot:
        plots.plot_language_model(options.plot, history, bigram_perplexity)


if __name__ == "__main__":
    main()
