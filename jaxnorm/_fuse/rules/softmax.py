"""Softmax and log-softmax of `where(mask, cap(scale * x) + bias, filler)`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxnorm

from ..algebra import Selection, selection
from ..constants import compact
from ..matching import attempt, need
from ..node import F16, F32, Node, narrowed, next_use
from ..site import Reader, Search, Site, nodes_of
from ..spans import Shape, Span, axes_of, count, fits, wide_axes
from ..views import View, view
from .calls import Body
from .exponentials import log_probabilities, probabilities, uncapped

_HIDING_FILLER = -0.99e9  # -1e9, with room for its rounding to bfloat16.
# The results of these are real logits, whatever their inputs hold. A body's input is not among
# them, since the code around the body may have masked it.
_REAL = {"dot_general", "tanh", "value"}
# These keep the size of their inputs, so they cannot make a filler.
_HARMLESS = {"mul", "div", "neg", "transpose", "sin", "cos", "slice", "concatenate"}


class _Mask(NamedTuple):
    selection: Selection
    is_causal: bool = False
    repairs: bool = False  # The kernel gives zeros for a row that is masked entirely.


class _Logits(NamedTuple):
    """cap(scale * traced_scale * x) + bias."""

    x: View
    scale: float = 1.0
    traced_scale: View | None = None
    cap: float | None = None
    bias: View | None = None

    def keywords(self, read: Reader, like: Node) -> dict[str, Any]:
        scale: Any = self.scale
        if self.traced_scale:
            traced = read(self.traced_scale, like).reshape(())
            scale *= traced.astype(jnp.promote_types(traced.dtype, F32))
        arrays = {"x": read(self.x, like), "bias": read(self.bias, like)}
        return arrays | {"scale": scale, "soft_cap": self.cap}


def softmax(search: Search, node: Node) -> Site:
    is_log, shape, result = node.op == "sub", node.shape, node
    masked = attempt(_masked_call, node)
    if masked:
        rows, x = masked[1], masked[0].x
    else:
        x, rows = (log_probabilities if is_log else probabilities)(view(node))
    axes = tuple(sorted(wide_axes(shape) - axes_of(rows, shape)))
    are_last = axes == tuple(range(axes[0], len(shape)))  # Otherwise neighbours cost a transpose.
    mask = None
    if masked:
        need(fits(masked[0].mask.span, shape))
        mask = _examined(search, masked[0], shape, axes)._replace(repairs=False)
    elif are_last and (found := attempt(_mask_of, search, x, node, axes, is_log)):
        (mask, result), x = found, found[0].selection.x
    logits = _with_neighbors(search, x, shape, result) if are_last else _Logits(x)
    need(logits.x.is_full and math.isfinite(logits.scale))
    where = mask.selection.mask if mask and not mask.is_causal else None
    function = jaxnorm.log_softmax if is_log else jaxnorm.softmax

    def build(read: Reader) -> dict[Node, Array]:
        visible = read(where, node)
        if mask and visible is not None and mask.selection.is_negated:
            visible = ~visible
        y = function(
            **logits.keywords(read, node),
            axis=axes,
            where=visible,
            causal=bool(mask and mask.is_causal),
            dtype=narrowed(result),
            implementation=read.implementation,
        )
        if mask and mask.repairs and visible is not None:
            y = _repaired(y, visible, axes, mask.selection.filler)
        return {result: y}

    return Site(
        op=function.__name__,
        anchor=node,
        x=logits.x,
        width=node.size // count(rows),
        operands=nodes_of(logits.x, logits.traced_scale, logits.bias, where),
        results=[result],
        build=build,
    )


def _repaired(y: Array, visible: Array, axes: tuple[int, ...], filler: float) -> Array:
    """A row that is masked entirely is uniform under a finite filler, and NaN under -inf."""
    width = jnp.asarray(math.prod(y.shape[axis] for axis in axes), float)
    share = jnp.nan if filler == -math.inf else (1 / width).astype(y.dtype)
    return jnp.where(visible.any(axes, keepdims=True), y, share)


def _with_neighbors(search: Search, x: View, shape: Shape, result: Node) -> _Logits:
    def peeled(v: View, op: str, is_taken_in: Callable[[View], bool]) -> tuple[View, View | None]:
        for rest, other in v.orders(op):
            if rest.is_full and other.const is None and is_taken_in(other):
                return (rest, other) if search.is_free(v, result) else (v, None)
        return v, None

    # float16's lowest number swallows the logits of a masked row only if the sum is rounded.
    x, bias = peeled(x, "add", lambda v: fits(v.span, shape) and x.dtype != F16)
    x, traced_scale = peeled(x, "mul", lambda v: not v.span)
    inner, scale, cap = uncapped(search, x, result)
    if traced_scale and cap:  # The kernel scales before the cap.
        return _Logits(x, traced_scale=traced_scale, bias=bias)
    return _Logits(inner, scale, traced_scale, cap, bias)


def _masked_call(node: Node) -> tuple[Selection, Span]:
    """`jax.nn.softmax(x, where=mask)`, where it is one call with a derivative rule."""
    need(node.op == "softmax")
    body = Body(node)
    outer = selection(body.result(view(node)))
    z, rows = probabilities(outer.x)
    inner = selection(z)
    need(outer.filler == 0 and inner.filler == -math.inf and inner.has_mask_of(outer))
    return inner._replace(mask=body.argument(inner.mask), x=body.argument(inner.x)), rows


def _mask_of(
    search: Search, x: View, node: Node, axes: tuple[int, ...], is_log: bool
) -> tuple[_Mask, Node]:
    """The mask on the logits, and the site's result: the program may mask that too."""
    found = selection(x)
    need(x.node not in search.taken and not x.is_named)
    need(found.x.is_full and fits(found.mask.span, node.shape))
    hides = not is_log and found.filler <= _HIDING_FILLER and _are_real(found.x.node)
    need(found.filler == -math.inf or hides)
    mask, use = _examined(search, found, node.shape, axes), next_use(node)
    after = attempt(selection, view(use)) if use and use not in search.taken else None
    is_masked_again = after and after.x.node is node and after.has_mask_of(found)
    if use and after and is_masked_again and after.filler == (-math.inf if is_log else 0):
        return mask._replace(repairs=False), use
    need(not is_log)  # Its masked results have a derivative, which the kernel's do not.
    return mask, node


def _are_real(logits: Node, depth: int = 8) -> bool:
    """A finite filler hides an entry only if the others are larger: no mask may lie below it."""
    if logits.const is not None:
        return abs(logits.const) < 1e4
    if logits.op in _REAL:
        return True
    sources = [logits.source] if logits.source else logits.inputs
    is_harmless = logits.source or logits.op in _HARMLESS
    return bool(depth and is_harmless and all(_are_real(s, depth - 1) for s in sources))


def _examined(search: Search, found: Selection, shape: Shape, axes: tuple[int, ...]) -> _Mask:
    """A mask that is known while tracing may be causal, or leave something of every row."""
    known = search.known.get(found.mask.node)
    if known is None:
        return _Mask(found, repairs=True)
    own = axes_of(found.mask.span, shape) if found.mask.const is None else frozenset()
    sizes = tuple(size if axis in own else 1 for axis, size in enumerate(shape))
    key = id(known), sizes, found.is_negated, shape, axes
    if key not in search.masks:
        known = known.flat[:1] if found.mask.const is not None else known
        visible = compact(known.reshape(sizes)) ^ found.is_negated
        is_causal = (
            axes == (len(shape) - 1,)
            and len(shape) > 1
            and visible.shape[-2:] == shape[-2:]
            and bool((visible == np.tri(shape[-2], shape[-1], dtype=bool)).all())
        )
        search.masks[key] = is_causal, not visible.any(axes).all()
    return _Mask(found, *search.masks[key])
