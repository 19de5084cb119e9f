"""Random shapes, layouts, dtypes, values and options, through each eager and lazy interface."""

import math

import xentops as xo

from ..benchmarks.inputs import FUNCTIONS, LOSS_OPTIONS, OPTIONS, make_inputs, make_options
from . import libraries
from .core import describe
from .draws import rng, sizes
from .harness import Case, main

CASES_PER_FUNCTION = 16
MOST_VALUES = 8_000_000


def draw_case(function):
    classes, rows = sizes((2, 10**6), (1, 10**6), most=MOST_VALUES)
    outer = round(rows ** rng.random())
    shape = [rows] if rng.random() < 0.7 else [outer, math.ceil(rows / outer)]
    axis = len(shape) if rng.random() < 0.6 else int(rng.integers(len(shape)))
    shape.insert(axis, classes)
    dtype = str(rng.choice(["float32", "float64", "float16", "bfloat16"], p=[0.4, 0.4, 0.1, 0.1]))
    choices = {"layout": ["F", "strided"]}
    if not function.endswith("softmax_grad"):
        choices |= {"values": ["spread", "masked", "confident"], "option": OPTIONS}
    if function.startswith("cross_entropy"):
        choices |= {"labels": ["dense"], "option": OPTIONS + LOSS_OPTIONS}
    changes = {name: str(rng.choice(some)) for name, some in choices.items() if rng.random() < 0.35}
    if changes.get("option") in LOSS_OPTIONS:
        changes.pop("labels", None)  # the peers' calls take these options with index labels only
    label = ", ".join([describe(tuple(shape), axis, dtype), *changes.values()])
    return Case(function, label, {"shape": tuple(shape), "axis": axis, "dtype": dtype, **changes})


def special_call(case):
    if case.function not in xo.special.__all__ or "option" in case.settings:
        return None
    (x, _), run = make_inputs(**case.settings), getattr(xo.special, case.function)
    return lambda: run(x, case.settings["axis"])


def lazy_call(case, jitted):
    """A gradient comes from differentiating the loss; only that has a call without jit."""
    x, labels = make_inputs(**case.settings)
    options = {"axis": case.settings["axis"], **make_options(**case.settings)}
    differentiated = case.function == "cross_entropy_and_grad"
    if not (jitted or differentiated):
        return None
    run = getattr(xo, "cross_entropy" if differentiated else case.function)
    args = (x, labels) if case.function.startswith("cross_entropy") else (x,)
    if case.function.endswith("softmax_grad"):
        args = getattr(xo, case.function.removesuffix("_grad"))(x, **options), x

    def function(*arrays):
        return run(*arrays, **options)

    traced = xo.value_and_grad(function) if differentiated else function
    traced = xo.jit(traced) if jitted else traced
    return lambda: traced(*args)


LIBRARIES = {
    "xentops": None,
    "xentops out=": None,
    "xentops special": special_call,
    "xentops jit": lambda case: lazy_call(case, jitted=True),
    "xentops grad": lambda case: lazy_call(case, jitted=False),
    # Compiling every drawn case would take longer than all the timing.
    **{name: call for name, call in libraries.LIBRARIES.items() if name != "torch.compile"},
}
INTERFACES = ["xentops", "xentops special", "xentops jit", "xentops grad"]
CASES = [
    draw_case(function)
    for function in [*FUNCTIONS, "softmax_grad", "log_softmax_grad"]
    for _ in range(CASES_PER_FUNCTION)
]

if __name__ == "__main__":
    main(__spec__.name)
