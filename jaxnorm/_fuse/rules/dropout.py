"""`where(uniform(key) < keep, x / keep, 0)`, or the same with a product."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

import jaxnorm

from .. import compat
from ..algebra import close, scaled, scalings
from ..matching import first, need
from ..node import F32, F64, Node, encloses, narrowed
from ..site import Dropout, Options, Reader, Search, Site, nodes_of
from ..views import View, view
from .calls import own_call


def dropout(search: Search, node: Node) -> Site:
    need(search.options.dropout)
    outer, masking = scaled(view(node))
    factor, mask, kept = _masked(masking)
    draw, keep = _drawn(mask)
    key = draw.node.inputs[0]
    # Nothing else may see the old mask.
    need(encloses(node, draw.node) and not _is_shared(key, search.options))
    x = first(u for c, u in scalings(kept) if close(outer * factor * c * keep, 1, kept.node.dtype))
    need(x.is_full and draw.is_full)  # A broadcast mask is cheap, and XLA joins it with the rest.
    like = draw.node if key.shape else node
    need(like.shape[: len(key.shape)] == key.shape)
    search.taken.update(v.node for v in (masking, kept) if v.node is not x.node)
    if not key.shape:
        search.dropouts[node] = Dropout(node, x, key, 1 - keep)

    def build(read: Reader) -> dict[Node, Array]:
        def drop(x: Array, key: Array) -> Array:
            return jaxnorm.dropout(x, rate=1 - keep, key=key, implementation=read.implementation)

        mapped: Callable[..., Array] = drop
        for _ in key.shape:  # Under vmap, each example has a key.
            mapped = jax.vmap(mapped)
        return {node: mapped(widened(read(x, like), node), read.values[key])}

    operands = [*nodes_of(x), key]
    return Site(
        op="dropout",
        anchor=node,
        x=x,
        operands=operands,
        results=[node],
        build=build,
        draws_mask=True,
    )


def own_dropout(search: Search, node: Node) -> None:
    """Offers a call of `jaxnorm.dropout` to its neighbours, which then draw the same mask."""
    own = own_call(node)
    need(own.name == "dropout" and own.operands.keys() == {"x", "key"})
    options, key = own.call.options, own.operands["key"]
    need(options.upscale and len(own.call.numbered) == len(own.shape) and key.is_full)
    need(own.operands["x"].is_full and key.node.size <= 4)
    x = own.operands["x"]
    search.dropouts[node] = Dropout(node, x, key.held, options.fixed_rate, is_raw=True)


def widened(x: Array, result: Node) -> Array:
    """For the functions that round to x's type, which may be narrower than the result's."""
    return x.astype(jnp.promote_types(x.dtype, narrowed(result)))


def _masked(v: View) -> tuple[float, View, View]:
    """v = factor * mask * kept."""
    if v.op == "select_n":
        need(len(v.node.inputs) == 3 and v.node.inputs[1].const == 0)
        mask, _, kept = v.args()
        return 1.0, mask, kept
    products = ((*scaled(mask), kept) for mask, kept in v.orders("mul"))
    factor, cast, kept = first(p for p in products if p[1].op == "convert_element_type")
    return factor, cast.args()[0], kept


def _drawn(mask: View) -> tuple[View, float]:
    """The uniform numbers behind a mask, and the share that it keeps."""
    need(mask.op in ("lt", "le", "gt", "ge"))
    draw, level = mask.args()
    need(draw.op == "uniform" and level.const is not None and draw.dtype in (F32, F64))
    _, low, high = draw.node.inputs
    keep = level.const if mask.op in ("lt", "le") else 1 - level.const
    need((low.const, high.const) == (0, 1) and 0 < keep < 1)
    return draw, keep


def passes_shared_key(call: Node, options: Options) -> bool:
    """Whether a mask that a call's body draws might be drawn again outside it."""
    kinds = (jnp.uint32, jax.dtypes.prng_key)
    keys = [key for key in call.inputs if any(jnp.issubdtype(key.dtype, kind) for kind in kinds)]
    return any(_is_shared(key, options) or call.inputs.count(key) > 1 for key in keys)


def _is_shared(key: Node, options: Options) -> bool:
    if len(key.users) != 1 or (key.op == "input" and options.shares_keys):
        return True
    if any(compat.bodies_of(key.producer.op, key.producer.eqn)):  # The body may have drawn from it.
        return True
    # A raw key is wrapped anew for each draw.
    return key.op == "random_wrap" and _is_shared(key.inputs[0], options)
