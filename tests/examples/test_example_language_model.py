import re
import unicodedata

import matplotlib.image
import numpy as np
import pytest
import train_language_model
from common import bigram, corpus
from common.training import Dataset
from example_files import TEXT_PATH, TINY_LANGUAGE_MODEL_ARGS, get_exit_message

REFERENCE_TEXT = TEXT_PATH.read_text("utf-8")


def test_beats_the_bigram_model_on_the_default_text(capsys):
    train_language_model.main(["--optimizer", "adagrad", "--epochs", "2"])
    match = re.search(r"\nbigram perplexity: (\d+\.\d)\ntest perplexity: (\d+\.\d)\n\Z", capsys.readouterr().out)
    assert 1 < float(match[2]) < float(match[1])


def test_scaled_sgd_learns_and_plots(tmp_path, capsys):
    plot_path = tmp_path / "curves.png"
    train_language_model.main([*TINY_LANGUAGE_MODEL_ARGS, "--optimizer", "scaled_sgd", "--plot", str(plot_path)])
    losses = [float(loss) for loss in re.findall(r"training loss ([\d.]+)", capsys.readouterr().out)]
    assert losses[-1] < losses[0] - 0.1
    assert matplotlib.image.imread(plot_path).std() > 0.05


def test_seed_determines_output(capsys):
    def capture_output(seed):
        train_language_model.main([*TINY_LANGUAGE_MODEL_ARGS, "--epochs", "2", "--seed", seed])
        return capsys.readouterr().out

    assert capture_output("1") == capture_output("1") != capture_output("2")


@pytest.mark.parametrize(
    "file_bytes",
    [
        REFERENCE_TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        unicodedata.normalize("NFD", REFERENCE_TEXT).encode(),
        REFERENCE_TEXT.strip().encode(),
    ],
    ids=["windows", "decomposed accents", "no trailing newline"],
)
def test_tokens_do_not_depend_on_bom_newlines_or_normalization(tmp_path, file_bytes):
    (tmp_path / "text.txt").write_bytes(file_bytes)
    words = corpus.split_words(corpus.read_text_file(tmp_path / "text.txt"))
    assert words[:8] == ["the", "baker", "opens", "the", "café", "at", "six", ","]
    assert words == corpus.split_words(REFERENCE_TEXT)


@pytest.mark.parametrize(
    "sentence",
    [
        "हिन्दी किताब पढ़ती है ।",
        "தமிழ் மொழி",
        "كَتَبَ الْوَلَدُ",
        "שָׁלוֹם עוֹלָם",
        "น้ำ ที่นี่",
        "می\u200cخواهم بروم",
        "ẹ́kọ́ x² ½ snake_case",
        "👩\u200d🔬 👍🏽 🇮🇳 ❤\ufe0f",
    ],
    ids=["hindi", "tamil", "arabic", "hebrew", "thai", "persian", "latin", "emoji"],
)
@pytest.mark.parametrize("normalization_form", ["NFC", "NFD"])
def test_words_are_not_split_at_combining_marks(sentence, normalization_form):
    assert (
        corpus.split_words(unicodedata.normalize(normalization_form, sentence))
        == unicodedata.normalize("NFC", sentence).split()
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("İstanbul'da", ["i\u0307stanbul", "'", "da"]),
        ("है।वह", ["है", "।", "वह"]),
        ("hy\u00adphen \u200fשלום\u200f", ["hyphen", "שלום"]),
        ("Title\n=====\n3.14?!", ["title", "=====", "3", ".", "14", "?", "!"]),
    ],
    ids=["dotted capital", "danda", "invisible marks", "punctuation"],
)
def test_punctuation_splits_words_and_invisible_marks_do_not(text, words):
    assert corpus.split_words(text) == words


def test_ascii_and_default_text_keep_legacy_tokenization(monkeypatch):
    ascii_pairs = "".join(chr(first) + chr(second) for first in range(128) for second in range(128))
    monkeypatch.setattr("pydoc_data.topics.topics", {"ascii": ascii_pairs})
    assert corpus.load_python_reference() == corpus.split_words(ascii_pairs)
    monkeypatch.setattr(
        "pydoc_data.topics.topics", {"names": "A name: साँप"}
    )  # this word occurs in Python 3.14's reference
    assert corpus.load_python_reference() == ["a", "name", ":", *"साँप"]


@pytest.mark.parametrize(
    ("file_bytes", "expected_message"),
    [
        (None, "cannot be read"),
        (b"", "is empty"),
        (b"three words only", "has 3 words"),
        (REFERENCE_TEXT.encode("cp1252"), "not UTF-8"),
        (REFERENCE_TEXT.encode("utf-16"), "not UTF-8"),
        ("plain words ".encode("utf-16-le") * 20, "not UTF-8"),
    ],
    ids=["missing", "blank", "short", "cp1252", "utf-16", "utf-16 without BOM"],
)
def test_error_names_invalid_text_file(tmp_path, file_bytes, expected_message):
    file = tmp_path / "text.txt"
    if file_bytes is not None:
        file.write_bytes(file_bytes)
    message = get_exit_message(train_language_model.main, ["--text", str(file)])
    assert message.startswith(str(file))
    assert expected_message in message


def test_repeated_paragraphs_are_dropped(monkeypatch):
    monkeypatch.setattr("pydoc_data.topics.topics", {"one": "a b\n\nc d", "two": "c\n  d\n\ne"})
    assert corpus.load_python_reference() == list("abcde")


def test_vocabulary_excludes_held_out_words():
    train, test, vocabulary_size = corpus.build_datasets(list("ab" * 9 + "zz"), context_size=2)
    assert vocabulary_size == 3
    assert train.labels.tolist() == [1, 2] * 9
    assert train.inputs[:3].tolist() == [[0, 0], [0, 1], [1, 2]]
    assert (test.inputs.tolist(), test.labels.tolist()) == ([[1, 2], [2, 0]], [0, 0])


def test_text_without_repeated_word_is_rejected():
    assert "No word occurs twice" in get_exit_message(corpus.build_datasets, [str(number) for number in range(30)], 2)


@pytest.mark.parametrize(
    ("previous_word", "expected"),
    [(0, [0.5 / 6, 1.25 / 3 + 1.5 / 6, 0.25 / 3 + 1 / 6]), (2, [1 / 6, 3 / 6, 2 / 6])],
    ids=["seen context", "new context"],
)
def test_bigram_probabilities_match_kneser_ney(previous_word, expected):
    train = Dataset(np.array([[0], [0], [0], [1]]), np.array([1, 1, 2, 1]))
    test_sets = [Dataset(np.array([[previous_word]]), np.array([next_word])) for next_word in range(3)]
    probabilities = [1 / bigram.compute_perplexity(train, test, vocabulary_size=3) for test in test_sets]
    assert probabilities == pytest.approx(expected)
    assert sum(probabilities) == pytest.approx(1)
