"""A norm with its neighbours: the residual before it, and what is applied to its result."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

import jaxnorm

from ..matching import attempt, need
from ..node import F32, FLOATS, Node, interior, narrowed, next_use
from ..site import Reader, Search, Site, nodes_of
from ..spans import span_of
from ..views import View, view
from .activation import activation_after
from .layout import Layout, any_layout, best_layout
from .normalized import Norm, norm_at, step
from .residual import Residual, residual_of


def norm(search: Search, node: Node) -> Site:
    stages = [norm_at(search, node)]  # With one more step each.
    while grown := attempt(_with_step, search, stages[-1]):
        stages.append(grown)
    whole, layout = _with_activation(search, stages[-1]), any_layout(stages[-1])
    x, residual = whole.x, None
    if layout.is_last_axis and x.dtype == x.node.dtype and not x.is_named:
        residual = attempt(residual_of, search, x.node, layout.like.shape)
    need(not whole.is_own or residual or whole is not stages[0])

    # From the plainest site to the fullest, each with the one before it to fall back on.
    choices = [*_without_per_token(stages, layout), (whole, layout)]
    site = None
    for added in [None, residual] if residual else [None]:
        for stage, own_layout in choices:
            site = _site(node, stage, own_layout, added, site)
    if residual:
        residual.take(search)
    search.taken.update(stage.result for stage in stages)
    return need(site)


def _without_per_token(stages: list[Norm], whole: Layout) -> list[tuple[Norm, Layout]]:
    """The last stage before the parameters become as large as x, if they do."""
    for stage in reversed(stages) if whole.is_per_token else ():
        layout = attempt(any_layout, stage)
        if layout and not layout.is_per_token and layout.like.shape == whole.like.shape:
            return [(stage, layout)]
    return []


def _with_step(search: Search, norm: Norm) -> Norm:
    """The norm with one more operation on its result, if a kernel still takes it."""
    node = need(next_use(norm.result))
    need(node.op in ("mul", "div", "add", "sub", "dot_general") and not norm.shortcut)
    side = int(view(node.inputs[0]).node is not norm.result and node.op not in ("div", "sub"))
    if node.op == "dot_general":
        op, (own, other, node) = "mul", _einsum(node, side)
    else:
        op, own, other = node.op, view(node).args()[side], view(node).args()[1 - side]
    need(own.node is norm.result and other.node is not norm.result and own.is_full)
    need(node not in search.taken and (other.const is None or math.isfinite(other.const)))
    grown = norm.replace(result=node, likes=(*norm.likes, node))
    is_modulated = any(step.value.is_full for step in norm.steps)
    if other.is_full and norm.rows.span and op != "mul" and not is_modulated:
        need(op == "add")
        grown = grown.replace(shortcut=other)
    else:
        grown = grown.replace(steps=(*norm.steps, step(op, other)))
    best_layout(grown)
    return grown


def _einsum(node: Node, side: int) -> tuple[View, View, Node]:
    """`einsum("...d,d->...d")` is a product that contracts nothing, and then a transpose."""
    large, small = node.inputs[side], node.inputs[1 - side]
    contracted, batch = node.params["dimension_numbers"]
    axes = [*batch[side]]
    need(not contracted[0] and node.dtype in FLOATS and axes == sorted(axes))
    need([*batch[1 - side]] == [*range(len(small.shape))])
    order = [*axes, *(axis for axis in range(len(large.shape)) if axis not in axes)]
    wide = [axis for axis in order if large.shape[axis] > 1]
    if wide != sorted(wide):
        product, node = node, need(next_use(node))
        need(node.op == "transpose" and node.inputs[0].shape == product.shape)
        need([order[axis] for axis in node.params["permutation"]] == sorted(order))
    return view(large), view(small, span_of(large.shape, axes), large.size), node


def _with_activation(search: Search, norm: Norm) -> Norm:
    found = attempt(activation_after, norm.result)
    if not found or found[1] in search.taken:
        return norm
    return norm.replace(activation=found[0], result=found[1])


def _site(
    anchor: Node, norm: Norm, layout: Layout, residual: Residual | None, simpler: Site | None
) -> Site:
    op, like = f"add_{layout.op}" if residual else layout.op, layout.like
    operands = residual.operands() if residual else nodes_of(norm.x)
    operands += nodes_of(norm.shortcut, *(step.value for step in norm.steps))
    results = [norm.result, norm.x.node] if residual else [norm.result]
    hidden = interior(results, operands)
    # The statistics that something else uses too. An own call lists only those.
    extras = [n for n in (*norm.means, *norm.variances) if norm.is_own or n not in hidden]

    def build(read: Reader) -> dict[Node, Array]:
        keywords = layout.keywords | _affine(read, norm, layout)
        keywords |= residual.keywords(read, like) if residual else {"x": read(norm.x, like)}
        if norm.shortcut:
            keywords["shortcut"] = read(norm.shortcut, like)
        returned = getattr(jaxnorm, op)(
            **keywords,
            epsilon=(norm.epsilon or 0.0) / norm.factor,
            activation=norm.activation,
            dtype=narrowed(norm.result),
            return_stats=bool(extras),
            implementation=read.implementation,
        )
        returned = returned if isinstance(returned, tuple) else (returned,)
        values, stats = dict(zip(results, returned, strict=False)), returned[-1]
        for node in extras:
            values[node] = stats.mean if node in norm.means else stats.var * norm.factor
        return values

    return Site(
        op=op,
        anchor=anchor,
        x=norm.x,
        width=norm.rows.width,
        operands=operands,
        results=results,
        extras=extras,
        build=build,
        draws_mask=bool(residual and residual.dropout),
        has_collective=bool(norm.rows.axis_names),
        why_unsupported=_why_unsupported(norm, layout),
        why_slow=_why_slow(layout),
        simpler=simpler,
        is_listed=not norm.is_own,
    )


def _why_unsupported(norm: Norm, layout: Layout) -> str:
    if norm.epsilon is None:
        return "epsilon is not a constant"
    if norm.rows.axis_names and "axis_name" not in layout.keywords:
        return "only batch_norm takes statistics over a named axis"
    return ""


def _why_slow(layout: Layout) -> str:
    if layout.is_per_token:
        return "the parameters are as large as x"
    plane = math.prod(layout.like.shape[layout.covered[0] + 1 :])
    if layout.op == "group_norm" and plane > 1 and plane % 2:
        return "XLA is faster on channels-first planes of an odd size"
    return ""


def _affine(read: Reader, norm: Norm, layout: Layout) -> dict[str, Any]:
    """The steps as a scale and a bias. Several are joined first, on the small arrays."""
    ops, like = [step.op for step in norm.steps], layout.like
    found: dict[str, Any] = {}
    if norm.factor == 1 and ops in ([], ["mul"], ["add"], ["mul", "add"]):
        for op, value, _ in norm.steps:
            found["scale" if op == "mul" else "bias"] = read.parameter(value, like)
        offset = norm.steps[0].offset if ops else 0.0
    else:
        found["scale"], offset = jnp.asarray(norm.factor**-0.5), 0.0
        for op, value, constant in norm.steps:
            array = constant + read(value, like).astype(jnp.promote_types(value.dtype, F32))
            if op in ("add", "sub"):
                found["bias"] = found.get("bias", 0) + (array if op == "add" else -array)
            else:
                found = {k: p * array if op == "mul" else p / array for k, p in found.items()}
    return {name: _parameter(p, layout) for name, p in found.items()} | {"scale_offset": offset}


def _parameter(array: Array, layout: Layout) -> Array:
    """In a shape that the layout's function takes."""
    sizes = layout.like.aval.shape
    own = array.shape or (1,) * len(sizes)
    shape = tuple(sizes[a] if a in layout.covered else size for a, size in enumerate(own))
    array = array if array.shape == shape else jnp.broadcast_to(array, shape)
    if "axis" in layout.keywords:
        return array
    batch = shape[: layout.keywords.get("batch_dims", 0)]
    varies = any(size != 1 for size in batch)
    return array.reshape(*(batch if varies else ()), sizes[layout.covered[0]])
