"""Pickles and copies. The scripts in stored/ wrote format 1 with the release 0.2.0.

format-2.pickle is format-1.pickle, loaded and saved again by the first version with format 2.
"""

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xentops as xo
from xentops.graph.walk import topological

STORED = Path(__file__).parent / "stored"
needs_numpy_2 = pytest.mark.skipif(np.__version__ < "2", reason="NumPy 2 wrote the samples")


def assert_same(actual, expected, place):
    if isinstance(expected, tuple | list | dict):
        assert type(actual) is type(expected) and len(actual) == len(expected), place
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same(actual[key], expected[key], f"{place}[{key!r}]")
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), place
        tolerance = 1e-5 if expected.dtype == np.float32 else 1e-12
        assert_allclose(actual, expected, tolerance, tolerance, equal_nan=False, err_msg=place)
    else:
        assert type(actual) is type(expected) and actual == expected, place


def load(data):
    """Load a list of samples, and the lists that it holds as bytes."""
    samples = pickle.loads(data)
    return [x for own in samples for x in (load(own[0]) if type(own[0]) is bytes else [own])]


def check(samples):
    assert samples
    for number, (stored, arguments, expected) in enumerate(samples):
        if arguments is None:
            assert stored is getattr(xo, expected)
        else:
            actual = stored.eval(**arguments) if isinstance(stored, xo.Expr) else stored(*arguments)
            assert_same(actual, expected, f"sample {number}")


def run_fresh(code, data=b""):
    command = [sys.executable, "-W", "error", "-c", f"import pickle, sys; {code}"]
    return subprocess.run(command, input=data, stdout=subprocess.PIPE, check=True).stdout


class PublicUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("xentops"):
            public = sys.modules[module].__all__ if module in ("xentops", "xentops.special") else ()
            assert name.partition(".")[0] in public or name == "ShapeError", (module, name)
        return super().find_class(module, name)


def through(dumps, protocol):
    return lambda value: PublicUnpickler(io.BytesIO(dumps(value, protocol))).load()


@pytest.fixture(params=[2, 5, "cloudpickle", "deepcopy"])
def clone(request):
    if request.param == "cloudpickle":
        return through(pytest.importorskip("cloudpickle").dumps, 5)
    return copy.deepcopy if request.param == "deepcopy" else through(pickle.dumps, request.param)


@needs_numpy_2
@pytest.mark.parametrize("name", sorted(path.name for path in STORED.glob("*.pickle")))
def test_stored_files_give_their_results(name):
    check(load((STORED / name).read_bytes()))


@needs_numpy_2
@pytest.mark.parametrize("name", ["format-1.pickle", "format-1-outputs.pickle"])
def test_format_1_can_be_saved_again(name, clone):
    check(clone(load((STORED / name).read_bytes())))


@needs_numpy_2
def test_format_1_opens_in_a_fresh_process():
    code = "f, given, expected = pickle.load(sys.stdin.buffer)[0]; print(f(*given))"
    without_inputs = pickle.loads((STORED / "format-1-outputs.pickle").read_bytes())[0][0]
    assert run_fresh(code, without_inputs).strip() == b"[1. 1.]"


@pytest.mark.parametrize("module", ["_op", "ops.basics.elementwise", "ops.loss.rules"])
def test_old_modules_import_first_and_without_the_lazy_layer(module):
    code = f"import xentops.{module}; print('xentops.graph' in sys.modules)"
    assert run_fresh(code).strip() == b"False"


@needs_numpy_2
def test_nodes_keep_all_that_they_know(clone):
    def facts(outputs):
        return [(x.op, x.spec, x.origin, x.checks, x.weak) for x in topological(outputs)]

    samples = load((STORED / "format-1.pickle").read_bytes())
    outputs = [x for f, _, _ in samples for x in getattr(f, "outputs", ())]
    assert facts(clone(outputs)) == facts(outputs)


@pytest.mark.parametrize("order", [1, -1])
def test_objects_saved_together_stay_tied(clone, order):
    array = np.ones(2)
    x, state = xo.placeholder("x", ("n",)), xo.lazy(array)
    cost = (x * state).sum()
    step = xo.function([x], cost, updates={state: state + x})
    cost, x, step, state, own = clone((cost, x, step, state, array)[::order])[::order]
    assert step([1, 2]) == 3
    assert_array_equal(own, [2, 3])
    assert_array_equal(xo.function([x], xo.gradients(cost, x))([0, 0]), [2, 3])
    assert_array_equal(xo.gradients(cost, state).eval(x=[4, 5]), [4, 5])
    assert_array_equal(array, [1, 1])


def test_a_function_keeps_the_types_of_its_outputs(clone):
    x = xo.placeholder("x", ())
    f = xo.function([x], {"a": [x, 2, 0.5], "b": (np.float32(1), np.ones(2), None, len)})
    assert_same(clone(f)(1.0), f(1.0), "outputs")


def chain(steps):
    nodes = [xo.placeholder("x", ())]
    for _ in range(steps):
        nodes.append(-nodes[-1])
    return nodes


def test_graphs_of_any_depth(clone):
    assert clone(chain(3001)[-1]).eval(x=2) == -2


@pytest.mark.parametrize("stride", [1, -1, 7])
def test_size_is_linear_however_many_nodes_are_saved(stride):
    small, large = (len(pickle.dumps(chain(steps)[::stride])) for steps in (500, 5000))
    assert large < 11 * small


def test_picklers_do_not_disturb_each_other():
    nodes, files = chain(6000), [io.BytesIO(), io.BytesIO()]
    picklers = [pickle.Pickler(file) for file in files]
    turns = [(0, 10), (1, 2000), (0, 2001), (1, 6000), (0, 4000)]
    for own, depth in turns:
        picklers[own].dump(nodes[depth])
    readers = [pickle.Unpickler(io.BytesIO(file.getvalue())) for file in files]
    assert [readers[own].load().depth - 1 for own, _ in turns] == [depth for _, depth in turns]


def test_symbolic_shapes(clone):
    n, m = xo.shape.as_shape(("n", "m"))
    sizes = n, 3, 2 * n * m - 1, (n + 1) // 2, n // m, xo.shape.minimum(n, m)
    sizes += xo.shape.wrap(n - m, n), xo.shape.broadcast_size(n, m)
    assert clone(sizes) == sizes


def test_a_size_is_stored_before_the_lazy_layer_has_loaded():
    data = run_fresh("import xentops; pickle.dump(xentops.shape.as_size('n'), sys.stdout.buffer)")
    assert PublicUnpickler(io.BytesIO(data)).load() == "n"


def test_scipys_ufuncs_go_by_their_public_names():
    special = pytest.importorskip("scipy.special")
    data = pickle.dumps(special.log1p(xo.lazy(1.0)))
    assert b"_ufuncs" not in data
    assert pickle.loads(data).op.ufunc is special.log1p


def test_custom_ops_go_by_value():
    cloudpickle = pytest.importorskip("cloudpickle")
    double = xo.custom_op(lambda a: 2 * a, lambda shape: shape, lambda inputs, y, g: [2 * g])
    x = xo.placeholder("x", ())
    x, y, jitted = pickle.loads(cloudpickle.dumps((x, double(x), xo.jit(xo.grad(double)))))
    assert (y.eval(x=3), xo.gradients(y, x).eval(x=3), jitted(3.0)) == (6, 2, 2)


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_traced_value_follows_it(copier):
    f = xo.grad(lambda x: (copier(x) * x).sum())
    for g in (f, xo.jit(f)):
        assert_array_equal(g(np.arange(2.0)), [0, 2])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [(b"K\x02", b"K\x03", "format 3"), (b"lazy", b"hazy", "op 'hazy'"), (b"Spec", b"Spex", "Spex")],
)
def test_a_later_format_is_refused(old, new, message):
    with pytest.raises(ValueError, match=f"{message}.*upgrade xentops"):
        pickle.loads(pickle.dumps(xo.lazy(1.0), 4).replace(old, new))
