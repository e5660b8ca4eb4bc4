"""Traces the call that would replace a site, and decides whether it does."""

import dataclasses
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from ..primitives import record
from ..primitives.mapping import mapped_in_front
from . import compat, costs
from .node import MARKERS, Node, interior
from .site import Options, Reader, Site, conformed


@dataclasses.dataclass(eq=False)
class Replacement:
    site: Site
    jaxpr: compat.Jaxpr  # From `operands` to `outputs`.
    operands: list[Node]
    outputs: list[Node]
    written: list[Node]  # The code that it replaces, in order.
    why_not_forward: str  # If set, it serves only where the site is differentiated.

    def __post_init__(self) -> None:
        self.inputs = self.operands
        if self.why_not_forward:
            read = [source for node in self.written for source in node.inputs]
            others = dict.fromkeys(n for n in read if n not in (*self.written, *self.operands))
            self.inputs = [*self.operands, *others]

    def bind(self, values: Mapping[Node, Any]) -> dict[Node, Array]:
        args, anchor = [values[node] for node in self.inputs], self.site.anchor
        if self.why_not_forward:
            function = jax.custom_jvp(lambda *args: self._as_written(args))
            function.defjvp(self._differentiated, symbolic_zeros=True)
            # Every result depends on the first operand, so all are mapped if any input is.
            results = function(mapped_in_front(*args), *args[1:])
        else:
            with compat.written_at(anchor.eqn, anchor.origin):
                results = compat.evaluate(self.jaxpr, args)
        return dict(zip(self.outputs, results, strict=True))

    def _as_written(self, args: Sequence[Any]) -> list[Array]:
        values, x = dict(zip(self.inputs, args, strict=True)), self.site.x.held
        for node in (*self.inputs, *self.written):
            if node not in values:
                values[node] = node.bind(values)
            if node is x:
                values[x] = noted(values[x], self.site, self.why_not_forward)
        return [mapped_in_front(values[node]) for node in self.outputs]

    def _differentiated(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        varies, anchor = [not isinstance(t, SymbolicZero) for t in tangents], self.site.anchor

        def of_varying(*varying: Array) -> list[Array]:
            given = iter(varying)
            args = [next(given) if v else p for p, v in zip(primals, varies, strict=True)]
            return compat.evaluate(self.jaxpr, args[: len(self.operands)])

        with compat.written_at(anchor.eqn, anchor.origin):
            varying = [*compress(primals, varies)], [*compress(tangents, varies)]
            results, derivatives = jax.jvp(of_varying, *varying)
        return [*map(mapped_in_front, results)], derivatives


def noted(x: Array, site: Site, reason: str) -> Array:
    """A site's input, after telling `explain` why the site stays in XLA."""
    if not site.is_listed:
        return x
    with compat.written_at(site.anchor.eqn, site.anchor.origin):
        return record.note(x, site.op, reason)


def replacement_for(site: Site, options: Options) -> Replacement | str:
    """Or the reason why there is none."""
    if site.why_unsupported:
        return site.why_unsupported
    may_choose = options.implementation is None
    loss = costs.before_tracing(site, options.platform) if may_choose else None
    if loss and not loss.only_forward:
        return loss.reason
    operands = [*dict.fromkeys(site.operands)]
    outputs = [*site.results, *site.extras]
    written = interior(outputs, operands)
    outputs += [site.skip] if site.skip else []
    try:
        jaxpr = _trace(site, operands, outputs, written, options.implementation)
    except Exception as error:  # JAX's errors about shardings have no public base class.
        return f"{site.op} refuses these arguments ({type(error).__name__}: {error})"
    for node, aval in zip(outputs, jaxpr.out_avals, strict=True):
        if not compat.same_type(aval, node.aval):
            return f"{site.op} would give {aval!r} in place of {node.aval!r}"
    if may_choose and (dispatched := costs.after_tracing(jaxpr, options.platform)):
        return dispatched.reason
    return Replacement(site, jaxpr, operands, outputs, written, loss.reason if loss else "")


def _trace(
    site: Site, operands: list[Node], outputs: list[Node], written: list[Node], implementation: Any
) -> compat.Jaxpr:
    # The markers of values that vanish move to the result, or for a loss to the logits.
    markers = [node for node in written if node.op in MARKERS and node.size == site.x.size]
    result = site.results[0]

    def call(*args: Array) -> list[Array]:
        values = dict(zip(operands, args, strict=True))
        if result.size != site.x.size:
            values[site.x.held] = _marked(values[site.x.held], markers)
        built = {**site.build(Reader(values, implementation))}
        if result.size == site.x.size:
            built[result] = _marked(built[result], markers)
        return [conformed(built[node], node.dtype, node.aval.shape) for node in outputs]

    with (
        compat.settings_of(site.anchor.eqn),  # Not its line: JAX's caches would keep that.
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        return compat.trace(call, [node.aval for node in operands])


def _marked(array: Array, markers: list[Node]) -> Array:
    for marker in markers:
        array = compat.bind(marker.eqn, [array.reshape(marker.aval.shape)]).reshape(array.shape)
    return array
