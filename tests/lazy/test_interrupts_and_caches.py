"""Ctrl-C leaves no state behind, and caches neither grow without bound nor hold arguments."""

import gc
import itertools
import sys
import tracemalloc
import weakref

import numpy as np
import pytest

import xentops as xo
from xentops.graph import caches, structure

from .helpers import assert_same


def interrupted_everywhere(call, step=1):
    """Run `call` again and again, each time with Ctrl-C at a later instruction."""
    for limit in itertools.count(0, step):
        counter = itertools.count()

        def hook(frame, event, _, limit=limit, counter=counter):
            frame.f_trace_opcodes = True
            if event == "opcode" and next(counter) == limit:
                raise KeyboardInterrupt
            return hook

        before = sys.gettrace()
        sys.settrace(hook)
        try:
            call()
            return
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(before)
        yield


def test_updates_apply_all_or_not_at_all():
    arrays = [np.zeros(2) for _ in range(6)]
    f = xo.function([], [], updates={x: x + 1 for x in map(xo.lazy, arrays)})
    f()
    assert all(np.ptp(arrays) == 0 for _ in interrupted_everywhere(f))
    assert arrays[0][0] > 2


def test_the_call_after_an_interrupted_one_is_normal():
    gradient = xo.grad(lambda x: np.log(np.exp(x).sum()))
    gradient(np.zeros(2))
    for _ in interrupted_everywhere(lambda: gradient(np.zeros(2))):
        assert float(xo.lazy(1.0) + 1) == 2
    assert_same(gradient(np.zeros(2)), [0.5, 0.5])


def test_plans_with_large_constants_are_dropped():
    attend = xo.jit(lambda x: (x + np.tril(np.ones((len(x), len(x))))).sum())
    tracemalloc.start()
    for length in range(990, 1020):
        attend(np.zeros(length))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < caches.MOST_BYTES + 10e6


def test_the_number_of_plans_is_bounded():
    for n in range(caches.MOST_PLANS + 5):
        assert xo.lazy(np.ones(n)).sum().eval() == n
    assert len(structure._plans) == caches.MOST_PLANS


@pytest.mark.parametrize("wrap", [xo.jit, xo.grad, lambda f: xo.jit(xo.grad(f))])
def test_a_function_argument_is_not_kept(wrap):
    def closure(data):
        return lambda x: (x * data).sum()

    run, data = wrap(lambda p: p["f"](p["x"])), np.ones(1_000_000)
    reference = weakref.ref(data)
    tracemalloc.start()
    run({"x": np.ones(1), "f": closure(data)})
    del data
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert reference() is None and held < 1e6
