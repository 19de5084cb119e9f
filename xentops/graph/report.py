"""Showing what the rewrites did to a program."""

import os
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..core.specs import Spec
from ..shape import Size, Slice, substitute
from . import trees
from .blocks import BLOCKS
from .functions import Function
from .leaves import bind_sizes
from .memory import Schedule
from .node.expr import CONSTANT, PLACEHOLDER, RESULT, Expr, as_expr
from .node.origins import Origin
from .plans import bind, optimize
from .rewriting import Fired
from .tracing.jit import trace
from .walk import topological


class Report:
    """What `explain` returns. `str` gives it as text.

    Attributes
    ----------
    rewrites : list of str
        The names of the rules that fired, in order.
    checks : list of str
        What must hold of the named sizes, and is checked once they are bound.
    peak_bytes : int or symbolic size
        The most memory that the plan's own arrays and its threads' blocks hold at once.
    """

    def __init__(
        self, outputs: Sequence[Expr], sizes: Mapping[str, int] | None, rewrite: bool
    ) -> None:
        nodes = topological(outputs)
        given = {
            x: Expr(x.op, (), x.params, substitute(x.spec, sizes), x.origin)
            for x in nodes
            if x.op is PLACEHOLDER and sizes
        }
        self._before = bind(outputs, given, sizes or None)
        self._log: list[Fired] = []
        self._after = Schedule(optimize(self._before, rewrite, self._log))
        checks = {c: x.origin for x in nodes[::-1] for c in x.checks if not sizes}
        self.rewrites = [fired.rule for fired in self._log]
        self.checks = [f"{check} ({_place(origin)})" for check, origin in checks.items()][::-1]
        self.peak_bytes: Size = self._after.peak_bytes(with_blocks=True)

    def _graphs(self) -> Iterator[tuple[str, list[Expr], Sequence[Expr]]]:
        yield "Before", topological(self._before), self._before
        yield "After", self._after.nodes, self._after.outputs

    def __str__(self) -> str:
        lines = []
        overwritten = {step.node: step.out for step in self._after.steps}
        for title, nodes, outputs in self._graphs():
            names = _names(nodes)
            lines.append(f"{title}:")
            for node in nodes:
                if not _is_number(node):
                    out = overwritten.get(node) if title == "After" else None
                    note = "" if out is None else f", in place of {names[out]}"
                    call = _call(node, [names[x] for x in node.inputs])
                    lines.append(f"  {names[node]} = {call}  # {_type(node.spec)}{note}")
                    lines += [f"      {line}" for line in _contents(node)]
            lines.append(f"  return {', '.join(names[x] for x in outputs)}")
        fired = Counter(f"{rule} ({_place(origin)})" for rule, origin in self._log)
        rewrites = [text + f" x {count}" * (count > 1) for text, count in fired.items()]
        for title, items in ("Rewrites", rewrites), ("Checks", self.checks):
            lines += (
                [f"{title}:", *(f"  {item}" for item in items)] if items else [f"{title}: none"]
            )
        return "\n".join([*lines, f"Peak memory: {self.peak_bytes} bytes"])

    __repr__ = __str__

    def to_dot(self) -> str:
        """Return both graphs in Graphviz's DOT language."""
        lines = ["digraph {", '  node [shape=box, fontname="Helvetica", fontsize=10]']
        for title, nodes, outputs in self._graphs():
            ids = {x: f"{title}{i}" for i, x in enumerate(nodes) if not _is_number(x)}
            returned = set(outputs)
            lines += [f"  subgraph cluster_{title} {{", f"    label={_quote(title)}"]
            for node in ids:
                numbers = [_number(x) for x in node.inputs if x is not None and x not in ids]
                label = _quote(
                    "\n".join([_call(node, numbers), _type(node.spec), *_contents(node)])
                )
                lines.append(f"    {ids[node]} [label={label}, penwidth={1 + (node in returned)}]")
                lines += [f"    {ids[x]} -> {ids[node]}" for x in node.inputs if x in ids]
            lines.append("  }")
        notes = [
            f"Rewrites: {', '.join(dict.fromkeys(self.rewrites)) or 'none'}",
            *(f"Check: {check}" for check in self.checks),
            f"Peak memory: {self.peak_bytes} bytes",
        ]
        return "\n".join([*lines, "  label=" + _quote("\n".join(notes)), "}"])


def explain(expr_or_function: Any, *args: Any, **kwargs: Any) -> Report:
    """Report a program's graph before and after rewriting, without running it.

    Parameters
    ----------
    expr_or_function : Expr, list of Expr or callable
        A callable is plain NumPy code, or comes from `function`, `jit` or `grad`.
    *args, **kwargs
        The callable's arguments. They are optional for one from `function`, and bind its sizes.

    Returns
    -------
    Report
        With `str`, ``rewrites``, ``checks``, ``peak_bytes`` and ``to_dot()``.

    Examples
    --------
    >>> xo.explain(lambda x: np.log(np.exp(x).sum()), np.zeros(5)).rewrites
    ['fuse_logsumexp']
    """
    subject = expr_or_function
    if isinstance(subject, Function):
        sizes = bind_sizes(subject.inputs, subject.arrays(args, kwargs)) if args or kwargs else None
        return Report(subject.outputs, sizes, subject.rewrite)
    if callable(subject):
        return Report(trace(subject, args, kwargs).outputs, None, True)
    leaves: list[Any] = []
    trees.flatten(subject, leaves)
    if args or kwargs or Expr not in map(type, leaves):
        raise TypeError("explain takes lazy values alone, or a function with its arguments")
    return Report([as_expr(x) for x in leaves], None, True)


def _is_number(node: Expr) -> bool:
    return node.op is CONSTANT and not node.ndim and not node.dtype.hasobject


def _number(node: Expr) -> str:
    return str(node.params["array"])


def _names(nodes: Sequence[Expr]) -> dict[Any, str]:
    names: dict[Any, str] = {x: _number(x) for x in nodes if _is_number(x)}
    names.update({x: f"%{i}" for i, x in enumerate(x for x in nodes if x not in names)})
    return {**names, None: ""}


def _call(node: Expr, inputs: list[str]) -> str:
    """Write a node as a call, leaving out what is absent or at its default."""
    if node.op is RESULT:
        return f"{inputs[0] if inputs else 'result'}[{node.params['position']}]"
    if "" in inputs:
        named = zip(node.op.input_names, inputs, strict=False)
        first_gap = inputs.index("")
        inputs = [x if i < first_gap else f"{key}={x}" for i, (key, x) in enumerate(named) if x]
    hidden = {"array", "dtype", "shape", "region"} | {
        k for k, v in node.op.defaults.items() if node.params[k] == v
    }
    options = [f"{key}={_text(value)}" for key, value in node.params.items() if key not in hidden]
    return f"{node.op.name}({', '.join(inputs + options)})"


def _contents(node: Expr) -> list[str]:
    """Describe what runs inside a node of blocks."""
    if node.op is not BLOCKS:
        return []
    region = node.params["region"]
    rows, workspace = region.runner.footprint()
    steps = ", ".join(x.op.name for x in region.members if x.op.kind != "view" or len(x.inputs) > 1)
    grid = " x ".join(map(str, region.grid))
    return [f"{grid} rows, {rows} at a time, in {workspace} bytes:", *textwrap.wrap(steps, 80)]


def _text(value: Any) -> str:
    if isinstance(value, Slice):
        ends = ":".join("" if end is None else str(end) for end in value[:2])
        return ends if value.step == 1 else f"{ends}:{value.step}"
    return f"[{', '.join(map(_text, value))}]" if type(value) is tuple else str(value)


def _type(spec: Any) -> str:
    return f"{spec.dtype} {spec.shape}" if type(spec) is Spec else ", ".join(map(_type, spec))


def _place(origin: Origin) -> str:
    return f"{os.path.basename(origin.file)}:{origin.line}"


def _quote(text: str) -> str:
    for plain, escaped in ("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("&", "&amp;"):
        text = text.replace(plain, escaped)
    # Graphviz stops at a NUL, and passes the other control characters on into invalid SVG.
    shown = "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text)
    return f'"{shown}"'
