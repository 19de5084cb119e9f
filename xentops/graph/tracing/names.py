"""Which variables and attributes a function's code uses, and how."""

import dis
import enum
import re
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple


class Use(enum.IntEnum):
    """How much of a value can reach the result."""

    WRITTEN = 1  # nothing: it is only assigned, counted up or appended to
    HELD = 2  # which object it is: it goes straight to `lazy`
    KEYED = 3  # some items: it is only indexed with constants
    READ = 4


class Names(NamedTuple):
    variables: dict[str, Use]  # global and closed-over
    attributes: dict[str, Use]
    keys: dict[tuple[str, Any], Use]  # by the name that is indexed, and the constant
    imports: frozenset[str]


# Instructions are spelled as a letter each, so that patterns can tell the uses apart. What no
# pattern knows, as in a newer Python, counts as read.
_LETTERS = {
    **dict.fromkeys(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"), "v"),
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"), "a"),
    **dict.fromkeys(("LOAD_FAST", "LOAD_FAST_BORROW"), "l"),
    **dict.fromkeys(("LOAD_CONST", "LOAD_SMALL_INT"), "c"),
    **dict.fromkeys(("STORE_GLOBAL", "STORE_DEREF"), "V"),
    **{"STORE_ATTR": "A", "STORE_SUBSCR": "S", "BINARY_SUBSCR": "s", "[]": "s", "+=": "+"},
    "CALL": "(",
}
_IGNORED = {"COPY", "SWAP", "PUSH_NULL", "PRECALL", "EXTENDED_ARG"}
_COUNTED_UP = re.compile(r"[va](?=(cs)?c\+[VAS])")
_ONLY_ARGUMENT = re.compile(r"[vl]a*(cs)?(?=\()")


@lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    """Return the names in `code` and in the functions that it defines."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _IGNORED]
    text = "".join(
        _LETTERS.get(step.argrepr if step.opname == "BINARY_OP" else step.opname, ".")
        for step in steps
    )
    uses = {i: Use.READ if c.islower() else Use.WRITTEN for i, c in enumerate(text) if c in "vaVA"}
    keys: dict[tuple[str, Any], Use] = {}
    starts = [i + 1 for i in uses if steps[i].argval == "lazy"]
    held = {m.end() - 1 for start in starts if (m := _ONLY_ARGUMENT.match(text, start))}
    for i in [i for i in uses if text[i].islower()]:
        appended = text[i + 1] == "a" and steps[i + 1].argval in ("append", "extend", "add")
        if appended or _COUNTED_UP.match(text, i):
            uses[i] = Use.WRITTEN
        elif i in held:
            uses[i] = Use.HELD
        elif text.startswith("cs", i + 1):
            uses[i], key = Use.KEYED, (steps[i].argval, steps[i + 1].argval)
            merge(keys, {key: Use.HELD if i + 2 in held else Use.READ})

    variables: dict[str, Use] = {}
    attributes: dict[str, Use] = {}
    imports = {step.argval for step in steps if step.opname == "IMPORT_NAME"}
    for i, use in uses.items():
        merge(variables if text[i] in "vV" else attributes, {steps[i].argval: use})
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = names_in(constant)
            merge(variables, inner.variables)
            merge(attributes, inner.attributes)
            merge(keys, inner.keys)
            imports |= inner.imports
    return Names(variables, attributes, keys, frozenset(imports))


def merge(uses: dict[Any, Use], more: dict[Any, Use]) -> None:
    """Keep each name's deepest use."""
    for name, use in more.items():
        uses[name] = max(use, uses.get(name, use))
