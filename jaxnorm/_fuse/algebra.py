"""Patterns of arithmetic that several rules share. Each docstring gives the identity it finds."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .matching import first, need
from .node import BF16, F16, F32, F64, FLOATS
from .views import View, same

_TOLERANCE = {BF16: 6e-3, F16: 8e-4, F32: 1e-6, F64: 1e-14}
_EXPONENTS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}


def close(written: float, exact: float, dtype: np.dtype) -> bool:
    """Whether a constant is `exact`, rounded to its type: in bfloat16, 0.9 is 0.8984."""
    return abs(written - exact) <= _TOLERANCE[dtype] * abs(exact)


def power(v: View) -> tuple[View, float]:
    """v = base ** exponent."""
    if v.op in _EXPONENTS:
        return v.args()[0], _EXPONENTS[v.op]
    if v.op == "integer_pow":
        return v.args()[0], v.node.params["y"]
    if v.op == "pow" and v.node.inputs[1].const is not None:
        return v.args()[0], v.node.inputs[1].const
    if v.op == "mul" and same((args := v.args())[0], args[1]):
        return args[0], 2
    return v, 1


def factors(
    v: View, is_atom: Callable[[View], object], exponent: float = 1, depth: int = 6
) -> list[tuple[View, float]]:
    """v = the product of base ** exponent. A root is never spread: sqrt(x * x) is not x."""
    if v.const is not None or not depth or is_atom(v):
        return [(v, exponent)]
    if v.op in ("mul", "div"):
        (a, b), second = v.args(), exponent if v.op == "mul" else -exponent
        return factors(a, is_atom, exponent, depth - 1) + factors(b, is_atom, second, depth - 1)
    base, own = power(v)
    if own == -1:
        return factors(base, is_atom, -exponent, depth - 1)
    return [(base, own * exponent) if abs(own) == 0.5 else (v, exponent)]


def _is_factor(v: View) -> bool:
    return bool(v.const) and math.isfinite(v.const)


def scalings(v: View) -> Iterator[tuple[float, View]]:
    """Every v = c * u with a constant c, from the outermost u on."""
    c = 1.0
    yield c, v
    while v.op in ("mul", "div", "neg") and v.node.dtype in FLOATS and v.const is None:
        args = v.args()
        if v.op == "neg":
            c, v = -c, args[0]
        elif _is_factor(args[1]):
            c, v = c * args[1].const if v.op == "mul" else c / args[1].const, args[0]
        elif _is_factor(args[0]) and v.op == "mul":
            c, v = c * args[0].const, args[1]
        else:
            return
        yield c, v


def scaled(v: View) -> tuple[float, View]:
    """The innermost of `scalings`."""
    return [*scalings(v)][-1]


def offset(v: View) -> tuple[float, View]:
    """v = c + u with a constant c, which may be 0."""
    return next(((c.const, u) for c, u in v.orders("add") if c.const is not None), (0.0, v))


def difference(v: View) -> list[View]:
    """v = a - b."""
    if v.op == "sub":
        return v.args()
    return first([a, b.args()[0]] for a, b in v.orders("add") if b.op == "neg")


def signed_terms(v: View, sign: int = 1, depth: int = 3) -> list[tuple[int, View]]:
    """v = the sum of sign * term."""
    signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}.get(v.op)
    if not signs or not depth or v.const is not None:
        return [(sign, v)]
    pairs = zip(signs, v.args(), strict=True)
    return [term for own, arg in pairs for term in signed_terms(arg, sign * own, depth - 1)]


class Selection(NamedTuple):
    """where(mask, x, filler), or if negated where(mask, filler, x)."""

    mask: View
    is_negated: bool
    x: View
    filler: float

    def has_mask_of(self, other: "Selection") -> bool:
        return self.is_negated == other.is_negated and same(self.mask, other.mask)


def selection(v: View) -> Selection:
    need(v.op == "select_n" and len(v.node.inputs) == 3 and v.node.inputs[0].dtype == bool)
    mask, if_false, if_true = v.args()
    need((if_false.const is None) != (if_true.const is None))
    if if_true.const is None:
        return Selection(mask, False, if_true, if_false.const)
    return Selection(mask, True, if_false, if_true.const)
