import os
import re
import subprocess
import sys
from pathlib import Path

import xentops as xo


def run(example, *arguments):
    script = Path(__file__).parents[1] / "examples" / example
    env = {**os.environ, "PYTHONPATH": str(Path(xo.__file__).parents[1])}
    return subprocess.check_output([sys.executable, script, *arguments], env=env, text=True)


def test_sinkhorn_gives_scipys_plan():
    output = run("sinkhorn.py", "--points=60", "--steps=30")
    assert float(re.search(r"differ by (\S+)", output)[1]) < 1e-12


def test_training_from_files_on_a_cluster():
    output = run("dask_out_of_core.py", "--gigabytes=0.05", "--steps=2")
    first, second = map(float, re.findall(r"loss ([\d.]+)", output))
    assert first == 4.6052  # log(100)
    assert second < 3
