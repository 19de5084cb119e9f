"""Fit the polynomials of the elementary functions, and write them to polynomials.pxd.

Each fit minimises the largest relative error that it causes in the function that uses it, by
Remez's exchange on a grid. The comments that it writes give that error in units of rounding.
"""

from itertools import groupby
from pathlib import Path

import mpmath as mp
import numpy as np

mp.mp.dps = 60
OUTPUT = Path(__file__).parents[1] / "xentops/kernels/simd/polynomials.pxd"
GRID_POINTS = 400
HALF_LN2 = mp.log(2) / 2 * 1.001  # with room for the rounding of the reduction
LOG_END = (3 - mp.sqrt(8)) ** 2 * 1.001


def exp_rest(x):
    return (mp.expm1(x) - x) / x**2, x**2 / mp.exp(x)


def log_rest(x):
    return (2 * mp.atanh(mp.sqrt(x)) / mp.sqrt(x) - 2) / x, x / 2


def power_rest(x):
    return (log_rest(x)[0] - mp.mpf(2) / 3) / x, x**2 / 2


def erf_rest(x):
    return mp.log(mp.erfc(x)) / x + 1, x * mp.erfc(x) / mp.erf(x)


# name: (what it fits, x -> (value, weight), start, (end, degree) for float32 and for float64)
EXP = "(exp(x) - 1 - x) / x**2"
LOG = "(2 atanh(s) / s - 2) / x with x = s**2"
FITS = {
    "exp_series": (EXP, exp_rest, -HALF_LN2, (HALF_LN2, 4), (HALF_LN2, 9)),
    "short_exp_series": (EXP, exp_rest, -HALF_LN2 / 8, (HALF_LN2 / 8, 1), (HALF_LN2 / 8, 5)),
    "log_series": (LOG, log_rest, 0, (LOG_END, 2), (LOG_END, 6)),
    "wide_log_series": (LOG, log_rest, 0, (1 / 9, 3), (1 / 9, 9)),
    "power_series": ("(log_series(x) - 2 / 3) / x", power_rest, 0, (LOG_END, 2), (LOG_END, 6)),
    "erf_series": ("log(erfc(x)) / x + 1", erf_rest, 0, (4, 7), (6, 22)),
}


def errors_of(coefficients, samples):
    return [(mp.polyval(coefficients[::-1], x) - value) * weight for x, value, weight in samples]


def remez(samples, count):
    """Return `count` coefficients, lowest first, for samples of (x, value, weight)."""
    chosen = np.linspace(0, len(samples) - 1, count + 3).astype(int)[1:-1].tolist()
    for _ in range(30):
        points = [samples[i] for i in chosen]
        rows = [
            [*(x**k for k in range(count)), (-1) ** i / weight]
            for i, (x, _, weight) in enumerate(points)
        ]
        coefficients = list(mp.lu_solve(rows, [value for _, value, _ in points]))[:count]
        errors = errors_of(coefficients, samples)
        runs = groupby(range(len(samples)), key=lambda i: errors[i] > 0)
        peaks = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
        while len(peaks) > count + 1:
            peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
        if peaks == chosen:
            break
        chosen = peaks
    return coefficients


def fit(function, start, end, degree, dtype):
    """Return coefficients that `dtype` holds, and their error."""
    angles = (np.arange(GRID_POINTS) + 0.5) * np.pi / GRID_POINTS
    grid = [start + (end - start) * mp.mpf(1 - np.cos(angle)) / 2 for angle in angles]
    samples = rest = [(x, *function(x)) for x in grid]
    rounded = []
    # Round the weightiest coefficients first, so that the others can make up for it.
    for _ in range(min(3, degree) if start == 0 else 0):
        rounded.append(float(dtype(remez(rest, degree + 1 - len(rounded))[0])))
        rest = [(x, (value - rounded[-1]) / x, weight * x) for x, value, weight in rest]
    rounded += [float(dtype(c)) for c in remez(rest, degree + 1 - len(rounded))]
    return rounded, float(max(map(abs, errors_of(rounded, samples)))) / np.finfo(dtype).epsneg


def horner(name, variable, coefficients):
    first, *others = coefficients[::-1]
    steps = [f"{name} * {variable} {'-' if c < 0 else '+'} {abs(c)!r}" for c in others]
    return [f"{name} = {step}" for step in [f"Vec({first!r})", *steps]]


def evaluation(coefficients):
    """Long polynomials run as two chains, which halves the wait for each product."""
    if len(coefficients) < 6:
        return [*horner("p", "x", coefficients), "return p"]
    even, odd = horner("p", "x2", coefficients[::2]), horner("q", "x2", coefficients[1::2])
    return ["x2 = x * x", *even, *odd, "return q * x + p"]


def main():
    lines = ["# Written by tools/fit_polynomials.py. Change that, not this.", ""]
    lines.append("from xentops.kernels.simd.vec cimport Vec, real")
    for name, (meaning, function, start, *sizes) in FITS.items():
        lines += ["", "", f"cdef inline Vec {name}(Vec x) noexcept nogil:", f'    """{meaning}"""']
        fits = [
            fit(function, start, *size, dtype)
            for size, dtype in zip(sizes, (np.float32, np.float64), strict=True)
        ]
        lines.append("    cdef Vec p, q, x2")
        for opening, (end, _), (coefficients, error) in zip(
            ("if sizeof(real) == 4:", "else:"), sizes, fits, strict=True
        ):
            lines.append(f"    {opening}  # error {error:.2g} up to {float(end):.3g}")
            lines += [f"        {line}" for line in evaluation(coefficients)]
    OUTPUT.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
