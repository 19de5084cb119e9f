"""Pickles of format 1, written by the release 0.2.0; see stored/write_format_1.py."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import xentops as xo

pytestmark = pytest.mark.skipif(np.__version__ < "2", reason="NumPy 2 wrote the samples")


def assert_same(actual, expected, place):
    if isinstance(expected, tuple | list | dict):
        assert type(actual) is type(expected) and len(actual) == len(expected), place
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same(actual[key], expected[key], f"{place}[{key!r}]")
    else:
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), place
        tolerance = 1e-5 if expected.dtype == np.float32 else 1e-12
        assert_allclose(actual, expected, tolerance, tolerance, equal_nan=False, err_msg=place)


def check(samples):
    assert samples
    for number, (stored, arguments, expected) in enumerate(samples):
        if isinstance(stored, bytes):
            check(pickle.loads(stored))
        elif arguments is None:
            assert stored is getattr(xo, expected)
        else:
            actual = stored.eval(**arguments) if isinstance(stored, xo.Expr) else stored(*arguments)
            assert_same(actual, expected, f"sample {number}")


@pytest.fixture(params=["format-1.pickle", "format-1-small.pickle"])
def samples(request):
    return pickle.loads((Path(__file__).parent / "stored" / request.param).read_bytes())


def test_format_1_gives_its_results(samples):
    check(samples)


def test_format_1_can_be_saved_again(samples):
    check(pickle.loads(pickle.dumps(samples)))
