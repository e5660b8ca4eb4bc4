"""What is known while tracing: numbers such as an epsilon, and arrays such as a causal mask."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from .matching import attempt, need
from .node import FLOATS, MARKERS, Node

_NUMBERS = {*FLOATS, *map(np.dtype, ("bool", "int32", "int64"))}
_MOST_VALUES, _DEEPEST = 2**26, 16


def _select(which: Any, *cases: Any) -> Any:
    if len(cases) == 2:  # Ten times as fast.
        return np.where(which, cases[1], cases[0])
    return np.choose(np.asarray(which, np.int8), cases)


_MOVES = {"reshape", "squeeze", "slice", "broadcast_in_dim"}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "max": np.maximum,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "select_n": _select,
    **dict.fromkeys(("convert_element_type", "stop_gradient", "copy", "pvary"), np.asarray),
    **dict.fromkeys(MARKERS, np.asarray),
}
_OF_NUMBERS: dict[str, Callable[..., Any]] = _ELEMENTWISE | dict.fromkeys(_MOVES, np.asarray)
_OF_NUMBERS |= {"div": np.divide, "pow": np.power, "sqrt": np.sqrt, "rsqrt": lambda a: a**-0.5}
_OF_ARRAYS = _ELEMENTWISE | {"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert}


def _is_concrete(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) and getattr(value, "is_fully_addressable", True)


def number_of(node: Node) -> Any:
    """The one number that all of a node's elements are, or None."""
    if not node.size or node.dtype not in _NUMBERS:
        return None
    if node.op == "value" and node.size == 1 and _is_concrete(node.value):
        return np.asarray(node.value, node.dtype).item()
    numbers = [source.const for source in node.inputs]
    if node.op not in _OF_NUMBERS or None in numbers:
        return None
    if any(isinstance(number, int) and abs(number) >= 2**53 for number in numbers):
        return None  # float64 would round it.
    with np.errstate(all="ignore"):
        exact = _OF_NUMBERS[node.op](*map(np.float64, numbers))
        rounded = np.asarray(exact).astype(node.dtype).item()
    return rounded if node.dtype in FLOATS or (rounded == exact and abs(exact) < 2**53) else None


class KnownArrays:
    """Evaluates with NumPy, which compiles nothing. A mask of every layer is built once."""

    def __init__(self) -> None:
        self._arrays: dict[Hashable, np.ndarray] = {}

    def get(self, node: Node) -> np.ndarray | None:
        recipe = attempt(_recipe, node, _DEEPEST)
        if recipe is None:
            return None
        if recipe not in self._arrays:
            with np.errstate(all="ignore"):
                self._arrays[recipe] = _evaluate(node)
        return self._arrays[recipe]


def _recipe(node: Node, depth: int) -> Hashable:
    """Equal recipes give equal arrays. There is no match for what cannot be evaluated."""
    need(depth and 0 < node.size <= _MOST_VALUES and node.dtype in _NUMBERS)
    if node.const is not None:
        return node.const, node.shape, node.dtype
    if node.op == "value":
        need(_is_concrete(node.value))
        return id(node.value), node.dtype
    need(node.op in _OF_ARRAYS or node.op in _MOVES or node.op == "iota")
    need(node.op != "reshape" or node.source)
    inputs = tuple(_recipe(source, depth - 1) for source in node.inputs)
    return node.op, node.shape, node.dtype, str(node.params), inputs


def _evaluate(node: Node) -> np.ndarray:
    params = node.params
    if node.const is not None or node.op == "value":
        array = node.value if node.const is None else node.const
    elif node.op in ("iota", "broadcast_in_dim"):
        axes = params.get("broadcast_dimensions", [params.get("dimension")])
        array = _evaluate(node.inputs[0]) if node.inputs else np.arange(node.shape[axes[0]])
        array = array.transpose(np.argsort(np.asarray(axes, int)))
        array = np.expand_dims(array, tuple(a for a in range(len(node.shape)) if a not in axes))
    elif node.op == "slice":
        steps = params["strides"] or [1] * len(node.shape)
        ranges = map(slice, params["start_indices"], params["limit_indices"], steps)
        array = _evaluate(node.inputs[0])[tuple(ranges)]
    elif node.op in _MOVES:
        array = _evaluate(node.inputs[0]).reshape(node.shape)
    else:
        array = _OF_ARRAYS[node.op](*(compact(_evaluate(source)) for source in node.inputs))
    return np.broadcast_to(compact(np.asarray(array)).astype(node.dtype, copy=False), node.shape)


def compact(array: np.ndarray) -> np.ndarray:
    """With a size of 1 along the axes that only repeat it, such as a mask's batch and heads."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
