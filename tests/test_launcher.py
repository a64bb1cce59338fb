"""`python -m jaxlayers PROGRAM` runs a program as `python PROGRAM` does."""

import json
import os
import subprocess
import sys
import zipfile

import pytest
from support.paths import REPOSITORY_ROOT

EXIT_STATUS = 7
PROGRAM = f"""
import atexit, json, pickle, sys

class Checkpoint:
    pass

spec = __spec__ and [__spec__.name, __spec__.origin, __spec__.parent, type(__spec__.loader).__name__]
description = dict(file=__file__, name=__name__, package=__package__, spec=spec, argv=sys.argv[:], path=sys.path[:])

@atexit.register
def save_checkpoint():
    is_restored = type(pickle.loads(pickle.dumps(Checkpoint()))) is Checkpoint
    print(json.dumps(dict(description, is_restored=is_restored)))

sys.exit({EXIT_STATUS})
"""
COMMANDS = {
    "relative script": ["sub/train.py"],
    "module": ["-m", "package.train"],
    "package": ["-m", "package"],
    "directory": ["sub"],
    "zip": ["sub/train.zip"],
}


@pytest.fixture
def program_directory(tmp_path):
    for name in ("sub", "package"):
        (tmp_path / name).mkdir()
        for file_name in ("train.py", "__main__.py"):
            (tmp_path / name / file_name).write_text(PROGRAM)
    (tmp_path / "package" / "__init__.py").touch()
    with zipfile.ZipFile(tmp_path / "sub" / "train.zip", "w") as archive:
        archive.writestr("__main__.py", PROGRAM)
    return tmp_path


def run_python(arguments, directory):
    """Returns the exit status, and the description of the program that its atexit handler prints."""
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY_ROOT)}
    command = [sys.executable, *arguments, "-v", "--", "two words"]
    process = subprocess.run(command, cwd=directory, env=environment, stdout=subprocess.PIPE, text=True, timeout=120)
    return process.returncode, json.loads(process.stdout or "null")


@pytest.mark.parametrize("kind", COMMANDS)
def test_launcher_matches_plain_python(kind, program_directory):
    expected = status, description = run_python(COMMANDS[kind], program_directory)
    assert (status, description["is_restored"]) == (EXIT_STATUS, True)
    assert run_python(["-m", "jaxlayers", *COMMANDS[kind]], program_directory) == expected
