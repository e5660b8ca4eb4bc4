"""Looks into the functions with derivative rules that are known: JAX's own, and jaxnorm's.

They stay whole in the graph, so a call that no site replaces keeps its rule.
"""

from typing import Any, NamedTuple

from .. import compat
from ..graph import Graph
from ..matching import need
from ..node import Node
from ..spans import Shape, whole
from ..views import View, broadcast, view


class Body:
    def __init__(self, call: Node) -> None:
        self._call, self.graph = call, Graph(compat.rule_body(call.eqn), open_rules=True)

    def result(self, v: View) -> View:
        """The call's view, from the inside."""
        return view(self.graph.outputs[0], v.span, v.size)

    def argument(self, v: View) -> View:
        """A view of one of the body's inputs, from the outside."""
        need(v.node in self.graph.inputs and v.dtype == v.node.dtype)
        return view(self._call.inputs[self.graph.inputs.index(v.node)], v.span, v.size)


class OwnCall(NamedTuple):
    """A kernel that the program calls already, as the stock layers do under `accelerate`."""

    name: str
    call: Any  # Its `Call`.
    shape: Shape
    operands: dict[str, View]
    results: dict[str, Node]  # Those that are used.


def own_call(node: Node) -> OwnCall:
    need(node.op == "jaxnorm")
    body = Body(node)
    kernels = [inner for inner in body.graph.nodes if inner.op.startswith("jaxnorm_")]
    need(len(kernels) == 1)
    kernel, call = kernels[0], need(kernels[0].params.get("call"))
    need(call.implementation != "xla")
    shape, size = kernel.inputs[0].shape, kernel.inputs[0].size
    operands = {}
    for name, source in zip(call.operands, kernel.inputs, strict=True):
        inner = view(source) if name == "key" else broadcast(source, shape, whole(size), size)
        operands[name] = body.argument(inner)
    results = {}
    for result in [node] if node.aval is not None else node.users:
        inner = view(body.graph.outputs[result.value or 0])
        need(inner.is_full and (inner.node is kernel or kernel in inner.node.inputs))
        results[call.results[inner.node.value or 0].name] = result
    return OwnCall(kernel.op.removeprefix("jaxnorm_"), call, shape, operands, results)
