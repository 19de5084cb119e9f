import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import xentops as xo

from .processes import SANITIZED


def run(example, *arguments, **options):
    script = Path(__file__).parents[1] / "examples" / example
    env = {**os.environ, "PYTHONPATH": str(Path(xo.__file__).parents[1])}
    return subprocess.check_output(
        [sys.executable, script, *arguments], env=env, text=True, **options
    )


def test_sinkhorn_gives_scipys_plan():
    output = run("sinkhorn.py", "--points=60", "--steps=30")
    assert float(re.search(r"differ by (\S+)", output)[1]) < 1e-12


def test_training_from_files_on_a_cluster():
    room = ["--worker-megabytes=4000"] if SANITIZED else []
    output = run("dask_out_of_core.py", "--gigabytes=0.05", "--steps=2", *room)
    first, second = map(float, re.findall(r"loss ([\d.]+)", output))
    assert first == 4.6052  # log(100)
    assert second < 3


@pytest.mark.parametrize(
    ("example", "argument", "message"),
    [
        ("sinkhorn.py", "--points=0", "must be finite and above 0"),
        ("sinkhorn.py", "--epsilon=nan", "must be finite and above 0"),
        ("dask_out_of_core.py", "--gigabytes=1e12", "GB free"),
        ("dask_out_of_core.py", "--worker-megabytes=50", "must be at least"),
    ],
)
def test_bad_arguments_are_named(example, argument, message):
    with pytest.raises(subprocess.CalledProcessError) as failure:
        run(example, argument, stderr=subprocess.PIPE)
    assert failure.value.returncode == 2
    assert message in failure.value.stderr
