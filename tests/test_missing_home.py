"""The library works for a user with no HOME and no passwd entry, as in many containers."""

import json
import os
import subprocess
import sys

from support.paths import REPOSITORY_ROOT

SCRIPT = """
import json, os, pwd, sys
from unittest import mock

pwd.getpwuid = mock.Mock(side_effect=KeyError("uid not found"))
assert os.path.expanduser("~") == "~"
written_paths = []

def record_write(event, arguments):
    if event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        written_paths.append(str(arguments[0]))

sys.addaudithook(record_write)

import jax, numpy as np
import jaxlayers as jl

def apply_layers(x):
    return jl.conv(x, w), jl.lrn(x, alpha=0.0), jl.max_pool(x, 2), jl.avg_pool(x, 2), jl.dense(x, w[0, 0])

def tune_layer():
    report = jl.autotune(jl.lrn, x[0, 0])
    return {"steps": [row.step for row in report.rows], "text": str(report)}

x, w = np.ones((2, 16, 16, 8), np.float32), np.ones((3, 3, 8, 8), np.float32)
values = [np.unique(np.asarray(y)).tolist() for y in jax.jit(apply_layers)(x)]
reports = [tune_layer(), tune_layer()]
os.environ["JAXLAYERS_CACHE_DIR"] = "~/cache"
reports.append(tune_layer())
print(json.dumps({"values": values, "reports": reports, "written_paths": written_paths}))
"""


def test_layers_and_autotune_work_and_write_nothing(tmp_path):
    removed_names = {"HOME", "XDG_CACHE_HOME", "JAXLAYERS_CACHE_DIR"}
    environment = {name: value for name, value in os.environ.items() if name not in removed_names}
    environment |= {"PYTHONPATH": str(REPOSITORY_ROOT), "JAX_PLATFORMS": "cpu", "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-B", "-c", SCRIPT]
    output = json.loads(subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=120))
    assert output["values"] == [[72], [1], [1], [1], [8]]
    first, *later_reports = output["reports"]
    assert first["steps"] == ["forward"]
    assert "Set JAXLAYERS_CACHE_DIR" in first["text"]
    assert ["timed earlier" in report["text"] for report in later_reports] == [True, True]
    # From Python 3.15, multiprocessing, which tqdm uses, creates and deletes probe files in TMPDIR.
    assert [path for path in output["written_paths"] if not path.startswith(str(tmp_path))] == []
    assert list(tmp_path.iterdir()) == []
