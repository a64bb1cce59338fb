"""Parses the examples' command-line options."""

import argparse
import importlib.util
import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

_PLOT_SUFFIXES = (".png", ".jpg", ".jpeg", ".svg", ".pdf")


class ArgumentParser(argparse.ArgumentParser):
    """Reports an invalid option in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")

    def add_integer_option(self, name: str, default: int, description: str, minimum: int = 1) -> None:
        help_text = f"{description} (default: {default})"
        self.add_argument(name, type=_make_integer_parser(minimum), default=default, metavar="N", help=help_text)


def create_training_parser(description: str | None, default_epochs: int) -> ArgumentParser:
    """Returns a parser for `--plot` and the options that `training.fit_model` reads."""
    parser = ArgumentParser(description=description)
    parser.add_integer_option("--epochs", default_epochs, "total epochs, including those in the checkpoint")
    parser.add_integer_option("--seed", 0, "seeds the weights, the shuffling and dropout", minimum=0)
    parser.add_argument(
        "--checkpoint", type=_parse_checkpoint_directory, metavar="DIR", help="save each epoch here, and resume"
    )
    parser.add_argument("--plot", type=_parse_plot_path, metavar="FILE", help="plot the results to this image file")
    parser.add_argument("--autotune", action="store_true", help="autotune the layers before a new run")
    return parser


def parse_path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).expanduser()


def require_module(module: str, feature: str) -> None:
    if importlib.util.find_spec(module) is None:
        sys.exit(f"{feature} needs {module}, which is not installed. {_format_install_hint()}")


def _format_install_hint() -> str:
    """Returns the pip command for the `examples` extra.

    It installs by path, since jaxlayers is not on PyPI, and names this interpreter, since `pip` may belong to another.
    """
    repository_root = Path(__file__).resolve().parents[2]
    pip_command = [sys.executable, "-m", "pip", "install"]
    if (repository_root / "pyproject.toml").is_file() and (repository_root / "jaxlayers").is_dir():
        return f"Run: {shlex.join([*pip_command, f'{repository_root}[examples]'])}"
    return f"In your clone of jaxlayers, run: {shlex.join([*pip_command, '.[examples]'])}"


def _make_integer_parser(minimum: int, maximum: int = 2**31 - 1) -> Callable[[str], int]:
    def parse_integer(text: str) -> int:
        if not text.isdecimal() or not minimum <= int(text) <= maximum:
            raise argparse.ArgumentTypeError(f"expected an integer from {minimum} to {maximum}, but got {text!r}")
        return int(text)

    return parse_integer


def _parse_checkpoint_directory(text: str) -> Path:
    require_module("orbax", "--checkpoint")
    require_module("filelock", "--checkpoint")
    return parse_path(text).resolve()  # Orbax takes only absolute paths


def _parse_plot_path(text: str) -> Path:
    """Validates the plot path `text` up front, because the file is written only after training."""
    require_module("matplotlib", "--plot")
    file = parse_path(text)
    if file.suffix.lower() not in _PLOT_SUFFIXES:
        raise argparse.ArgumentTypeError(f"{file} must end in one of {', '.join(_PLOT_SUFFIXES)}")
    if not file.parent.is_dir():
        raise argparse.ArgumentTypeError(f"the directory {file.parent} does not exist")
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{file} cannot be written")
    return file
