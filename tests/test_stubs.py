"""The stubs have every public function, and each overload has the real parameters."""

import inspect
import typing
from pathlib import Path

import pytest

import xentops as xo
from xentops import graph


def overloads_in_stub(module):
    """Run the module's stub, and return its overloads by name."""
    path = Path(module.__file__).with_suffix(".pyi")
    code = path.read_text().replace("from . import _Lazy", "_Lazy = ...")  # only a stub has it
    names = {"__name__": f"stub of {module.__name__}", "__package__": "xentops"}
    exec(code.replace("@overload", "@record"), names | {"record": (found := []).append})
    return {f.__name__: [g for g in found if g.__name__ == f.__name__] for f in found}


def parameters(function):
    """Return the names by position, all names, and those without a default."""
    positional, names, required = [], set(), set()
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            names |= typing.get_args(parameter.annotation)[0].__optional_keys__
            continue
        names.add(name)
        if parameter.kind is not parameter.KEYWORD_ONLY:
            positional.append(name)
        if parameter.default is parameter.empty:
            required.add(name)
    return positional, names, required


@pytest.mark.parametrize("module", [xo, xo.special])
def test_overloads_have_the_real_parameters(module):
    stub = overloads_in_stub(module)
    as_they_are = {"ShapeError", "get_num_threads", "set_num_threads", "show_config", "special"}
    assert set(stub) == set(module.__all__) - set(graph.__all__) - as_they_are
    for name, overloads in stub.items():
        positional, names, required = real = parameters(getattr(module, name))
        assert parameters(overloads[-1]) == real, name
        for some_positional, all_names, more_required in map(parameters, overloads):
            assert some_positional == positional[: len(some_positional)], name
            assert all_names == names and more_required >= required, name


def test_the_lazy_layer_is_exported():
    assert set(graph.__all__) <= set(xo.__all__)
