"""Run the suites, save their tables under build/peers/, and put their summaries in the manual.

A page receives figures between `<!-- name -->` and the next `<!-- end -->`.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from . import chart
from .harness import table_line

ROOT = Path(__file__).parents[2]
TABLES = ROOT / "build/peers"
CORE_TIMES = TABLES / "core.json"
DRAW = {"SWEEP_SEED": "20270104"}
# A suite's module with its arguments.
SUITES = {
    "core": ["core", "--json", CORE_TIMES],
    "avx2": ["core", "--libraries", "^xentops$|PyTorch", "--seconds", "0.04", "--avx2"],
    "sweep": ["sweep", "--seconds", "0.03"],
    "models": ["models"],
    "models-avx2": ["models", "--cases", "^models", "--avx2"],
    "few-classes": ["few_classes", "--libraries", "."],
    "entropy": ["entropy"],
    "binary-and-kl": ["binary_and_kl"],
    "choosing": ["choosing"],
    "segments": ["segments"],
    "chains": ["chains"],
    "linear": ["linear", "--rounds", "1"],
    "windows": ["windows", "--seconds", "0.04"],
    "dask": ["stack"],
    "costs": ["costs"],
    "alternation": ["alternation"],
    "accuracy": ["accuracy"],
}
SUMMARY = re.compile(r"^- (.*): geometric mean (.*), least (.*), behind in (.*)$", re.MULTILINE)


def rewrite(page, name, change):
    """Replace the marked text of a page with `change` of it."""
    path, marked = ROOT / page, re.compile(rf"(<!-- {name} -->\n)(.*?)(<!-- end -->)", re.DOTALL)
    path.write_text(marked.sub(lambda m: f"{m[1]}{change(m[2]).strip()}\n{m[3]}", path.read_text()))


def with_summary(table, suite, output):
    """Return the summary table with one suite's rows taken from its output."""
    header, rule, *old = table.splitlines()
    new = [table_line(suite, *cells) for cells in SUMMARY.findall(output)]
    rows = [
        row
        for name in SUITES
        for row in (new if name == suite else old)
        if row.startswith(table_line(name))
    ]
    return "\n".join([header, rule, *rows])


def publish(suite, output):
    (TABLES / f"{suite}.md").write_text(output)
    rewrite("docs/performance.md", "summary", lambda table: with_summary(table, suite, output))
    if suite == "accuracy":
        rewrite("docs/accuracy.md", "accuracy", lambda _: output)
    if suite == "core":
        results = json.loads(CORE_TIMES.read_text())
        chart.draw(results, ROOT / "docs/images/speed.png")
        rewrite("README.md", "headline", lambda _: chart.headline(results))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"all by default: {', '.join(SUITES)}")
    TABLES.mkdir(parents=True, exist_ok=True)
    for suite in parser.parse_args().suites or SUITES:
        module, *arguments = SUITES[suite]
        command = [sys.executable, "-m", f"asv_bench.peers.{module}", *arguments]
        env = DRAW | dict(os.environ)
        output = subprocess.check_output(command, cwd=ROOT, env=env, text=True)
        print(f"## {suite}\n\n{output}", flush=True)
        publish(suite, output)


if __name__ == "__main__":
    main()
