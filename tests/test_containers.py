import multiprocessing
import pickle
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from numpy.testing import assert_array_equal

import xentops as xo

X = np.array([[1.0, 0.0, 3.0], [0.0, 1.0, -2.0], [2.0, 1.0, 2.0], [4.0, 0.0, 1.0]])
LABELS = np.array([2, 0, 1, 2])
LOSS = xo.cross_entropy(X, LABELS)


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("dtypes", "clean"),
    [
        ("float32", "float32"),
        ("Float32", "float32"),
        ("Float64", "float64"),
        ("Int8", "int8"),
        ("category", "float64"),
        ("object", "float64"),
        (pd.SparseDtype(float, 0.0), "float64"),
        ({0: "Int64", 1: "bool", 2: "float32"}, "float64"),
        ({0: "float32", 1: "boolean", 2: "Float32"}, "float32"),
    ],
)
def test_frames(dtypes, clean):
    frame = pd.DataFrame(X).astype(dtypes)
    assert_same(xo.softmax(frame), xo.softmax(np.asfortranarray(X, clean)))


@pytest.mark.parametrize("dtype", ["int64", "Int64", "UInt8", "Float64", "category", "object"])
@pytest.mark.parametrize("container", [pd.Series, pd.Index, pd.array, pd.DataFrame])
def test_pandas_labels(container, dtype):
    assert xo.cross_entropy(X, container(LABELS, dtype=dtype)) == LOSS


def test_categories_count_by_value_and_rows_by_position():
    labels = pd.Series(pd.Categorical(LABELS, categories=[2, 1, 0]), index=[9, 3, 5, 0])
    assert xo.cross_entropy(X, labels) == LOSS


def test_dummies_and_nullable_masks():
    assert xo.cross_entropy(X, pd.get_dummies(LABELS)) == pytest.approx(LOSS, rel=1e-15)
    where = pd.Series([True, False, True], dtype="boolean")
    assert_same(xo.softmax(X, where=where), xo.softmax(X, where=[True, False, True]))


@pytest.mark.parametrize("dtype", ["Int64", "Float64", "category", "object"])
def test_missing_values_are_named(dtype):
    with pytest.raises(ValueError, match="cross_entropy: labels has a missing value at position 1"):
        xo.cross_entropy(X, pd.Series([0, None, 1, 2], dtype=dtype))


def test_a_bad_column_is_named():
    with pytest.raises(ValueError, match="column 'b' of x has a missing value"):
        xo.softmax(pd.DataFrame({"a": [1.0, 2.0], "b": pd.array([1.0, None])}))
    with pytest.raises(TypeError, match=r"column 'id' of x .* does not hold numbers"):
        xo.softmax(pd.DataFrame({"a": [1.0], "id": ["first"]}))


@pytest.mark.parametrize("container", [list, np.array, pd.Series, pd.Categorical])
def test_string_labels(container):
    with pytest.raises(TypeError, match=r"cross_entropy: labels .* class indices first"):
        xo.cross_entropy(X, container(["cat", "dog", "cat", "emu"]))


@pytest.mark.parametrize("container", [scipy.sparse.csr_matrix, scipy.sparse.coo_array])
def test_sparse_matrices(container):
    with pytest.raises(TypeError, match=r"labels is a sparse .* labels\.todense\(\)"):
        xo.cross_entropy(X, container(np.eye(3)[LABELS]))


def test_gpu_arrays():
    class DeviceArray:
        @property
        def __cuda_array_interface__(self):
            return {}

    with pytest.raises(TypeError, match="softmax: bias is on a GPU"):
        xo.softmax(X, bias=DeviceArray())


def test_dask_frames_are_not_gathered():
    class Frame:
        def to_dask_array(self):
            raise AssertionError

    with pytest.raises(TypeError, match=r"x\.to_dask_array\(lengths=True\)"):
        xo.softmax(Frame())


def test_ragged_lists():
    with pytest.raises(ValueError, match="softmax: x is not a rectangular array"):
        xo.softmax([[1.0], [1.0, 2.0]])


def test_a_list_of_masked_rows_does_not_lose_its_masks():
    with pytest.raises(TypeError, match=r"x is a sequence of masked arrays; pass np\.ma\.stack"):
        xo.softmax(list(np.ma.masked_less(X, 0)))


@pytest.mark.parametrize("weights", [{0: 1, 1: 2, 2: 3}, {1, 2, 3}, iter([1, 2, 3])])
def test_collections_that_numpy_does_not_read(weights):
    with pytest.raises(TypeError, match=r"class_weight is a \w+; pass its values as a list"):
        xo.cross_entropy(X, LABELS, class_weight=weights)


@pytest.mark.parametrize(
    ("logits", "labels", "advice"),
    [
        (X.astype(object), LABELS, r"np\.asarray\(logits, float\)"),
        (X, LABELS.astype(object), r"np\.asarray\(labels, float\)"),
        (X, np.ma.masked_equal(LABELS, 1), r"filled\(-1\) with ignore_index=-1"),
        (X, pd.array([0, None, 1, 2]), r"fillna\(-1\) with ignore_index=-1"),
    ],
)
def test_advice_keeps_the_meaning_of_the_data(logits, labels, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        xo.cross_entropy(logits, labels)


@pytest.mark.parametrize(
    ("module", "wrapper"), [("xarray", "DataArray"), ("torch", "tensor"), ("jax.numpy", "array")]
)
def test_options_in_0d_containers(module, wrapper):
    wrap = getattr(pytest.importorskip(module), wrapper)
    options = {"axis": 1, "ignore_index": 0, "label_smoothing": 0.25, "scale": 2.0, "softcap": 4.0}
    wrapped = {name: wrap(value) for name, value in options.items()}
    for _ in range(2):
        assert xo.cross_entropy(X, LABELS, **wrapped) == xo.cross_entropy(X, LABELS, **options)
        options["ignore_index"] += 1
        wrapped["ignore_index"] += 1  # in place, for a tensor


def test_xarray():
    scores = xr.DataArray(X.T, dims=("class", "sample"))
    assert_same(xo.softmax(scores, 0), xo.softmax(X.T, 0))
    core = {"input_core_dims": [["class"]], "output_core_dims": [["class"]]}
    assert_same(xr.apply_ufunc(xo.softmax, scores, **core).values, xo.softmax(X))
    losses = xr.apply_ufunc(
        xo.cross_entropy,
        scores,
        xr.DataArray(LABELS, dims="sample"),
        input_core_dims=[["class"], []],
        kwargs={"reduction": "none"},
    )
    assert losses.dims == ("sample",)
    assert_same(losses.values, xo.cross_entropy(X, LABELS, reduction="none"))


def test_torch(request):
    torch = pytest.importorskip("torch")
    request.addfinalizer(lambda: torch.set_grad_enabled(True))
    torch.set_grad_enabled(False)
    tensor = torch.tensor(X, requires_grad=True)
    assert xo.cross_entropy(torch.nn.Parameter(tensor), torch.tensor(LABELS)) == LOSS
    assert_same(xo.softmax(tensor.T), xo.softmax(X.T))
    assert_same(xo.softmax(X, scale=tensor[0, 2]), xo.softmax(X, scale=3.0))
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    assert_same(xo.softmax(tensor.bfloat16().T), xo.softmax(X.astype(bfloat16).T))
    with pytest.raises(TypeError, match=r"x is a sparse tensor; pass x\.to_dense"):
        xo.softmax(tensor.to_sparse())
    with pytest.raises(TypeError, match="x is on the device meta"):
        xo.softmax(tensor.to("meta"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax(dtype):
    jnp = pytest.importorskip("jax.numpy")
    assert_same(xo.softmax(jnp.asarray(X, dtype)), xo.softmax(X.astype(dtype)))


def test_memory_maps_and_matrices(tmp_path):
    np.save(tmp_path / "x.npy", X)
    out = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", X.dtype, X.shape)
    assert xo.softmax(np.load(tmp_path / "x.npy", mmap_mode="r"), out=out) is out
    out.flush()
    assert_same(np.load(tmp_path / "y.npy"), xo.softmax(X))
    assert_same(xo.logsumexp(X.view(np.matrix), 1), xo.logsumexp(X, 1))


@pytest.mark.parametrize("module", [xo, xo.special])
def test_public_functions_pickle_by_name(module):
    for function in filter(callable, (getattr(module, name) for name in module.__all__)):
        assert pickle.loads(pickle.dumps(function)) is function
        assert isinstance(function, type) or function.__module__ == module.__name__


def test_process_pools():
    expected = [xo.softmax(row) for row in X]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_array_equal(pool.map(xo.softmax, X), expected)
    assert_array_equal(joblib.Parallel(2)(joblib.delayed(xo.softmax)(row) for row in X), expected)


def test_import_loads_no_optional_package():
    code = "import sys, xentops; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output(
        [sys.executable, "-c", code], cwd=Path(xo.__file__).parents[1], text=True
    ).split()
    assert "numpy" in loaded
    assert not {"dask", "scipy", "pandas", "torch", "jax", "ml_dtypes"} & set(loaded)
