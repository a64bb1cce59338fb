"""The language model's baseline: a bigram model with interpolated Kneser-Ney smoothing."""

import collections

import numpy as np

from common.training import Dataset

_DISCOUNT = 0.75


def compute_perplexity(train: Dataset, test: Dataset, vocabulary_size: int) -> float:
    bigram_counts = collections.Counter(_list_bigrams(train))
    previous_words, next_words = np.array(list(bigram_counts)).T
    # The continuation probability counts each word's distinct predecessors, plus one so that it is never zero.
    continuation = (np.bincount(next_words, minlength=vocabulary_size) + 1) / (len(bigram_counts) + vocabulary_size)
    follower_counts = np.bincount(previous_words, minlength=vocabulary_size)
    context_counts = np.bincount(train.inputs[:, -1], minlength=vocabulary_size)

    def compute_probability(previous_word: int, next_word: int) -> float:
        if not context_counts[previous_word]:
            return continuation[next_word]
        discounted_count = max(bigram_counts[previous_word, next_word] - _DISCOUNT, 0)
        backoff_count = _DISCOUNT * follower_counts[previous_word] * continuation[next_word]
        return (discounted_count + backoff_count) / context_counts[previous_word]

    return float(np.exp(-np.log([compute_probability(*bigram) for bigram in _list_bigrams(test)]).mean()))


def _list_bigrams(dataset: Dataset) -> list[tuple[int, int]]:
    return list(zip(dataset.inputs[:, -1].tolist(), dataset.labels.tolist(), strict=True))
