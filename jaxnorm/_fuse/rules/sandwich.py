"""The RMS norm of `residual + rms_norm(x)`, as in Gemma."""

from jax import Array

from ..._ops.norm.settings import rms_options
from ..._ops.sandwich.api import sandwich_rms_norm
from ..._ops.sandwich.reference import SandwichOptions
from ..matching import need
from ..node import Node, narrowed
from ..site import Reader, RmsNorm, Search, Site, nodes_of
from .residual import Residual


def sandwich(search: Search, added: Residual, outer: RmsNorm, simpler: Site) -> Site:
    total, like = outer.x.node, outer.like
    need(not (added.gate or added.x_bias or added.dropout))
    inner = need(search.rms_norm_in(added.x, total))
    need(inner.like.shape == like.shape)

    def build(read: Reader) -> dict[Node, Array]:
        (x_scale, x_offset), (scale, offset) = inner.scale(read), outer.scale(read)
        norms = rms_options(inner.epsilon, x_offset), rms_options(outer.epsilon, offset)
        results = sandwich_rms_norm(
            read(inner.x, like),
            read(added.residual, like),
            x_scale,
            scale,
            options=SandwichOptions(*norms),
            dtype=narrowed(outer.result).name,
            implementation=read.implementation,
        )
        return dict(zip((outer.result, total), results, strict=True))

    return Site(
        op="sandwich_rms_norm",
        anchor=simpler.anchor,
        x=outer.x,
        width=like.shape[-1],
        operands=[*nodes_of(inner.x, added.residual), *inner.parameters, *outer.parameters],
        results=[outer.result, total],
        build=build,
        simpler=simpler,
    )
