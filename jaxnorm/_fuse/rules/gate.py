"""`activation(x) * up`: with two inputs, with the halves of one, or around an RMS norm."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

import jaxnorm

from ..._ops.gate.api import bind_gate
from ..._ops.gate.reference import GateOptions
from ..matching import attempt, first, need
from ..node import Node, encloses, narrowed, next_use
from ..site import Reader, RmsNorm, Search, Site, nodes_of
from ..spans import Shape
from ..views import View, view
from .activation import activation_around
from .residual import peeled


class Gate(NamedTuple):
    x: View
    up: View
    activation: str
    product: Node


def gate(search: Search, node: Node) -> Site:
    x, activation, activated = activation_around(node)
    product = need(next_use(activated))
    need(activated not in search.taken and product.shape)
    up = first(other for own, other in view(product).orders("mul") if own.node is activated)
    need(up.is_full and up.node is not activated and view(x).is_full)
    found = Gate(view(x), up, activation, product)
    if norm := search.rms_norm_in(up, product):
        return _with_norm(search, found, norm, is_first=False)
    need(product not in search.taken)
    site = attempt(_packed, search, found) or _two_inputs(search, found)
    norm = search.rms_norms_of.get(product)
    if not norm or norm.x.is_named or not encloses(norm.result, product):
        return site
    search.add(site)  # It serves if the norm's site is refused.
    return _with_norm(search, found, norm, is_first=True)


def _with_norm(search: Search, found: Gate, norm: RmsNorm, is_first: bool) -> Site:
    x, result = (found.up, norm.result) if is_first else (norm.x, found.product)

    def build(read: Reader) -> dict[Node, Array]:
        scale, offset = norm.scale(read)
        y = jaxnorm.gated_rms_norm(
            read(x, norm.like),
            read(found.x, norm.like),
            scale,
            activation=found.activation,
            gate_first=is_first,
            epsilon=norm.epsilon,
            scale_offset=offset,
            dtype=narrowed(result),
            implementation=read.implementation,
        )
        return {result: y}

    return Site(
        op="gated_rms_norm",
        anchor=result,
        x=x,
        width=norm.like.shape[-1],
        operands=[*nodes_of(x, found.x), *norm.parameters],
        results=[result],
        build=build,
        simpler=search.sites.get(result),
        is_listed=False,  # The norm is a site too.
    )


def _without_bias(search: Search, v: View, root: Node, shape: Shape) -> tuple[View, View | None]:
    """A marker on the sum must stay where it is."""
    return peeled(search, v, "add", root, shape) if v.held is v.node else (v, None)


def _two_inputs(search: Search, found: Gate) -> Site:
    like = found.product
    x, x_bias = _without_bias(search, found.x, like, like.shape)
    up, up_bias = _without_bias(search, found.up, like, like.shape)

    def build(read: Reader) -> dict[Node, Array]:
        biases = x_bias and read.parameter(x_bias, like), up_bias and read.parameter(up_bias, like)
        settings = GateOptions(found.activation), narrowed(like).name, read.implementation
        return {like: bind_gate(read(x, like), read(up, like), biases, *settings)}

    return Site(
        op="gated_activation",
        anchor=like,
        x=x,
        width=like.shape[-1],
        operands=nodes_of(x, up, x_bias, up_bias),
        results=[like],
        build=build,
        why_slow=_why_slow(search, x, up),
    )


def _why_slow(search: Search, x: View, up: View) -> str:
    if not x.op == up.op == "dot_general":
        return "XLA joins the gate with what computes its inputs"
    return "" if search.options.platform == "cpu" else "XLA is as fast on two inputs"


def _packed(search: Search, found: Gate) -> Site:
    (like, axis, x_half), product = _half(found.x), found.product
    need(_half(found.up) == (like, axis, 1 - x_half) and encloses(product, like))
    need(math.prod(like.shape[axis:]) == 2 * product.shape[-1])
    packed, bias = _without_bias(search, view(like), product, like.shape)
    need(packed.is_full)
    options = GateOptions(found.activation, up_first=bool(x_half))

    def as_rows(array: Array) -> Array:
        leading, row = array.shape[:axis], like.aval.shape[axis:]
        return jnp.broadcast_to(array, (*leading, *row)).reshape(*leading, math.prod(row))

    def build(read: Reader) -> dict[Node, Array]:
        halves = bias and jnp.split(as_rows(read.parameter(bias, like)), 2, -1)
        biases = options.halves(*halves) if halves else (None, None)
        settings = options, narrowed(product).name, read.implementation
        return {product: bind_gate(as_rows(read(packed, like)), None, biases, *settings)}

    return Site(
        op="gated_activation",
        anchor=product,
        x=found.x,
        width=product.shape[-1],
        operands=nodes_of(packed, bias),
        results=[product],
        build=build,
    )


def _half(v: View) -> tuple[Node, int, int]:
    """The array that `v` is a half of, the axis along which it is cut, and the half's number."""
    need(v.held is v.node and v.op in ("result", "slice"))
    cut = v.node.producer
    need(cut.op in ("slice", "split", "unstack") and cut.inputs[0].size == 2 * v.node.size)
    whole = cut.inputs[0]
    if cut.op != "slice":
        need(len(cut.eqn.outvars) == 2)
        return whole, cut.params["axis"], v.node.value
    axis = first(a for a, size in enumerate(cut.shape) if size != whole.shape[a])
    start = cut.params["start_indices"][axis]
    need(start in (0, cut.aval.shape[axis]) and {*(cut.params["strides"] or ())} <= {1})
    return whole, axis, int(start != 0)
