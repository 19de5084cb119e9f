"""Turn the array arguments of a public function into an op's inputs."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ..runtime.takeover import Backend, backend, backend_of, class_names, tracing
from .arrays import as_array, is_masked, mask_of, unmasked
from .specs import check_mask


class naming:
    """Within this context, errors get the public function's name in front."""

    def __init__(self, function: str) -> None:
        self._function = function

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, (TypeError, ValueError, IndexError)) or len(error.args) != 1:
            return
        if not str(error).startswith(self._function + ":"):
            error.args = (f"{self._function}: {error}",)
            if type(error) is np.exceptions.AxisError:
                raise type(error)(*error.args) from None


def _nested_backend(items: Sequence[Any]) -> Backend | None:
    inner = (_nested_backend(x) for x in items if isinstance(x, (list, tuple)))
    return backend_of(*{type(x): x for x in items}.values()) or next(filter(None, inner), None)


@lru_cache(maxsize=256)
def ready_backend(kinds: tuple[type, ...], required: int | None) -> Backend | None:
    """Return the lazy backend if it takes over arguments of these types just as they are."""
    others = set(kinds) - {np.ndarray, type(None)}
    is_lazy = len(others) == 1 and ("xentops", "Expr") in class_names(*others)
    return backend("lazy") if is_lazy and type(None) not in kinds[:required] else None


def accept(name: str, value: Any) -> Any:
    """Convert an argument to an array, or to that of the backend that takes it."""
    if type(value) is np.ndarray:
        return value
    owner = backend_of(value)
    # `jit` traces a list of numbers one by one.
    if isinstance(value, (list, tuple)) and tracing.get() and _nested_backend(value):
        owner = backend("lazy")
    return owner.accept(value, name) if owner else as_array(name, value)


def accept_inputs(
    names: Sequence[str], given: Sequence[Any], required: int | None, takes_logits: bool
) -> list[Any]:
    """Convert all of a call's arrays. The mask of masked logits moves to `where`."""
    mask = None
    if takes_logits and is_masked(getattr(given[0], "_meta", given[0])):  # Dask's, or NumPy's
        mask, given = mask_of(given[0]), (unmasked(given[0]), *given[1:])
    inputs = [
        x if x is None and required is not None and i >= required else accept(name, x)
        for i, (name, x) in enumerate(zip(names, given, strict=True))
    ]
    if mask is not None:
        if (where := inputs[place := names.index("where")]) is not None:
            check_mask("where", where, names[0], mask.shape)
        inputs[place] = ~mask if where is None else ~mask & where
    return inputs
