"""Logits that are `x @ kernel + bias`, of which a loss may take only some tokens."""

from typing import Any, NamedTuple

from jax import lax

from ..matching import need
from ..node import FLOATS, Node
from ..site import Reader, Search, TokenLoss, conformed, nodes_of
from ..spans import whole
from ..views import View, view
from .cross_entropy import without_cap


class Projection(NamedTuple):
    product: Node
    x: Node
    kernel: Node
    transposed: View | None  # The kernel, if it is only the transpose of another array.
    is_table: bool  # Whether the array that is read has the classes first.
    bias: View | None
    cut: Node | None  # A slice of the logits, as when the labels are the next tokens.
    cap: float | None

    def operands(self) -> list[Node]:
        kernel = self.transposed.node.inputs[0] if self.transposed else self.kernel
        return [self.x, kernel, *nodes_of(self.bias)]

    def arrays(self, read: Reader, like: Node) -> dict[str, Any]:
        x, kernel = (read.values[node] for node in self.operands()[:2])
        if self.transposed:
            kernel = kernel.astype(self.transposed.dtype).astype(self.kernel.dtype)
        if cut := self.cut:
            x = x.reshape(*cut.inputs[0].aval.shape[:-1], x.shape[-1])
            limits = (*cut.params["limit_indices"][:-1], x.shape[-1])
            x = lax.slice(x, cut.params["start_indices"], limits, cut.params["strides"])
        bias = self.bias and conformed(
            read.values[self.bias.held], self.bias.dtype, like.shape[-1:]
        )
        return {"x": x.reshape(*like.aval.shape[:-1], x.shape[-1]), "kernel": kernel, "bias": bias}


def projection_before(search: Search, loss: TokenLoss, root: Node) -> Projection:
    logits, cap, cut, classes = loss.logits, loss.options.soft_cap, None, loss.like.shape[-1]
    if logits.op == "slice":
        cut, logits = logits.node, view(logits.node.inputs[0])
        need(cut.shape[-1] == cut.inputs[0].shape[-1] == classes)
        if cap is None:
            logits, cap = without_cap(search, logits, root)
    biased = (pair for pair in logits.orders("add") if pair[1].span == whole(classes))
    logits, bias = next(biased, (logits, None))
    need(logits.is_full)
    # `vmap` of `kernel @ x` gives the classes first.
    is_flipped = logits.op == "transpose"
    if is_flipped:
        need([*logits.node.params["permutation"]] == [*range(1, len(logits.node.shape)), 0])
        logits = view(logits.node.inputs[0])
    product = logits.node
    need(product.op == "dot_general" and logits.is_full)
    need(product.shape[0 if is_flipped else -1] == classes)

    order = slice(None, None, -1 if is_flipped else 1)
    contracted, batch = product.params["dimension_numbers"]
    (x, kernel), (of_x, of_kernel) = product.inputs[order], contracted[order]
    need(not batch[0] and [*of_x] == [len(x.shape) - 1] and len(kernel.shape) == 2)
    need(all(node.dtype in FLOATS for node in (x, kernel, product)))
    v = view(kernel)
    transposed = (
        v if v.op == "transpose" and v.held is v.node and v.node.shape == kernel.shape else None
    )
    is_table = bool(of_kernel[0]) != bool(transposed)
    return Projection(product, x, kernel, transposed, is_table, bias, cut, cap)
