"""Run the suites, and write their figures into the manual and the README.

Each section replaces the text between its `<!-- name -->` and the next `<!-- end -->`.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from . import chart

ROOT = Path(__file__).parents[2]
CORE_TIMES = ROOT / "build/core-times.json"
DRAW = {"SWEEP_SEED": "20270104"}
AVX2 = {"XENTOPS_SIMD": "avx2", "ATEN_CPU_CAPABILITY": "avx2"}
# A section's module with its arguments, and its environment variables.
SECTIONS = {
    "core": (["core", "--json", CORE_TIMES], {}),
    "avx2": (["core", "--libraries", "^xentops$|PyTorch", "--seconds", "0.04"], AVX2),
    "sweep": (["sweep", "--seconds", "0.03"], {}),
    "costs": (["costs"], {}),
    "alternation": (["alternation"], {}),
    "lazy": (["lazy"], {}),
    "linear": (["linear", "--rounds", "1"], {}),
    "windows": (["windows", "--seconds", "0.04"], {}),
    "dask": (["stack"], {}),
    "accuracy": (["accuracy"], {}),
}
LONG_TABLE = re.compile(r"(?:^\|.*\n){25,}", re.MULTILINE)


def write_section(name, text):
    section = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    text = LONG_TABLE.sub(r"<details><summary>Every case</summary>\n\n\g<0>\n</details>\n", text)
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        page.write_text(section.sub(lambda m: f"{m[1]}{text.strip()}\n{m[2]}", page.read_text()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"all by default: {', '.join(SECTIONS)}")
    for name in parser.parse_args().sections or SECTIONS:
        (module, *arguments), variables = SECTIONS[name]
        command = [sys.executable, "-m", f"asv_bench.peers.{module}", *arguments]
        env = DRAW | dict(os.environ) | variables
        text = subprocess.check_output(command, cwd=ROOT, env=env, text=True)
        print(f"## {name}\n\n{text}", flush=True)
        write_section(name, text)
        if name == "core":
            results = json.loads(CORE_TIMES.read_text())
            chart.draw(results, ROOT / "docs/images/speed.png")
            write_section("headline", chart.headline(results))


if __name__ == "__main__":
    main()
