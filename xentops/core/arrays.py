"""Turn what users pass into arrays that the kernels can read."""

import sys
from collections.abc import Iterator, Mapping, MappingView, Sequence, Set
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..runtime.takeover import class_names

Array: TypeAlias = NDArray[Any]
_PLAIN = frozenset({list, tuple, float, int, bool, np.ndarray, *np.sctypeDict.values()})


def is_masked(value: object) -> bool:
    """Recognise a masked array without importing numpy.ma."""
    return isinstance(value, np.ndarray) and hasattr(value, "_mask")


def mask_of(value: Any) -> Any:
    """Return the mask of a masked array, or of a Dask array of them; None if there is none."""
    if is_masked(value):
        return None if value.mask is np.ma.nomask else value.mask
    if is_dask(value) and is_masked(value._meta):
        return value.map_blocks(np.ma.getmaskarray, meta=np.empty(value._meta.shape, bool))
    return None


def unmasked(value: Any) -> Any:
    """Return the data of what `mask_of` takes."""
    if is_masked(value):
        return value.data
    return value.map_blocks(np.ma.getdata, meta=np.empty(value._meta.shape, value.dtype))


def as_array(name: str, value: Any) -> Array:
    """Convert the argument called `name`, without a copy where NumPy needs none."""
    if type(value) not in _PLAIN and not isinstance(value, np.generic):
        _refuse_unreadable(name, value)
        if is_from(
            "pandas", value, "Series", "DataFrame", "Index", "Categorical", "ExtensionArray"
        ):
            return _from_pandas(name, value)
        if is_from("torch", value, "Tensor"):
            return _from_torch(name, value)
    elif isinstance(value, list | tuple):
        _refuse_unstacked(name, value)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    except TypeError as error:
        raise TypeError(f"{name} cannot be turned into a NumPy array: {error}") from None


def is_from(package: str, value: Any, *classes: str) -> bool:
    """Recognise another package's classes, and their subclasses, without importing it."""
    kind: type = type(value)
    return not class_names(kind).isdisjoint([(package, name) for name in classes])


def is_dask(value: object) -> bool:
    """Recognise a Dask array, or one of the dask-array package."""
    return is_from("dask", value, "Array") or is_from("dask_array", value, "Array")


def is_sparse(value: object) -> bool:
    """Recognise SciPy's sparse arrays and matrices."""
    return is_from("scipy", value, "sparray", "spmatrix")


def _filling(name: str, method: str) -> str:
    """Suggest how to fill gaps. A label of 0 would put their rows in the first class."""
    return (
        f"labels.{method}(-1) with ignore_index=-1" if name == "labels" else f"{name}.{method}(0)"
    )


def _refuse_unstacked(name: str, items: Sequence[Any]) -> None:
    """Stop a list of rows that `np.asarray` would strip of their masks or gradients, or gather."""
    deep = items and type(items[0]) in (list, tuple) and items[0] and not np.isscalar(items[0][0])
    for item in items if deep or not _PLAIN.issuperset(map(type, items)) else ():
        if is_masked(item) or is_dask(item):
            kind, module = ("masked", "np.ma") if is_masked(item) else ("Dask", "dask.array")
            raise TypeError(f"{name} is a sequence of {kind} arrays; pass {module}.stack({name})")
        if type(item) in (list, tuple):
            _refuse_unstacked(name, item)
        _refuse_recorded(f"an item of {name}", item)


def _refuse_recorded(name: str, value: Any) -> None:
    if (
        is_from("torch", value, "Tensor")
        and value.requires_grad
        and sys.modules["torch"].is_grad_enabled()
    ):
        raise TypeError(
            f"{name} is a tensor that requires a gradient, which xentops would drop; for values "
            "alone, pass tensor.detach() or call under torch.no_grad(), and to train, also pass "
            "the gradient from an _and_grad function or xentops.grad to tensor.backward"
        )


def _refuse_unreadable(name: str, value: Any) -> None:
    """Stop what `np.asarray` would misread, or quietly gather from elsewhere."""
    kind = type(value)
    if is_masked(value):
        raise TypeError(
            f"{name} is a masked array; fill it first, as in {_filling(name, 'filled')}"
        )
    if isinstance(value, Mapping | MappingView | Set | Iterator):
        order = ", in the order of the indices" * (not isinstance(value, Iterator))
        raise TypeError(f"{name} is a {kind.__name__}; pass its values as a list{order}")
    if hasattr(kind, "todense"):
        raise TypeError(
            f"{name} is a sparse {kind.__name__}; make it dense first, as in {name}.todense()"
        )
    if hasattr(kind, "to_dask_array"):
        raise TypeError(
            f"{name} is a Dask {kind.__name__}; pass {name}.to_dask_array(lengths=True)"
        )
    if is_dask(value):
        raise TypeError(
            f"{name} is a Dask array, which would be gathered here; compute it first, or use "
            "map_blocks"
        )
    if hasattr(kind, "__cuda_array_interface__") and hasattr(value, "__cuda_array_interface__"):
        raise TypeError(
            f"{name} is on a GPU, and xentops runs on the CPU; copy it first, with {name}.cpu() "
            f"in PyTorch, {name}.get() in CuPy or jax.device_get({name})"
        )


def _from_torch(name: str, tensor: Any) -> Array:
    torch = sys.modules["torch"]
    _refuse_recorded(name, tensor)
    if tensor.device.type != "cpu":
        raise TypeError(
            f"{name} is on the device {tensor.device}, and xentops runs on the CPU; "
            f"pass {name}.cpu()"
        )
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} is a sparse tensor; pass {name}.to_dense()")
    if tensor.dtype != torch.bfloat16:
        return tensor.numpy(force=True)  # detaches
    try:
        from ml_dtypes import bfloat16
    except ImportError:
        raise TypeError(
            f"{name} is a bfloat16 tensor, which NumPy lacks; install ml_dtypes, or pass "
            f"{name}.float()"
        ) from None
    return tensor.detach().view(torch.int16).numpy().view(bfloat16)


def _from_pandas(name: str, table: Any) -> Array:
    """NumPy would make objects of nullable and mixed columns, and NaN of missing values."""
    dtypes = set(table.dtypes) if table.ndim == 2 else {table.dtype}
    if len(dtypes) <= 1 and all(isinstance(d, np.dtype) and d.kind != "O" for d in dtypes):
        return table.to_numpy()
    frame = sys.modules["pandas"].DataFrame(table)
    columns = []
    for label, column in frame.items():
        which = f"column {label!r} of {name}" if table.ndim == 2 else name
        if (not isinstance(column.dtype, np.dtype) or column.dtype.kind == "O") and column.hasnans:
            raise ValueError(
                f"{which} has a missing value at position {column.isna().argmax()}; drop such "
                f"rows or fill them first, as in {_filling(name, 'fillna')}"
            )
        columns.append(np.asarray(column.infer_objects()))
        if columns[-1].dtype.kind not in "biufc":
            raise TypeError(
                f"{which} has dtype {column.dtype} and does not hold numbers; turn names into "
                "class indices first, as in series.astype('category').cat.codes"
            )
    return np.stack(columns).T if table.ndim == 2 else columns[0]
