"""Gives each input of a custom call, such as attention's q, k and v, a matrix product of its own.

A custom call cannot read a slice, so XLA copies the parts of a joint projection, and concatenates
their gradients. On a GPU it even makes a joint projection out of products with the same input.
"""

import math
from collections.abc import Sequence
from typing import Any

from jax import Array, lax

from ...primitives.unshared import unshared
from .. import compat
from ..matching import first, need
from ..node import FLOATS, Node, uses_of
from ..site import Reader, Search, Site, nodes_of
from ..spans import whole
from ..views import View, view

_NORMS = ("layer_norm", "rms_norm", "rms_norm_rope")
_LARGE_PART = 2**21  # Values. A smaller product leaves some of a GPU idle.


def _feeds_custom_call(search: Search, part: Node) -> bool:
    is_normalized = any(s.op in _NORMS and s.x.node is part for s in search.sites.values())
    return is_normalized or any(compat.has_custom_call(use.eqn) for use in uses_of(part))


def _with_bias(product: Node) -> tuple[Node, View | None]:
    """For `x @ kernel`, where the kernel's last axes are the features."""
    (of_x, of_kernel), batch = product.params["dimension_numbers"]
    x, kernel = product.inputs
    need(not batch[0] and [*of_x] == [len(x.shape) - 1] and [*of_kernel] == [0] and x.size)
    need(all(node.dtype in FLOATS for node in (x, kernel)))
    uses, features = uses_of(product), whole(kernel.size // kernel.shape[0])
    if len(uses) == 1 and uses[0].size == product.size:
        for own, bias in view(uses[0]).orders("add"):
            if own.held is product and bias.span == features:
                return uses[0], bias
    return product, None


def _why_slow(parts: Sequence[Node]) -> str:
    is_small = min(part.size for part in parts) < _LARGE_PART
    return "the products are small" if is_small else ""


def joint_projection(search: Search, product: Node) -> Site:
    (x, kernel), (joint, bias) = product.inputs, _with_bias(product)
    cuts = [*dict.fromkeys(uses_of(joint))]
    need(all(cut.op in ("slice", "split", "unstack") for cut in cuts))
    like, tokens = cuts[0].inputs[0], x.size // x.shape[-1]
    need(
        all(view(cut.inputs[0]).held is joint and cut.inputs[0].shape == like.shape for cut in cuts)
    )
    rank = first(i for i in range(len(like.shape), 0, -1) if math.prod(like.shape[:i]) == tokens)
    need(all(_cuts_features(cut, rank) for cut in cuts))
    parts = [part for cut in cuts for part in (cut.users if cut.aval is None else [cut])]
    need(sum(part.size for part in parts) <= joint.size)
    need(any(_feeds_custom_call(search, part) for part in parts))

    def parts_of(array: Array) -> list[Array]:
        """Cuts an array with the features last."""
        array = array.reshape(-1, *like.aval.shape[rank:])
        pieces = {cut: _cut(cut, array, rank) for cut in cuts}
        own = (pieces[p] if p in pieces else pieces[p.inputs[0]][p.value] for p in parts)
        return [piece.reshape(len(array), -1) for piece in own]

    def build(read: Reader) -> dict[Node, Array]:
        rows, options = read.values[x], product.params
        biases = (
            parts_of(read.values[bias.held].astype(bias.dtype)) if bias else [None] * len(parts)
        )
        results = {}
        for part, own, own_bias in zip(parts, parts_of(read.values[kernel]), biases, strict=True):
            left, right = unshared(rows, own)
            y = lax.dot_general(
                left,
                right,
                (((rows.ndim - 1,), (0,)), ((), ())),
                options["precision"],
                options["preferred_element_type"],
            )
            results[part] = (
                y if own_bias is None else y.astype(joint.dtype) + own_bias[0].astype(joint.dtype)
            )
        return results

    return Site(
        op="products",
        anchor=product,
        x=view(x)._replace(held=x),
        operands=[x, kernel, *nodes_of(bias)],
        results=parts,
        build=build,
        why_slow=_why_slow(parts),
        is_listed=False,
    )


def _cuts_features(cut: Node, rank: int) -> bool:
    """Whether it leaves the first `rank` axes whole."""
    if cut.op == "slice":
        return cut.shape[:rank] == cut.inputs[0].shape[:rank]
    return cut.params["axis"] >= rank


def _cut(cut: Node, array: Array, rank: int) -> Any:
    """The same cut of an array that has one axis in place of the first `rank`."""
    params = cut.params
    if cut.op != "slice":
        return compat.bind(cut.eqn, [array], axis=params["axis"] - rank + 1)
    starts, limits = params["start_indices"][rank:], params["limit_indices"][rank:]
    strides = params["strides"] and (1, *params["strides"][rank:])
    return lax.slice(array, (0, *starts), (len(array), *limits), strides)


def sibling_product(search: Search, product: Node) -> Site:
    """One of several on the same input. Behind a kernel, it need not feed a custom call."""
    (x, kernel), (result, _) = product.inputs, _with_bias(product)
    need(sum(use.op == "dot_general" for use in uses_of(view(x).node)) > 1)
    is_copied = _feeds_custom_call(search, result)
    need(result not in search.taken and (is_copied or view(x).node in search.sites))

    def build(read: Reader) -> dict[Node, Array]:
        return {product: compat.bind(product.eqn, unshared(read.values[x], read.values[kernel]))}

    merges = search.options.platform != "cpu"
    return Site(
        op="products" if is_copied else "sibling_product",
        anchor=product,
        x=view(x)._replace(held=x),
        operands=[x, kernel],
        results=[product],
        build=build,
        why_slow=_why_slow([product]) if merges else "XLA keeps the products apart",
        is_listed=False,
    )
