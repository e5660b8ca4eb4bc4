"""An RMS norm whose result is only rotated, as attention's queries and keys are."""

from jax import Array

from ..._ops.norm.settings import rms_options
from ..._ops.rope.api import bind_rope
from ..._ops.rope.kernels import WIDEST_ROW
from ..._ops.rope.reference import RopeOptions
from ..matching import need
from ..node import Node, narrowed
from ..site import Reader, Search, Site, nodes_of
from ..views import view
from .rotation import rotation_after


def rope(search: Search, node: Node) -> Site:
    """The anchor is what moves a column towards its partner: a cut of the row, or a reversal."""
    norm = need(search.rms_norms.get(view(node.inputs[0]).node))
    like, rank = norm.like, len(norm.like.shape) - 1
    need(norm.result.shape == like.shape and like.shape[-1] <= WIDEST_ROW)
    rotation = rotation_after(norm.result)
    result = rotation.result
    need(result not in search.taken)
    operands = [*nodes_of(norm.x, *(table.value for table in rotation.tables)), *norm.parameters]

    def build(read: Reader) -> dict[Node, Array]:
        (scale, offset), tables = norm.scale(read), rotation.wide_tables(read, rank)
        options = RopeOptions(rms_options(norm.epsilon, offset), rotation.pairing)
        settings = options, narrowed(result).name, read.implementation
        return {result: bind_rope(read(norm.x, like), scale, tables, *settings)}

    return Site(
        op="rms_norm_rope",
        anchor=node,
        x=norm.x,
        width=like.shape[-1],
        operands=operands,
        results=[result],
        build=build,
        why_slow="the tables are as large as x" if rotation.is_per_row(rank) else "",
        is_listed=False,  # The norm is a site too.
    )
