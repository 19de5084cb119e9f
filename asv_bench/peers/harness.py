"""Time a suite's cases in one process per library, and tabulate the results.

A suite is a module with `CASES`, a list of `Case`, and `LIBRARIES`, which maps a column's name to a
function that takes a case and returns the call to time, or None if the library lacks it. Columns
that start with "xentops" are ours, "floor" is a lower bound, and the others are peers.
It may also have:

- `INTERFACES`, columns of ours that get a summary over all cases;
- `ENVIRONMENTS`, the environment variables of some columns' processes;
- `USUAL_LIBRARIES`, a regex on the columns that run unless others are asked for;
- `CHECKED`, to compare the results, and the times of the first calls.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import json
import multiprocessing
import os
import re
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from .digests import difference, digest, tolerance
from .settings import AVX2

Times = dict[str, float]
# By library: "seconds", "first" for the first call's seconds, and "result", a digest if CHECKED.
Runs = dict[str, dict[str, Any]]


class Case(NamedTuple):
    function: str
    label: str
    settings: dict[str, Any]


def median_seconds(call: Any, budget: float) -> float:
    """Time batches of calls for about `budget` seconds."""
    start = time.perf_counter()
    call()
    call()
    batch = max(1, int(budget / 10 / (time.perf_counter() - start)))
    samples: list[float] = []
    while len(samples) < 3 or time.perf_counter() - start < budget:
        before = time.perf_counter()
        for _ in range(batch):
            call()
        samples.append((time.perf_counter() - before) / batch)
    return statistics.median(samples)


def settle() -> None:
    """Wait until this process's idle threads stop spinning; BLAS's take a tenth of a second."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return


@functools.cache
def warm_up_blas() -> None:
    """A new process's BLAS threads can share one CPU until the scheduler has seen them busy."""
    matrix, end = np.ones((500, 500)), time.perf_counter() + 1.5
    while time.perf_counter() < end:
        matrix @ matrix


def _first_run(call: Any, checked: bool) -> dict[str, Any]:
    start = time.perf_counter()
    result = call()
    return {"first": time.perf_counter() - start, "result": digest(result) if checked else None}


def _serve(suite: str, library: str, pipe: Connection) -> None:
    module = importlib.import_module(suite)
    build, call = module.LIBRARIES[library], None
    for request in iter(pipe.recv, None):
        if not isinstance(request, Case):
            seconds = median_seconds(call, request)
            settle()
            pipe.send(seconds)
            continue
        call = run = None  # frees the last case's arrays first
        try:
            if call := build(request):
                run = _first_run(call, getattr(module, "CHECKED", False))
        except ImportError as error:
            print(f"{library} is left out: {error}", file=sys.stderr)
            build = lambda _case: None  # noqa: E731
        except Exception as error:  # the other cases are still worth their figures
            run = {"error": f"{library} failed on {request.label}: {error!r}"}
        settle()
        pipe.send(run)


def measure(
    suite: str, plan: Sequence[tuple[Case, Sequence[str]]], rounds: int, budget: float
) -> Iterator[tuple[Case, Runs]]:
    """Yield each case with its libraries' runs, which are timed in alternating rounds."""
    context = multiprocessing.get_context("spawn")
    environments = getattr(importlib.import_module(suite), "ENVIRONMENTS", {})
    pipes = {}
    for library in {library for _, libraries in plan for library in libraries}:
        pipes[library], theirs = context.Pipe()
        with patch.dict(os.environ, environments.get(library, {})):
            context.Process(target=_serve, args=(suite, library, theirs)).start()
        theirs.close()

    def ask(library: str, request: Any) -> Any:
        pipes[library].send(request)
        return pipes[library].recv()

    try:
        for case, libraries in plan:
            runs = {name: ask(name, case) or {} for name in libraries}
            samples: dict[str, list[float]] = {name: [] for name in runs if "first" in runs[name]}
            for _ in range(rounds):
                for library, seconds in samples.items():
                    seconds.append(ask(library, budget))
            for library, seconds in samples.items():
                runs[library]["seconds"] = statistics.median(seconds)
            yield case, runs
    finally:
        for pipe in pipes.values():
            pipe.send(None)


def column(runs: Runs, field: str) -> dict[str, Any]:
    return {name: run[field] for name, run in runs.items() if field in run}


def is_peer(library: str) -> bool:
    return not library.startswith(("xentops", "floor"))


def peer_ratios(times: Times, ours: str = "xentops") -> Times:
    """Return each peer's time over ours. ONNX Runtime reuses its output, so it meets `out=`."""
    reusing = "xentops out=" if ours == "xentops" and "xentops out=" in times else ours
    return {
        name: seconds / times[reusing if name == "ONNX Runtime" else ours]
        for name, seconds in times.items()
        if ours in times and is_peer(name)
    }


def speed_up(times: Times, ours: str = "xentops") -> float | None:
    return min(peer_ratios(times, ours).values(), default=None)


def fastest_peer(times: Times) -> str:
    ratios = peer_ratios(times)
    return min(ratios, key=ratios.__getitem__)


def summary(name: str, ratios: Sequence[float]) -> str:
    behind = sum(round(ratio, 1) < 1 for ratio in ratios)
    return (
        f"- {name}: geometric mean {statistics.geometric_mean(ratios):.1f}x, "
        f"least {min(ratios):.1f}x, behind in {behind} of {len(ratios)}"
    )


def microseconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    value = seconds * 1e6
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def table_line(*cells: str) -> str:
    return "| " + " | ".join(cells) + " |"


def parse_arguments(module: Any) -> argparse.Namespace:
    usual = getattr(module, "USUAL_LIBRARIES", "")
    parser = argparse.ArgumentParser(description=module.__doc__)
    parser.add_argument("-k", "--cases", default="", help="regex on 'function label'")
    parser.add_argument("-l", "--libraries", default=usual, help="regex on the column names")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.08, help="per library and round")
    parser.add_argument("--avx2", action="store_true", help="hold the libraries to AVX2")
    parser.add_argument("--json", type=Path, help="also save the times here")
    parser.add_argument(
        "--peers",
        type=Path,
        help="for tuning: reuse the peers' runs in this file, and add new ones",
    )
    return parser.parse_args()


def run_cases(suite: str, libraries: list[str], args: Any) -> Iterator[tuple[Case, Runs]]:
    """Yield the chosen cases with their runs, measuring those that `args.peers` lacks."""
    stored = json.loads(args.peers.read_text()) if args.peers and args.peers.exists() else {}

    def known(case: Case) -> Runs:
        return stored.setdefault(f"{case.function} {case.label}{' AVX2' * args.avx2}", {})

    plan = [
        (case, [name for name in libraries if name not in known(case)])
        for case in importlib.import_module(suite).CASES
        if re.search(args.cases, f"{case.function} {case.label}")
    ]
    os.environ.update(AVX2 if args.avx2 else {})
    for case, runs in measure(suite, plan, args.rounds, args.seconds):
        yield case, {name: (known(case) | runs)[name] for name in libraries}
        if args.peers and (new := {name: run for name, run in runs.items() if is_peer(name)}):
            known(case).update(new)
            args.peers.write_text(json.dumps(stored))


def check(case: Case, runs: Runs, faults: list[str]) -> list[str]:
    """Return the cells for our first call and our results, and note results that differ."""
    firsts, results = column(runs, "first"), column(runs, "result")
    if not (ratio := speed_up(firsts)):
        return [microseconds(firsts.get("xentops")), "", ""]
    ours = results.pop("xentops")
    worst = np.max([difference(ours, theirs) for theirs in results.values()])
    if not worst <= tolerance(ours):
        faults.append(f"the results of {case.label} differ by {worst:.0e}")
    return [microseconds(firsts["xentops"]), f"{ratio:.1f}x", f"{worst:.0e}"]


def main(suite: str) -> None:
    """Run a suite from the command line and print its Markdown table."""
    module = importlib.import_module(suite)
    args = parse_arguments(module)
    libraries = [name for name in module.LIBRARIES if re.search(args.libraries, name)]
    checks = ["First call", "Its speed-up", "Difference"] * getattr(module, "CHECKED", False)

    print("Median microseconds; the speed-up is over the fastest peer.\n")
    print(table_line("Function", "Case", *libraries, "Speed-up", *checks))
    print(table_line("---", "---", *["---:"] * (len(libraries) + 1 + len(checks))))
    saved, faults, ratios, interfaces = [], [], defaultdict(list), defaultdict(list)
    for case, runs in run_cases(suite, libraries, args):
        times = column(runs, "seconds")
        faults += column(runs, "error").values()
        saved.append({"function": case.function, "label": case.label, "times": times})
        if ratio := speed_up(times):
            ratios[case.function].append(ratio)
        for interface in getattr(module, "INTERFACES", ()):
            if own := speed_up(times, interface):
                interfaces[f'every case of "{interface}"'].append(own)
        cells = [microseconds(times.get(name)) for name in libraries]
        cells += [f"{ratio:.1f}x" if ratio else "", *(check(case, runs, faults) if checks else ())]
        print(table_line(*case[:2], *cells), flush=True)
    print()
    for name, values in (ratios | interfaces).items():
        print(summary(name, values))
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps(saved))
    if faults:
        sys.exit("\n".join(faults))
