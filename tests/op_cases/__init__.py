"""The table behind test_every_op.py. Every module in this folder adds its entries with `case`."""

from collections.abc import Callable
from typing import NamedTuple

from ..strategies import DTYPES, random_shape

CASES = {}
FRACTIONS = tuple(dtype for dtype in DTYPES if dtype.kind not in "iu")


class Case(NamedTuple):
    """How to test a public function.

    ``arguments(rng, most)`` returns the keywords of a random valid call, with at most about `most`
    elements per array. Real arrays are float64, at a point where the function is smooth.
    """

    function: Callable
    arguments: Callable
    # Takes the same keywords. That of a random function also gets the results, as `drawn`.
    reference: Callable
    data: tuple = ()  # the arguments that are tried in all `dtypes`; by default the first
    dtypes: tuple = tuple(DTYPES)
    fixed: tuple = ()  # real arrays that are not differentiated by
    whole: tuple = ()  # arrays that are never lazy or in chunks
    # Given the keywords, the axes of each argument that Dask may not cut, by name.
    uncut: Callable = lambda arguments: {}


def case(function, reference, **details):
    """Register the decorated generator of arguments; `details` are further fields of `Case`."""

    def register(arguments):
        CASES[function.__name__] = Case(function, arguments, reference, **details)
        return arguments

    return register


def any_shape(rng, most):
    """Return a shape that is seldom much smaller than `most`."""
    shapes = [random_shape(rng, most) for _ in range(2 if most < 100_000 else 30)]
    return max(shapes, key=lambda shape: sum(map(int.bit_length, shape)) - len(shape))


def some(rng, **options):
    """Keep each option with a chance of 0.4."""
    return {name: value for name, value in options.items() if rng.random() < 0.4}
