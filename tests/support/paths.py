"""Directories of the repository that tests read."""

from pathlib import Path

TESTS_DIRECTORY = Path(__file__).parent.parent
REPOSITORY_ROOT = TESTS_DIRECTORY.parent
DATA_DIRECTORY = TESTS_DIRECTORY / "data"
