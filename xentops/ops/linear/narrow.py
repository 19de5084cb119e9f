"""The linear cross-entropy of a few classes, as a block program that reads x once.

BLAS would pack x for each product, which is then the whole cost.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from ...core.arrays import Array
from ...core.blocks import formulas
from ...core.blocks.program import Program, apply
from ...core.blocks.running import Runner
from ...core.dtypes import FLOAT64
from ...core.results import is_column_major
from ...core.specs import Spec, array_spec
from ..loss.calls import CrossEntropyCall
from ..loss.rows import LabelledRows
from .products import FEW_CLASSES
from .rows import Chunk, is_shared

FEWEST_VALUES = 1 << 17  # in x and the logits; fewer would take long to repay making the program
MOST_WEIGHTS = 1 << 16  # each block reads them and adds to their gradient, within the cache
_EACH, _SHARED = ((0, 1),), (None,)


def is_narrow(call: CrossEntropyCall, x: Spec, w: Spec, bias: Any, where: Any) -> bool:
    """Tell whether a program suits a call of known sizes."""
    return (
        1 < call.classes <= FEW_CLASSES
        and w.size <= MOST_WEIGHTS
        and math.prod(call.row_shape) >= 8 * call.classes
        and x.size + math.prod(call.row_shape) * call.classes >= FEWEST_VALUES
        and call.dtype == call.loss_dtype == x.dtype
        and (bias is None or is_shared(bias))
        and not (call.options.label_smoothing and where)
    )


@lru_cache(maxsize=64)
def _runner(call: CrossEntropyCall, wrt: Any, by_columns: tuple[bool, bool], *specs: Any) -> Runner:
    """The results are the loss, the gradients for `wrt`, and those of `call.row_outputs`."""
    (count, features), classes, dtype, options = (
        specs[0].shape,
        call.classes,
        call.dtype,
        call.options,
    )
    program = Program((count,), dtype)
    places = [
        _EACH if s and i != 1 and s.shape[0] == count else _SHARED for i, s in enumerate(specs)
    ]
    given: Any = [
        s and program.input(s.shape, s.dtype, place) for s, place in zip(specs, places, strict=True)
    ]
    labels, mask = given[2], given[6]
    x, w, _, weights, class_weight, bias, _, factor = (v and v.astype(dtype) for v in given)

    product = (x.reshape((1, 1, features)) * w).sum([2]).reshape((1, classes))
    z = formulas.logits(product, bias, None, options.scale)
    if cap := options.softcap:
        z, slope = apply("tanh", z / cap) * cap, apply("tanh_slope", z / cap)
    z = formulas.logits(z, None, mask, 1)
    rest = 1, call.dense, options.label_smoothing, call.kernel_options[-1]
    loss, dz = formulas.cross_entropy(z, labels, weights, class_weight, factor, *rest)
    plain = None
    if call.row_outputs[1]:
        plain = formulas.cross_entropy(z, labels, None, class_weight, factor, *rest)[0]
    if options.z_loss:
        total = formulas.logsumexp(z, None, None, [1], 1)
        kept = 1.0 if rest[-1] is None else labels.astype(FLOAT64).not_equal(rest[-1]).astype(dtype)
        pull = formulas.times(total * options.z_loss, kept)
        plain = plain and plain + formulas.times(pull, total)
        pull = pull if weights is None else formulas.times(pull, weights)
        loss += formulas.times(pull, total)
        program.refuse(loss - loss)
        dz += formulas.times(formulas.softmax(z, None, None, [1], 1), 2 * pull * factor)
    dz = formulas.times(dz, slope) if cap else dz
    dz = dz if mask is None else formulas.where(mask, dz, 0)

    program.output(loss.astype(FLOAT64).total(), (), FLOAT64, _SHARED)
    scaled = (dz if options.scale == 1 else dz * options.scale).reshape((1, classes, 1))
    for name in wrt:
        if name == "bias":
            found = (dz if bias.size > 1 else dz.sum([1])).total()
            program.output(found, bias.shape, dtype, _SHARED)
            continue
        terms = formulas.times(scaled, w if name == "x" else x.reshape((1, 1, features)))
        found = terms.sum([1]).reshape(x.shape) if name == "x" else terms.total().reshape(w.shape)
        place: Any
        shape, place = (specs[0].shape, _EACH) if name == "x" else (w.shape, _SHARED)
        if by_columns[name == "w"]:
            found, shape, place = found.transpose([1, 0]), shape[::-1], (place[0] and (1, 1),)
        program.output(found, shape, dtype, place)
    argmax = None
    if options.return_argmax:
        program.refuse(z.not_equal(z))
        backwards = program.constant(-np.arange(classes)[None], dtype)
        argmax = -formulas.where(z.equal(z.max([1])), backwards, -classes).max([1])
    for value, spec in zip((loss, plain, argmax), call.row_outputs, strict=False):
        if spec and value is not None:
            program.output(value, (count, 1), dtype, _EACH)
    return Runner(program)


def run_narrow(
    wrt: dict[str, Spec], rows: LabelledRows, x: Array, w: Array, bias: Any, where: Any
) -> tuple[float, dict[str, Array], list[Any]] | None:
    """Return what `Rows.results` takes, or None for a layout or values that need the chunks."""
    call = rows.call
    count = math.prod(call.row_shape)
    large = [a for a in (x, where, rows.labels) if a is not None and not is_shared(a)]
    is_flat = x.ndim == 2 or all(
        a.flags.c_contiguous and a.shape[:-1] == x.shape[:-1] for a in large
    )
    if not (is_flat and 1e-9 < abs(rows.divisor) < 1e12):
        return None
    chunk, factor = Chunk(call.row_shape, range(count)), np.asarray(rows.loss_factors())
    arrays = x, w, rows.labels, rows.weights, rows.class_weight, bias, where, factor
    matrices = [
        a if a is None or i == 1 else a.reshape(1, -1) if is_shared(a) else chunk.matrix(a)
        for i, a in enumerate(arrays)
    ]
    names = tuple(name for name in wrt if name != "sample_weight")
    by_columns = is_column_major(matrices[0]), is_column_major(w)
    runner = _runner(
        call, names, by_columns, *[a if a is None else array_spec(a) for a in matrices]
    )
    if (results := runner(*[a for a in matrices if a is not None])) is None:
        return None
    found, gradients = iter(results), {}
    loss = float(next(found)) / rows.divisor
    for name in names:
        g = next(found).T if name != "bias" and by_columns[name == "w"] else next(found)
        gradients[name] = g.reshape(wrt[name].shape).astype(wrt[name].dtype, copy=False)
    outputs = [
        s and next(found).reshape(s.shape).astype(s.dtype, copy=False) for s in call.row_outputs
    ]
    return (loss, gradients, outputs) if abs(loss) < 1e38 else None
