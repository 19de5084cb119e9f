"""The ops of a chain. Their derivatives, of any order, are again a few of these ops.

Below, ``w[t, i, j] = exp(p[t, i] + a[i, j] + q[t, j])`` is the probability that a path was in state
i at step t, given that it is in j at step t + 1.
"""

from functools import partial
from typing import Any

import numpy as np

from ...core.arrays import Array
from ...core.dtypes import FLOAT64
from ...core.op import Op, plain
from ...core.specs import Spec
from ...runtime.settings import KERNELS
from ..log_products import LOGMATMULEXP, SHARES, log_reciprocal, shares_of_right
from ..strong import times
from .walks import Walk, bind, layout

_EARLIER, _LATER = np.s_[..., :-1, :], np.s_[..., 1:, :]


def _carry(x: Array, p: Array, a: Array, q: Array, reverse: bool) -> Array:
    y = np.empty(x.shape)
    packed = [np.require(item, FLOAT64, ["C", "A"]) for item in (x, p, a, q)]
    KERNELS["float64"].carry_along(*packed, y, reverse)
    return y


def _flow_pullback(inputs: Any, y: Any, g: Any, _wanted: Any, reverse: bool) -> list[Any]:
    x, p, a, q = inputs
    here, there = (_LATER, _EARLIER) if reverse else (_EARLIER, _LATER)
    back = FLOW(g, q, a.T, p, reverse=not reverse)
    sent, received = (y + x)[here], (back + g)[there]
    for_a = shares_of_right(p, a, q, sent, received)
    return [back, times(sent, back[here]), for_a, times(received, y[there])]


# y[t + 1] = (y[t] + x[t]) @ w[t] from y[0] = 0, or the same from the last step to the first.
FLOW = Op(
    "chain_flow",
    ("x", "p", "a", "q"),
    plain(lambda x, *_, reverse: Spec(x.shape, FLOAT64), _carry),
    _flow_pullback,
)


def _links(messages: Any, transitions: Any) -> tuple[Any, Any, Any]:
    """Return p, a and q."""
    p, a = messages[_EARLIER], transitions.astype(FLOAT64)
    return p, a, log_reciprocal(LOGMATMULEXP(p, a, None, None))


def _with_initial(for_emissions: Any, for_transitions: Any) -> list[Any]:
    return [for_emissions, for_transitions, for_emissions[..., :1, :].sum(-2), None]


def _messages_pullback(inputs: Any, outputs: Any, upstream: Any, _wanted: Any) -> list[Any]:
    """Each step's shift counts as a constant, since no user of the messages depends on it."""
    p, a, q = _links(outputs[1], inputs[1])
    total = upstream[1] + FLOW(upstream[1], q, a.T, p, reverse=True)
    return _with_initial(total, shares_of_right(p, a, q, None, total[_LATER]))


def _covariances(chain: Any, states: Any, pairs: Any, per_state: Any, per_pair: Any) -> list[Any]:
    """Return the gradient of the mean, over the paths, of a sum of values per state and pair."""
    p, a, q = _links(MESSAGES(*chain)[1], chain[1])
    states = states.astype(FLOAT64)
    own: Any = np.zeros_like(states) if per_state is None else np.where(states != 0, per_state, 0)
    arriving, leaving = own, np.zeros_like(states)
    if per_pair is not None:
        per_pair = np.where(pairs != 0, per_pair.astype(FLOAT64), 0)
        arriving = own.at[_LATER].add(SHARES(p, a, q, None, per_pair))
        leaving = leaving.at[_EARLIER].add(SHARES(q, a.T, p, states[_LATER], per_pair.mT))
    # With each step's mean taken out, the sums stay small however long the chain is.
    for _ in range(2):  # the first mean is off, as the states sum to 1 only to rounding
        means = (states * arriving).sum(-1, keepdims=True)
        own, arriving = own - means, arriving - means
    past = arriving + FLOW(arriving, p, a, q, reverse=False)
    future = leaving + FLOW(leaving + states * own, q, a.T, p, reverse=True)
    for_a = shares_of_right(p, a, q, past[_EARLIER], states[_LATER])
    for_a += shares_of_right(p, a, q, None, (future + states * own)[_LATER])
    if per_pair is not None:
        for_a += (pairs * per_pair).sum(tuple(range(pairs.ndim - 2)))
    return _with_initial(states * past + future, for_a)


def _scores_pullback(inputs: Any, _outputs: Any, upstream: Any, _wanted: Any) -> list[Any]:
    return _with_initial(*GRADIENTS(*inputs, upstream[0])[1:])


def _marginals_pullback(inputs: Any, outputs: Any, upstream: Any, _wanted: Any) -> list[Any]:
    (_, states, pairs), (g, per_state, per_pair), parts = outputs, upstream, []
    if g is not None:
        g, batch = g[..., None, None], tuple(range(g.ndim))
        parts.append(_with_initial(times(g, states), times(g, pairs).sum(batch)))
    if per_state is not None or per_pair is not None:
        parts.append(_covariances(inputs, states, pairs, per_state, per_pair))
    return [*(sum(rest, first) for first, *rest in zip(*[x[:3] for x in parts], strict=True)), None]


def _gradients_pullback(inputs: Any, _outputs: Any, upstream: Any, wanted: Any) -> list[Any]:
    *chain, g = inputs
    outputs = MARGINALS(*chain)
    weighted = [x if x is None else times(g[..., None, None], x) for x in upstream[1:]]
    parts = zip(upstream[1:], outputs[1:], strict=True)
    for_g = [times(x, y).sum((-2, -1)) for x, y in parts if x is not None]
    found = _marginals_pullback(chain, outputs, (upstream[0], *weighted), wanted)
    return [*found, sum(for_g) if for_g else None]


def _path_pullback(inputs: Any, outputs: Any, upstream: Any, _wanted: Any) -> list[Any]:
    path, g, zero = outputs[1], upstream[0][..., None], upstream[0].dtype.type(0)
    states = np.where(path[..., None] == np.arange(inputs[0].shape[-1]), g[..., None], zero)
    pairs: Any = np.zeros_like(inputs[1], g.dtype)
    moves = np.where(path[..., 1:] < 0, zero, g)
    return _with_initial(states, pairs.at[path[..., :-1], path[..., 1:]].add(moves))


def _chain_op(name: str, kind: Walk, pullback: Any) -> Op:
    inputs = "emissions", "transitions", "initial", "lengths", *["upstream"] * (kind == "gradients")
    own = None if kind == "gradients" else layout
    return Op(name, inputs, partial(bind, kind), pullback, layout=own, required=2)


SCORES = _chain_op("chain_logsumexp", "scores", _scores_pullback)
MARGINALS = _chain_op("chain_marginals", "marginals", _marginals_pullback)
PATH = _chain_op("chain_argmax", "path", _path_pullback)
GRADIENTS = _chain_op("chain_logsumexp_and_grad", "gradients", _gradients_pullback)
MESSAGES = _chain_op("chain_messages", "messages", _messages_pullback)
