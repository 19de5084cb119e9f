"""Run the examples in the docstrings and the manual.

Docstrings get `np` and `xo`. A page's Python blocks share one namespace in a process of their own,
and a block that starts with ``>>>`` has its output checked too.
"""

import doctest
import importlib
import inspect
import os
import pkgutil
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import xentops as xo

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^ *```(?:python|pycon)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
PEERS = ("torch", "jax", "pytensor")
MODULES = ["xentops"] + [
    module.name
    for module in pkgutil.walk_packages(xo.__path__, "xentops.")
    if not module.name.startswith("xentops._compiled")
]


def run_doctest(test):
    report = []
    results = doctest.DocTestRunner(optionflags=FLAGS).run(
        test, out=report.append, clear_globs=False
    )
    assert not results.failed, "".join(report)


def run_page(page):
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        code, line = textwrap.dedent(block[1]), text.count("\n", 0, block.start(1))
        if code.startswith(">>>"):
            test = doctest.DocTestParser().get_doctest(code, {}, page.name, str(page), line)
            test.globs = namespace
            run_doctest(test)
        else:
            exec(compile("\n" * line + code, page, "exec"), namespace)


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name):
    module = importlib.import_module(name)
    for public in xo.__all__:  # once loaded, a public function counts as the top level's
        getattr(xo, public)
    for test in doctest.DocTestFinder().find(module, globs={"np": np, "xo": xo}):
        run_doctest(test)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_page(page, tmp_path):
    for peer in PEERS:
        if re.search(rf"^(>>> )?(import|from) {peer}\b", page.read_text(), re.MULTILINE):
            pytest.importorskip(peer)
    result = subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning", __file__, page],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(Path(xo.__file__).parents[1])},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_reference_has_every_signature():
    text = " ".join((ROOT / "docs/api.md").read_text().replace('"', "'").split())
    text = text.replace("OPTIONS)", re.search(r"OPTIONS: (.*?) `", text)[1] + ")")
    for prefix, module in ((" ", xo), (" special.", xo.special)):
        for name in module.__all__:
            if inspect.isfunction(function := getattr(module, name)):
                parameters = inspect.signature(function).parameters.values()
                bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
                assert f"{prefix}{name}{bare}".replace(repr(np.float64), "np.float64") in text


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
