"""Records what each call is lowered to, while `explain` is listening.

JAX lowers a function once however often it is called. So each entry also leaves an unused constant
in the program, and the program's own structure then says how often and in which order.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import Array
from jax.interpreters import ad, batching, mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from . import interpreters
from .compat import Primitive

_ATTRIBUTE = "jaxnorm.entry"


@dataclasses.dataclass
class Entry:
    op: str
    shape: tuple[int, ...]
    dtype: np.dtype
    implementation: str
    reason: str
    call: Any  # None for code that is not jaxnorm's.
    is_provisional: bool = False  # Until XLA has chosen the shardings.

    def update(self, implementation: str, reason: str) -> None:
        self.implementation, self.reason = implementation, reason


_entries: contextvars.ContextVar[list[Entry] | None] = contextvars.ContextVar(
    "entries", default=None
)


@contextlib.contextmanager
def listening() -> Iterator[list[Entry]]:
    entries: list[Entry] = []
    token = _entries.set(entries)
    try:
        yield entries
    finally:
        _entries.reset(token)


def is_listening() -> bool:
    return _entries.get() is not None


def mark(op: str, aval: Any, implementation: str, reason: str, call: Any = None) -> Entry:
    """For lowering rules."""
    entry = Entry(op, aval.shape, aval.dtype, implementation, reason, call)
    if (entries := _entries.get()) is not None:
        constant = stablehlo.ConstantOp(ir.DenseElementsAttr.get(np.zeros((), np.int32)))
        constant.attributes[_ATTRIBUTE] = ir.StringAttr.get(str(len(entries)))
        entries.append(entry)
    return entry


def in_program_order(module: Any, entries: list[Entry]) -> Iterator[tuple[Entry, list[Any]]]:
    """An entry for each place in the program. A loop's body counts once.

    It comes with its location and those of the calls that lead to it, from the inside out.
    """
    symbols = ir.SymbolTable(module.operation)

    def visit(operation: Any, callers: list[Any]) -> Iterator[tuple[Entry, list[Any]]]:
        if _ATTRIBUTE in operation.attributes:
            index = int(ir.StringAttr(operation.attributes[_ATTRIBUTE]).value)
            yield entries[index], [operation.location, *callers]
        elif "callee" in operation.attributes:
            callee = symbols[ir.FlatSymbolRefAttr(operation.attributes["callee"]).value]
            yield from visit(callee, [operation.location, *callers])
        for region in operation.regions:
            for block in region:
                for inner in block:
                    yield from visit(inner, callers)

    return visit(symbols["main"], [])


def note(array: Array, op: str, reason: str) -> Array:
    """Returns `array`, and tells `explain` that plain JAX is about to work on it."""
    return _note.bind(array, op=op, reason=reason)


def _lower_note(ctx: Any, value: Any, *, op: str, reason: str) -> list[Any]:
    mark(op, ctx.avals_in[0], "xla", reason)
    return [value]


_note = Primitive("jaxnorm_note")
_note.def_impl(lambda array, **_: array)
_note.def_abstract_eval(lambda aval, **_: aval)
ad.deflinear2(_note, lambda cotangent, _, **__: [cotangent])
ad.primitive_jvps[_note] = lambda arrays, tangents, **params: (note(*arrays, **params), *tangents)
batching.defvectorized(_note)
mlir.register_lowering(_note, _lower_note)
interpreters.register_linear(_note)
