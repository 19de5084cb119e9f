"""The order of a plan's steps, and the life of its buffers.

A buffer is named by the node that fills it, and views share it. Only buffers that the plan itself
made are ever overwritten or handed out, so users' arrays and earlier results are safe.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ..core.specs import Spec
from ..shape import Size, element_count, is_symbolic, substitute
from .blocks.regions import BLOCKS
from .node.expr import CONSTANT, LAZY, PLACEHOLDER, RESULT, Expr
from .numpy.indexing import INDEX
from .numpy.layout import RESHAPE, TRANSPOSE
from .walk import topological

LEAVES = (PLACEHOLDER, LAZY, CONSTANT)


class Step(NamedTuple):
    """One call of an op."""

    node: Expr
    made: Sequence[Expr | None]  # its results; None for one that nothing uses
    out: Expr | None  # the input that it overwrites
    dead: Sequence[Expr]  # the values that no later step reads


class Schedule:
    """The steps that compute `outputs`, and which of those must be `copied` to be handed out."""

    def __init__(self, outputs: Sequence[Expr]) -> None:
        self.outputs = outputs
        nodes = topological(outputs)
        # Draws keep the order in which the user wrote them, whatever the rewrites did.
        if draws := sorted(
            (x for x in nodes if x.op.kind == "random"), key=lambda x: x.origin.serial
        ):
            nodes = topological([*draws, *outputs])
        self.nodes = nodes
        self._buffer: dict[Expr, Expr] = {}  # none for memory that is not ours
        self._whole: set[Expr] = set()  # values that show each element of their buffer once
        made: dict[Expr, list[Any]] = {}
        for node in nodes:
            self._find_buffer(node)
            if node.op is RESULT:
                made[node.inputs[0]][node.params["position"]] = node
            elif node.op not in LEAVES:
                made[node] = [node] if type(node.spec) is Spec else [None] * len(node.spec)

        last_read = {x: i for i, node in enumerate(made) for x in node.inputs if x is not None}
        last_read.update(dict.fromkeys(outputs, len(made)))
        self._freed_at: dict[Expr, int] = {}
        for x, i in last_read.items():
            if (buffer := self._buffer.get(x)) is not None:
                self._freed_at[buffer] = max(i, self._freed_at.get(buffer, 0))
        # Users' code may have kept its inputs.
        self._lent = {
            self._buffer.get(x) for node in made if node.op.kind == "opaque" for x in node.inputs
        }

        self.steps = []
        for i, (node, values) in enumerate(made.items()):
            read = dict.fromkeys(node.inputs)
            dead = [x for x in read if last_read.get(x) == i and x.op not in LEAVES]
            self.steps.append(Step(node, values, self._overwritable(node, i), dead))

        handed_out = set(self._lent)
        self.copied = []
        for x in outputs:
            self.copied.append(x not in self._whole or self._buffer[x] in handed_out)
            if not self.copied[-1]:
                handed_out.add(self._buffer[x])

    def _find_buffer(self, node: Expr) -> None:
        op = node.op
        if op.kind == "view" and not (op is INDEX and len(node.inputs) > 1):
            base = node.inputs[0]
            if base in self._buffer:
                self._buffer[node] = self._buffer[base]
                if base in self._whole and op in (RESHAPE, TRANSPOSE) and base.ndim:
                    self._whole.add(node)
        elif op not in LEAVES and op.kind != "opaque":
            self._buffer[node] = node
            self._whole.add(node)

    def _overwritable(self, node: Expr, now: int) -> Expr | None:
        op, spec = node.op, node.spec
        if type(spec) is not Spec:
            position = op.out_result(**node.params) if op.out_result else None
            spec = None if position is None else spec[position]
        for position in op.in_place:
            x = node.inputs[position]
            if x not in self._whole or self._freed_at[buffer := self._buffer[x]] != now:
                continue
            if not x.shape or x.spec != spec or buffer in self._lent:
                continue
            for i, y in enumerate(node.inputs):
                if self._buffer.get(y) is buffer and not (y is x and i in op.in_place):
                    break
            else:
                return x
        return None

    def peak_bytes(self, with_blocks: bool = False) -> Size:
        """Return the most memory that the plan's own arrays, and its blocks if asked, hold at once.

        With named sizes, it is the step that needs most when they are all large.
        """
        freed: dict[int, Any] = defaultdict(int)
        for buffer, i in self._freed_at.items():
            freed[i] += _bytes(buffer.spec)
        live: Any = 0
        totals = []
        for i, (node, made, out, _) in enumerate(self.steps):
            total = live if out is None else live - _bytes(out.spec)
            specs = [node.spec] if type(node.spec) is Spec else node.spec
            for x, spec in zip(made, specs, strict=True):
                if x is None or self._buffer.get(x) is x or node.op.kind == "opaque":
                    total += _bytes(spec)
                if x in self._freed_at:
                    live += _bytes(spec)
            if with_blocks and node.op is BLOCKS:
                total += node.params["region"].runner.footprint()[1]
            totals.append(total)
            live -= freed.get(i, 0)
        copies = zip(self.outputs, self.copied, strict=True)
        totals.append(live + sum(_bytes(x.spec) for x, copied in copies if copied))
        if not is_symbolic(tuple(totals)):
            return max(totals)
        large: dict[str, int] = defaultdict(lambda: 10**6)
        memo: dict[Any, Any] = {}
        return max(totals, key=lambda total: substitute(total, large, memo))


@lru_cache(maxsize=256)
def _bytes(spec: Spec) -> Any:
    return element_count(spec.shape) * spec.dtype.itemsize
