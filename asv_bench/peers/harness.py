"""Time a suite's cases in one process per library, and tabulate the results.

A suite is a module with `CASES`, a list of `Case`, and `LIBRARIES`, which maps a column's name to a
function that takes a case and returns the call to time, or None if the library lacks it. Columns
that start with "xentops" are ours, "floor" is a lower bound, and the others are peers.
`INTERFACES` may name columns of ours that get a summary over all cases.
"""

from __future__ import annotations

import argparse
import importlib
import json
import multiprocessing
import re
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

Times = dict[str, float]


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


def _serve(suite: str, library: str, pipe: Connection) -> None:
    build = importlib.import_module(suite).LIBRARIES[library]
    call = None
    for request in iter(pipe.recv, None):
        if not isinstance(request, Case):
            seconds = median_seconds(call, request)
            settle()
            pipe.send(seconds)
            continue
        call = None  # frees the last case's arrays first
        try:
            if call := build(request):
                call()
        except ImportError as error:
            print(f"{library} is left out: {error}", file=sys.stderr)
            build = lambda _case: None  # noqa: E731
        settle()
        pipe.send(call is not None)


def measure(
    suite: str, cases: Sequence[Case], libraries: Sequence[str], rounds: int, budget: float
) -> Iterator[tuple[Case, Times]]:
    """Yield each case with the libraries' median seconds over alternating rounds."""
    context = multiprocessing.get_context("spawn")
    pipes = {}
    for library in libraries:
        pipes[library], theirs = context.Pipe()
        context.Process(target=_serve, args=(suite, library, theirs)).start()
        theirs.close()

    def ask(library: str, request: Any) -> Any:
        pipes[library].send(request)
        return pipes[library].recv()

    try:
        for case in cases:
            samples: dict[str, list[float]] = {name: [] for name in libraries if ask(name, case)}
            for _ in range(rounds):
                for library, seconds in samples.items():
                    seconds.append(ask(library, budget))
            yield case, {name: statistics.median(s) for name, s in samples.items() if s}
    finally:
        for pipe in pipes.values():
            pipe.send(None)


def peer_ratios(times: Times, ours: str = "xentops") -> Times:
    """Return each peer's time over ours. ONNX Runtime reuses its output, so it meets `out=`."""
    reusing = "xentops out=" if ours == "xentops" and "xentops out=" in times else ours
    return {
        name: seconds / times[reusing if name == "ONNX Runtime" else ours]
        for name, seconds in times.items()
        if ours in times and not name.startswith(("xentops", "floor"))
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


def main(suite: str) -> None:
    """Run a suite from the command line and print its Markdown table."""
    module = importlib.import_module(suite)
    parser = argparse.ArgumentParser(description=module.__doc__)
    parser.add_argument("-k", "--cases", default="", help="regex on 'function label'")
    parser.add_argument("-l", "--libraries", default="", help="regex on the column names")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.08, help="per library and round")
    parser.add_argument("--json", type=Path, help="also save the times here")
    args = parser.parse_args()
    cases = [c for c in module.CASES if re.search(args.cases, f"{c.function} {c.label}")]
    libraries = [name for name in module.LIBRARIES if re.search(args.libraries, name)]

    print("Median microseconds; the speed-up is over the fastest peer.\n")
    print(table_line("Function", "Case", *libraries, "Speed-up"))
    print(table_line("---", "---", *["---:"] * (len(libraries) + 1)))
    saved, ratios, interfaces = [], defaultdict(list), defaultdict(list)
    for case, times in measure(suite, cases, libraries, args.rounds, args.seconds):
        saved.append({"function": case.function, "label": case.label, "times": times})
        if ratio := speed_up(times):
            ratios[case.function].append(ratio)
        for column in getattr(module, "INTERFACES", ()):
            if own := speed_up(times, column):
                interfaces[f'every case of "{column}"'].append(own)
        cells = [microseconds(times.get(name)) for name in libraries]
        print(table_line(*case[:2], *cells, f"{ratio:.1f}x" if ratio else ""), flush=True)
    print()
    for name, values in (ratios | interfaces).items():
        print(summary(name, values))
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps(saved))
