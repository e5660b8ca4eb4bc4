"""A norm with its neighbours: the residual before it, and what is applied to its result."""

import math

from jax import Array

import jaxnorm

from ...primitives.axes import NamedAxes, rows_across
from .. import compat
from ..matching import attempt, need
from ..node import FLOATS, Node, interior, narrowed, next_use, reaches
from ..site import Reader, RmsNorm, Search, Site, nodes_of
from ..spans import span_of
from ..views import View, view
from .activation import activation_after
from .affine import affine_keywords
from .layout import Layout, any_layout, best_layout
from .normalized import Norm, norm_at, step
from .residual import Residual, residual_of
from .sandwich import sandwich


def norm(search: Search, node: Node) -> Site | None:
    stages = [norm_at(search, node)]  # With one more step each.
    while grown := attempt(_with_step, search, stages[-1]):
        stages.append(grown)
    whole, layout = _with_activation(search, stages[-1]), any_layout(stages[-1])
    x, residual, has_skip = whole.x, None, False
    if layout.is_last_axis and x.dtype == x.node.dtype and not x.is_named:
        residual = attempt(residual_of, search, x.node, layout.like.shape)
        has_skip = not residual and _has_skip_path(whole)

    # From the plainest site to the fullest, each with the one before it to fall back on.
    choices = [*_without_per_token(stages, layout), (whole, layout)]
    plain = attempt(_as_rms_norm, *choices[0])
    site = None
    if not whole.is_own or residual or whole is not stages[0]:
        for added in [None, residual] if residual else [None]:
            for stage, own_layout in choices:
                site = _site(node, stage, own_layout, added, site)
    if has_skip:
        site = _site(node, whole, layout, None, site, skip=x.held)
    if residual:
        residual.take(search)
        if plain and plain.result is whole.result:
            site = attempt(sandwich, search, residual, plain, need(site)) or site
    elif plain:
        search.rms_norms[plain.result] = search.rms_norms_of[x.node] = plain
    if site:
        search.taken.update(stage.result for stage in stages)
    return site


def _hidden(norm: Norm) -> list[Node]:
    """What is dead once a kernel computes the norm from its x."""
    return interior([norm.result], nodes_of(norm.x, *(step.value for step in norm.steps)))


def _has_skip_path(norm: Norm) -> bool:
    """Whether x's other uses are sums with what comes of the norm.

    They depend on all that the kernel reads, so they can take x from it under any transformation.
    """
    others = set(norm.x.held.users).difference(_hidden(norm))
    return bool(others) and all(n.op == "add" and reaches(norm.result, n) for n in others)


def _as_rms_norm(norm: Norm, layout: Layout) -> RmsNorm:
    need(layout.op == "rms_norm" and layout.covered == (len(layout.like.shape) - 1,))
    need(
        not (
            norm.activation
            or norm.rows.axis_names
            or layout.is_per_token
            or _why_unsupported(norm, layout)
        )
    )
    need(all(step.op in ("mul", "div") for step in norm.steps))
    need(not norm.variances or (not norm.is_own and {*norm.variances} <= {*_hidden(norm)}))

    def scale(read: Reader) -> tuple[Array | None, float]:
        keywords = affine_keywords(read, norm, layout)
        return keywords.get("scale"), keywords["scale_offset"]

    epsilon, parameters = (norm.epsilon or 0.0) / norm.factor, (step.value for step in norm.steps)
    return RmsNorm(norm.result, norm.x, layout.like, epsilon, nodes_of(*parameters), scale)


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
    anchor: Node,
    norm: Norm,
    layout: Layout,
    residual: Residual | None,
    simpler: Site | None,
    skip: Node | None = None,
) -> Site:
    op, like = f"add_{layout.op}" if residual else layout.op, layout.like
    operands = residual.operands() if residual else nodes_of(norm.x)
    operands += nodes_of(norm.shortcut, *(step.value for step in norm.steps))
    results = [norm.result, norm.x.node] if residual else [norm.result]
    hidden = interior(results, operands)
    # The statistics that something else uses too. An own call lists only those.
    extras = [n for n in (*norm.means, *norm.variances) if norm.is_own or n not in hidden]
    # Those of split rows stay as written: their cotangents would need a collective of their own.
    across = _mesh_axes(norm) if "axis" in layout.keywords else ()
    extras = [] if across else extras

    def build(read: Reader) -> dict[Node, Array]:
        keywords = layout.keywords | affine_keywords(read, norm, layout)
        keywords |= residual.keywords(read, like) if residual else {"x": read(norm.x, like)}
        if norm.shortcut:
            keywords["shortcut"] = read(norm.shortcut, like)
        if skip:
            keywords["residual"] = None
        with rows_across(across):
            returned = getattr(jaxnorm, f"add_{op}" if skip else op)(
                **keywords,
                epsilon=(norm.epsilon or 0.0) / norm.factor,
                activation=norm.activation,
                dtype=narrowed(norm.result),
                return_stats=bool(extras),
                implementation=read.implementation,
            )
        returned = returned if isinstance(returned, tuple) else (returned,)
        values = dict(zip([*results, skip] if skip else results, returned, strict=False))
        stats = returned[-1]
        for node in extras:
            values[node] = stats.mean if node in norm.means else stats.var * norm.factor
        return values

    return Site(
        op=op,
        anchor=anchor,
        x=norm.x,
        width=norm.rows.width,
        plane=math.prod(like.shape[layout.covered[0] + 1 :]) if op == "group_norm" else 1,
        operands=operands,
        results=results,
        extras=extras,
        skip=skip,
        build=build,
        draws_mask=bool(residual and residual.dropout),
        has_collective=bool(norm.rows.axis_names),
        why_unsupported=_why_unsupported(norm, layout),
        why_slow="the parameters are as large as x" if layout.is_per_token else "",
        simpler=simpler,
        is_listed=not norm.is_own,
    )


def _mesh_axes(norm: Norm) -> NamedAxes:
    """The named axes of its sums, if all are those of a `shard_map`."""
    aval, names = norm.x.node.aval, sorted(norm.rows.axis_names, key=str)
    are_manual = compat.manual_axes(aval).issuperset(names)
    return tuple((name, compat.axis_size(aval, name)) for name in names if are_manual)


def _why_unsupported(norm: Norm, layout: Layout) -> str:
    if norm.epsilon is None:
        return "epsilon is not a constant"
    if norm.rows.axis_names and "axis_name" not in layout.keywords and not _mesh_axes(norm):
        return "only batch_norm takes statistics over the axis of a vmap"
    return ""
