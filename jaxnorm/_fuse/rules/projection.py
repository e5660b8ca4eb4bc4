"""Logits that are `where(mask, scale * (x @ kernel + bias), filler)`, with a mask on the classes.

A loss may take only some of their tokens.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from ...primitives.axes import arithmetic_type
from ..algebra import Selection, scaled, selection
from ..matching import attempt, need
from ..node import F16, FLOATS, Node
from ..site import Reader, Search, TokenLoss, conformed, nodes_of
from ..spans import whole
from ..views import View, view
from .cross_entropy import without_cap


class Logits(NamedTuple):
    """What a loss's logits are made of, after the product."""

    raw: Node
    is_flipped: bool  # Whether it has the classes first, as `vmap` of `kernel @ x` gives them.
    bias: View | None
    scale: float
    masked: Selection | None  # As for a vocabulary that is padded.
    cut: Node | None  # A slice of the logits, as when the labels are the next tokens.
    cap: float | None


class Projection(NamedTuple):
    product: Node
    x: Node
    kernel: Node
    transposed: View | None  # The kernel, if it is only the transpose of another array.
    is_table: bool  # Whether the array that is read has the classes first.
    logits: Logits

    def operands(self) -> list[Node]:
        kernel = self.transposed.node.inputs[0] if self.transposed else self.kernel
        masked = self.logits.masked
        return [self.x, kernel, *nodes_of(self.logits.bias, masked and masked.mask)]

    def arrays(self, read: Reader, like: Node, constraints: list[Node]) -> dict[str, Any]:
        """The scale, the mask and the logits' sharding constraints move to these."""
        x, kernel = (read.values[node] for node in self.operands()[:2])
        if self.transposed:
            kernel = kernel.astype(self.transposed.dtype).astype(self.kernel.dtype)
        classes, real = like.shape[-1:], arithmetic_type(self.product.dtype)
        added, scale = self.logits.bias, self.logits.scale
        bias = added and conformed(read.values[added.held], added.dtype, classes)
        if scale != 1:
            x = (x.astype(real) * scale).astype(x.dtype)
            bias = bias if bias is None else bias.astype(real) * scale
        if masked := self.logits.masked:
            kept = read.values[masked.mask.held].reshape(classes) != masked.is_negated
            kernel = jnp.where(kept[:, None] if self.is_table else kept, kernel, 0)
            bias = jnp.where(kept, 0 if bias is None else bias, jnp.asarray(masked.filler, real))
        for marker in constraints:
            x, kernel = self._constrained(x, kernel, marker)
        if cut := self.logits.cut:
            x = x.reshape(*cut.inputs[0].aval.shape[:-1], x.shape[-1])
            limits = (*cut.params["limit_indices"][:-1], x.shape[-1])
            x = lax.slice(x, cut.params["start_indices"], limits, cut.params["strides"])
        return {"x": x.reshape(*like.aval.shape[:-1], x.shape[-1]), "kernel": kernel, "bias": bias}

    def _constrained(self, x: Array, kernel: Array, marker: Node) -> tuple[Array, Array]:
        """Each device then works on the tokens and classes that the marker would have given it."""
        shape, sharding = marker.aval.shape, marker.params["sharding"]
        if marker.size != self.product.size or shape[-1] != kernel.shape[not self.is_table]:
            return x, kernel
        spec = [*sharding.spec, *[None] * (len(shape) - len(sharding.spec))]

        def split(array: Array, *entries: Any) -> Array:
            own = PartitionSpec(*(entry or PartitionSpec.UNCONSTRAINED for entry in entries))
            return lax.with_sharding_constraint(array, NamedSharding(sharding.mesh, own))

        x = split(x.reshape(*shape[:-1], x.shape[-1]), *spec[:-1], None)
        return x, split(kernel, *((spec[-1], None) if self.is_table else (None, spec[-1])))


def logits_of(search: Search, loss: TokenLoss) -> Logits:
    logits, cap, cut, classes = loss.logits, loss.options.soft_cap, None, loss.like.shape[-1]
    if logits.op == "slice":
        cut, logits = logits.node, view(logits.node.inputs[0])
        need(cut.shape[-1] == cut.inputs[0].shape[-1] == classes)
    if cap is None:
        logits, cap = without_cap(search, logits)
    masked = attempt(selection, logits)
    need(not masked or (masked.mask.span == whole(classes) and masked.mask.const is None))
    scale, logits = scaled(masked.x if masked else logits)
    biased = (pair for pair in logits.orders("add") if pair[1].span == whole(classes))
    logits, bias = next(biased, (logits, None))
    need(logits.is_full)
    is_flipped = logits.op == "transpose"
    if is_flipped:
        need([*logits.node.params["permutation"]] == [*range(1, len(logits.node.shape)), 0])
        logits = view(logits.node.inputs[0])
        need(logits.is_full)
    return Logits(logits.node, is_flipped, bias, scale, masked, cut, cap)


def projection_before(search: Search, loss: TokenLoss) -> Projection:
    logits = logits_of(search, loss)
    product, is_flipped = logits.raw, logits.is_flipped
    need(product.op == "dot_general")
    need(product.shape[0 if is_flipped else -1] == loss.like.shape[-1])

    order = slice(None, None, -1 if is_flipped else 1)
    contracted, batch = product.params["dimension_numbers"]
    (x, kernel), (of_x, of_kernel) = product.inputs[order], contracted[order]
    need(not batch[0] and [*of_x] == [len(x.shape) - 1] and len(kernel.shape) == 2)
    need(all(node.dtype in FLOATS for node in (x, kernel, product)))
    # A scaled x must not be rounded more than the logits were, and neither fits float16's range.
    need((logits.scale == 1 and not logits.masked) or x.dtype == product.dtype != F16)
    v = view(kernel)
    transposed = (
        v if v.op == "transpose" and v.held is v.node and v.node.shape == kernel.shape else None
    )
    is_table = bool(of_kernel[0]) != bool(transposed)
    return Projection(product, x, kernel, transposed, is_table, logits)
