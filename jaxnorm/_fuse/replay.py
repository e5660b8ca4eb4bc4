"""Binds a plan's steps under the caller's transformations."""

import functools
import warnings
from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax.numpy as jnp

from . import compat
from .node import Node
from .plan import Plan, plan_of
from .replacement import Replacement, noted
from .schedule import Schedule, Step, inputs_of
from .site import Options


def rewrite(jaxpr: compat.Jaxpr, *, dropout: bool, implementation: Any) -> Sequence[Any]:
    """The results of a jaxpr without arguments. Its plan is not cached: `jit` does that."""
    plan = Plan(jaxpr, Options(dropout, implementation, compat.default_platform()))
    if plan.is_differentiated:
        warnings.warn(
            "jaxnorm.fuse leaves code that is already differentiated as it is. It belongs inside "
            "grad: write jax.grad(jaxnorm.fuse(loss)), not jaxnorm.fuse(jax.grad(loss)).",
            stacklevel=5,
        )
    return _replay(plan) if plan.has_sites else compat.evaluate(jaxpr, (), keep_lines=True)


def _replay(plan: Plan, *arguments: Any) -> list[Any]:
    schedule, graph = Schedule(plan), plan.graph
    given = dict(zip(graph.inputs, arguments, strict=True))
    last_use: dict[Node, Step | None] = {n: s for s in schedule.steps for n in inputs_of(s)}
    last_use |= dict.fromkeys(graph.outputs)
    values: dict[Node, Any] = {}
    computed: set[Node] = set()
    for step in schedule.steps:
        if isinstance(step, Node):
            # A site may now read later what a call would have deleted. The call gets a copy.
            donated = compress(step.inputs, compat.donated(step.eqn))
            copies = {n: jnp.copy(values[n]) for n in donated if last_use[n] is not step}
            readable = values | copies if copies else values
            results = {step: given[step] if step in given else _bind(plan, step, readable)}
        else:
            results = step.bind(values)
        for node, value in results.items():
            if node not in computed:
                for site, reason in schedule.refused.get(node, ()):
                    value = noted(value, site, reason)
                values[node] = value
                computed.add(node)
            elif isinstance(step, Replacement) and node is step.site.skip:
                values[node] = value
        for node in inputs_of(step):  # Outside `jit`, this frees the array.
            if last_use[node] is step:
                values.pop(node, None)
    return [values[node] for node in graph.outputs]


def _bind(plan: Plan, node: Node, values: dict[Node, Any]) -> Any:
    if node not in plan.calls:
        return node.bind(values)
    args = [values[source] for source in node.inputs]
    rewritten = functools.partial(_rewritten, plan.calls[node])
    with compat.written_at(node.eqn, node.origin):
        return compat.bind_with_bodies(node.eqn, args, rewritten)


def _rewritten(options: Options, body: compat.Jaxpr) -> compat.Jaxpr:
    plan = plan_of(body, options)
    if plan.has_sites and plan.rewritten is None:
        plan.rewritten = compat.retrace(body, functools.partial(_replay, plan))
    return plan.rewritten if plan.has_sites else body
