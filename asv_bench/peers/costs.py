"""What options, hard values, neighbouring sizes and a single thread cost against a plain call."""

import itertools
import statistics

import xentops as xo

from ..benchmarks.core import TILINGS
from ..benchmarks.inputs import LOSS_OPTIONS, OPTIONS, make_call
from .core import describe
from .harness import median_seconds, table_line

FUNCTIONS = ["softmax", "cross_entropy_and_grad"]
CHANGES = [
    *(("option", option) for option in OPTIONS + LOSS_OPTIONS),
    *(("values", values) for values in ("spread", "masked", "confident")),
    ("threads", 1),
]
# Class counts on both sides of each place where the tiling changes.
NEIGHBOURS = [2, 4, 6, 8, 16, 32, 48, 64, 128, 1024, 4096, 16_384, 65_536, 262_144]
VALUES = 2_000_000


def ratio(function, plain, changed):
    """Return the median ratio of the two settings' times, taking turns."""
    default = xo.get_num_threads()
    calls = [make_call(function, settings, reuse_output=True) for settings in (plain, changed)]
    ratios = []
    for _ in range(3):
        before = median_seconds(calls[0], 0.01)
        xo.set_num_threads(changed.get("threads", default))
        ratios.append(median_seconds(calls[1], 0.01) / before)
        xo.set_num_threads(default)
    return statistics.median(ratios)


def step_to_next_size(function, classes, axis):
    rows = VALUES // classes
    sizes = [(rows, n) if axis else (n, rows) for n in (classes, classes + 1)]
    settings = [{"shape": shape, "axis": axis, "dtype": "float32"} for shape in sizes]
    per_value = ratio(function, *settings) * classes / (classes + 1)
    return max(per_value, 1 / per_value)


def main():
    cases = [{"shape": shape, "axis": axis, "dtype": "float32"} for shape, axis in TILINGS]
    print("Time with `out=` over that of the plain call: softmax / loss and gradient.\n")
    print(table_line("Change", *(describe(**case) for case in cases)))
    print(table_line("---", *["---:"] * len(cases)))
    for name, value in CHANGES:
        functions = FUNCTIONS[value in LOSS_OPTIONS :]
        cells = [
            " / ".join(f"{ratio(f, case, {**case, name: value}):.2f}" for f in functions)
            for case in cases
        ]
        print(table_line(f"{name}: {value}", *cells))
    print()
    for function, axis in itertools.product(FUNCTIONS, (1, 0)):
        step, classes = max((step_to_next_size(function, n, axis), n) for n in NEIGHBOURS)
        print(
            f"- {function}, axis {axis}: one more class changes the time per value by at most "
            f"{step:.2f}x (from {classes} classes)"
        )


if __name__ == "__main__":
    main()
