"""Spreads a kernel's call over a mesh: every array follows one spec for the call's shape."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax

from .. import record
from ..call import Call, Shape, Signature
from ..compat import Context
from .partitioner import Names, Split
from .shard import ShardRows, run_on_shard
from .specs import Placed, cheapest_spec, shared_axes, spec_for, unsplit


class ByRows:
    """If it `may_choose`, split rows take the definition where XLA is faster on a shard."""

    def __init__(
        self, ctx: Context, signature: Signature, call: Call, entry: record.Entry, may_choose: bool
    ) -> None:
        self._signature, self._call, self._entry = signature, call, entry
        self._may_choose, self._dtype = may_choose, ctx.avals_in[0].dtype
        self._ins = [aval.shape for aval in ctx.avals_in]
        self._outs = [aval.shape for aval in ctx.avals_out]
        self.label = f"{signature.name} {signature.overwrites} {call}"

    def factors(self) -> tuple[list[Names], list[Names]]:
        shape, axes = self._ins[0], self._call.axes

        def factors(own: Shape, name: str, is_operand: bool) -> Names:
            shared = [axis for axis in shared_axes(own, shape) if own[axis] != 1]
            # A sharded scale or bias is gathered. Its sharding must not spread to x's rows.
            if is_operand and own != shape and len(shared) == 1 and shared[0] - len(shape) in axes:
                shared = []
            return [f"shared{i}" if i in shared else f"{name}_{i}" for i in range(len(own))]

        ins = (factors(own, f"in{k}", True) for k, own in enumerate(self._ins))
        outs = (factors(own, f"out{k}", False) for k, own in enumerate(self._outs))
        return [*ins], [*outs]

    def split(self, mesh: Any, given: Sequence[Placed], wanted: Sequence[Placed]) -> Split:
        signature, call, shape = self._signature, self._call, self._ins[0]
        spec = cheapest_spec(given, wanted, call.axes) if wanted else given[0].spec
        spec = unsplit(spec, shape, signature.whole_axes)
        rows = ShardRows(shape, call.axes, spec, mesh.shape, call.across)
        reason = rows.why_plain(signature)
        if self._may_choose and rows.are_split and not reason:
            own = [-(-size // rows.shards(axis)) for axis, size in enumerate(shape)]
            shard = {call.operands[0]: jax.ShapeDtypeStruct(own, self._dtype)}
            reason = signature.why_xla_wins(call.replace(across=rows.across), shard)
        if reason:
            self._entry.update("xla", reason)
        return Split(
            partial(run_on_shard, signature, call, rows, self._ins, bool(reason)),
            [spec_for(own, shape, spec) for own in self._ins],
            [spec_for(own, shape, spec) for own in self._outs],
        )
