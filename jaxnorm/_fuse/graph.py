"""A jaxpr as a graph of values, with its light inner `jit`s inlined."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from . import compat
from .constants import number_of
from .node import BF16, F16, F32, MARKERS, OUTPUT, Node

_KEEP_ORDER = {"reshape", "squeeze", "copy", "pvary", "slice", "reduce_sum", *MARKERS}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}

Splits = dict[compat.Eqn, tuple[compat.Eqn, compat.Jaxpr]]


@dataclasses.dataclass(eq=False)
class InlinedCall:
    """A `jit` that is bound again as a whole, if no site reaches into it."""

    eqn: compat.Eqn
    origin: compat.Origin
    inputs: Sequence[Node]
    outputs: Sequence[Node]
    nodes: Sequence[Node]

    def bind(self, values: Mapping[Node, Any]) -> dict[Node, Any]:
        with compat.written_at(self.eqn, self.origin):
            results = compat.bind(self.eqn, [values[node] for node in self.inputs])
        results = [results] if len(self.outputs) == 1 else results
        return dict(zip(self.outputs, results, strict=True))


class Graph:
    """The `jit`s in `splits` are read as a call of their trunk, with their tail inlined.

    With `open_rules`, functions with derivative rules are inlined too: never replay that.
    """

    def __init__(
        self, jaxpr: compat.Jaxpr, splits: Splits | None = None, open_rules: bool = False
    ) -> None:
        self.nodes: list[Node] = []
        self.inlined: list[InlinedCall] = []  # The outermost ones.
        self._splits, self._open_rules = splits or {}, open_rules
        self._last_effect: tuple[Node, ...] = ()
        self.inputs = [self._add("input", var.aval) for var in compat.opened(jaxpr)[0].invars]
        self.outputs = self._read(jaxpr, self.inputs, None)
        self.roots = [*self._last_effect, *self.outputs]
        for node in self.roots:
            node.users.append(OUTPUT)
        for node in reversed(self.nodes):
            for source in {*node.inputs, *node.after} if node.users else ():
                source.users.append(node)

    def _add(self, op: str, aval: compat.Aval, *args: Any, **kwargs: Any) -> Node:
        node = Node(op, aval, len(self.nodes), *args, **kwargs)
        node.const, node.source = number_of(node), _source_of(node)
        self.nodes.append(node)
        return node

    def _read(
        self, closed: compat.Jaxpr, arguments: Sequence[Node], call: compat.Origin | None
    ) -> list[Node]:
        jaxpr, constants = compat.opened(closed)
        nodes = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, constants, strict=True):
            nodes[var] = self._add("value", var.aval, value=value)

        def read(atom: Any) -> Node:
            if compat.is_literal(atom):
                return self._add("value", atom.aval, value=atom.val)
            return nodes[atom]

        for eqn in jaxpr.eqns:
            results = self._apply(eqn, [*map(read, eqn.invars)], compat.origin_of(eqn, call))
            nodes.update(zip(eqn.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _apply(self, eqn: compat.Eqn, inputs: list[Node], origin: compat.Origin) -> list[Node]:
        if eqn in self._splits:
            trunk, tail = self._splits[eqn]
            arguments = [*inputs, *self._apply(trunk, inputs, origin)]
            return self._read(tail, arguments, compat.origin_inside(eqn, origin))
        op = "differentiated" if compat.is_differentiated(origin) else compat.op_of(eqn)
        body = compat.light_body(eqn) if op == "jit" else None
        if body is None and self._open_rules:
            body = compat.rule_body(eqn)
        if body is not None:
            first_node, first_call = len(self.nodes), len(self.inlined)
            outputs = self._read(body, inputs, compat.origin_inside(eqn, origin))
            call = InlinedCall(eqn, origin, inputs, outputs, self.nodes[first_node:])
            self.inlined[first_call:] = [call]
            return outputs
        avals = [var.aval for var in eqn.outvars]
        node = self._add(op, avals[0] if len(avals) == 1 else None, inputs, eqn, origin)
        if eqn.effects and compat.has_effects(eqn):
            node.after, self._last_effect = self._last_effect, (node,)
        if len(avals) == 1:
            return [node]
        return [self._add("result", aval, [node], value=i) for i, aval in enumerate(avals)]


def _source_of(node: Node) -> Node | None:
    op, inputs = node.op, node.inputs
    if op in _NEUTRAL:  # Flax's RMSNorm subtracts a mean of zeros.
        for value, other in (inputs, inputs[::-1]) if op in ("add", "mul") else (inputs,):
            if other.const == _NEUTRAL[op] and value.aval == node.aval:
                return value
        return None
    if op == "select_n":
        return None if inputs[0].const is None else inputs[1 + int(inputs[0].const)]
    if op == "convert_element_type":  # Never through float8, integers or float64.
        dtypes = {node.dtype, inputs[0].dtype}
        return inputs[0] if len(dtypes) == 1 or dtypes in ({BF16, F32}, {F16, F32}) else None
    if op == "broadcast_in_dim":
        axes = [*node.params["broadcast_dimensions"]]
        return inputs[0] if axes == sorted(axes) else None
    if op == "transpose":
        axes = [axis for axis in node.params["permutation"] if inputs[0].shape[axis] != 1]
        return inputs[0] if axes == sorted(axes) else None
    if op == "gather":  # Optax drops an axis of size 1 with `take`.
        numbers = node.params["dimension_numbers"]
        takes_all = inputs[1].const == 0 and inputs[1].size == len(numbers.start_index_map)
        return inputs[0] if takes_all and node.size == inputs[0].size else None
    transposes = op == "reshape" and node.params["dimensions"] is not None
    keeps_order = op in _KEEP_ORDER and not transposes and node.size == inputs[0].size
    return inputs[0] if keeps_order else None
