"""Tokenises a text and builds the language model's datasets."""

import collections
import re
import sys
import unicodedata
from pathlib import Path

import numpy as np
import regex

from common.training import Dataset, hash_datasets

_MIN_WORD_COUNT = 20
_MAX_VOCABULARY_SIZE = 10_000  # the softmax's cost is proportional to it
_MAX_PASSAGE_LENGTH = 100
_FORMAT_CHARACTER_PATTERN = regex.compile(r"\p{Word_Break=Format}")  # such as soft hyphens and direction marks
_WORD_PATTERN = regex.compile(
    r"""
    [\w\p{Number}]+                       # letters with their combining marks and joiners, and digits
    | (?=[^\s\x1c-\x1f]) (\X) (?:(?=\1)\X)*  # a run of one symbol; 1c to 1f are whitespace, as in str.split
    """,
    regex.VERBOSE,
)
DEFAULT_TEXT_MISMATCH_MESSAGE = (
    "it was trained on another text. Pass it with --text. If it was the default text of another Python version, "
    "copy that version's pydoc_data directory beside this script. Or use a new checkpoint directory."
)


def load_python_reference() -> list[str]:
    """Returns the words of Python's reference, without repeated paragraphs, which would leak into the test set."""
    from pydoc_data.topics import topics

    paragraphs = (
        tuple(_split_words_legacy(paragraph)) for topic in topics.values() for paragraph in topic.split("\n\n")
    )
    return [word for paragraph in dict.fromkeys(paragraphs) for word in paragraph]


def read_text_file(file: Path) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"{file} cannot be read: {error.strerror}.")
    except UnicodeDecodeError as error:
        sys.exit(f"{file} is not UTF-8 text: byte {error.start} cannot be decoded. Save it as UTF-8.")
    if "\0" in text:
        sys.exit(f"{file} is not UTF-8 text: it contains NUL bytes. Save it as UTF-8.")
    words = split_words(text)
    if len(words) < _MIN_WORD_COUNT:
        sys.exit(f"{file} is empty or too short: it has {len(words)} words, but training needs {_MIN_WORD_COUNT}.")
    return text


def split_words(text: str) -> list[str]:
    """Splits `text` into lower-case words and punctuation. A run of one symbol, such as "====", is one word."""
    normalized = unicodedata.normalize("NFC", _FORMAT_CHARACTER_PATTERN.sub("", text)).lower()
    return [match[0] for match in _WORD_PATTERN.finditer(normalized)]


def _split_words_legacy(text: str) -> list[str]:
    """Splits `text` as version 0.1.0 did. The default text, which is English, uses this so its checkpoints resume."""
    return [match[0] for match in re.finditer(r"\w+|([^\w\s])\1*", unicodedata.normalize("NFC", text).lower())]


def explain_tokenizer_mismatch(text: str, context_size: int, saved_hash: str) -> str | None:
    """Returns an error message if `saved_hash` is the hash of `text` under version 0.1.0's tokeniser, or else None."""
    train, test, _ = _encode_datasets(_split_words_legacy(text), context_size)
    if hash_datasets(train, test) != saved_hash:
        return None
    return (
        "this text now splits into words differently, as version 0.1.0 split them at combining and invisible marks. "
        "Use a new checkpoint directory."
    )


def build_datasets(words: list[str], context_size: int) -> tuple[Dataset, Dataset, int]:
    """Returns the training set, the test set and the vocabulary size. An input is the `context_size` preceding words.

    Every tenth passage is held out. Words that occur less than twice in the training set share the ID 0.
    """
    train, test, vocabulary_size = _encode_datasets(words, context_size)
    if vocabulary_size == 1:
        sys.exit("No word occurs twice in the training set, so there is nothing to learn. Use a longer text.")
    return train, test, vocabulary_size


def _encode_datasets(words: list[str], context_size: int) -> tuple[Dataset, Dataset, int]:
    passage_length = min(_MAX_PASSAGE_LENGTH, len(words) // 10)
    held_out = np.arange(len(words)) // passage_length % 10 == 9
    counts = collections.Counter(word for word, is_test in zip(words, held_out, strict=True) if not is_test)
    known_words = [word for word, count in counts.most_common(_MAX_VOCABULARY_SIZE - 1) if count > 1]
    word_ids = {word: word_id for word_id, word in enumerate(known_words, start=1)}
    padded_ids = np.array([0] * context_size + [word_ids.get(word, 0) for word in words], np.int32)
    windows = np.lib.stride_tricks.sliding_window_view(padded_ids, context_size + 1)
    dataset = Dataset(windows[:, :-1], windows[:, -1])
    return dataset.select_rows(~held_out), dataset.select_rows(held_out), len(known_words) + 1
