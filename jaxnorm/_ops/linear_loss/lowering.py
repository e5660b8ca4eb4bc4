"""Each device loops over its own tokens. The kernel and its gradient are exchanged once."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from jax import Array
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

from ...primitives import compat, record
from ...primitives.axes import Rows
from ...primitives.call import Arrays, Call, Launch
from ...primitives.compat import Context
from ...primitives.ffi import dispatch
from ...primitives.lowering import why_plain
from ...primitives.sharding.partitioning import Split, partition
from ...primitives.sharding.shard import ShardRows
from ...primitives.sharding.specs import Placed, common_spec
from .chunks import in_chunks
from .kernels import WEIGHTS, with_gradient
from .layout import axis_names, on_automatic_axes
from .reference import GRADIENTS, SHARED, by_definition, kernel_call, plain


def _by_kernel(call: Call, operands: Arrays) -> Arrays:
    return dispatch.launch(with_gradient, call, Rows(operands["logits"].shape, (-1,)), operands)


def lower(platform: str, ctx: Context, *values: Any, call: Call) -> Any:
    avals = dict(zip(call.operands, ctx.avals_in, strict=True))
    wanted, inner = {slot.name for slot in call.results}, kernel_call(call, avals)
    is_empty = any(0 in aval.shape for aval in avals.values())
    name = with_gradient.name
    if not avals.keys().isdisjoint(GRADIENTS):
        name, reason = f"{name}_tangent", "forward mode"
    else:
        name += "_backward" if wanted <= {*GRADIENTS} else ""
        shapes = dict.fromkeys(inner.operands, (0 if is_empty else 1, 1))
        reason = why_plain(with_gradient, platform, ctx, inner, shapes)
    entry = record.mark(name, avals["x"], "xla" if reason else platform, reason, call)
    launch = by_definition if reason else _by_kernel

    def whole(*operands: Array) -> list[Array]:
        arrays = dict(zip(call.operands, operands, strict=True))
        return in_chunks(call, arrays, launch, platform)

    if is_empty or compat.why_unreachable(ctx):
        program = on_automatic_axes(partial(plain, call) if is_empty else whole, call)
    else:
        ctx, program = partition(ctx, _ByTokens(call, avals, launch, platform), whole, entry)
    return mlir.lower_fun(program)(ctx, *values)


class _ByTokens:
    def __init__(self, call: Call, avals: dict[str, Any], launch: Launch, platform: str) -> None:
        self._call, self._launch, self._platform = call, launch, platform
        self._tokens = avals["labels"].shape
        names = partial(axis_names, call.options, len(self._tokens))
        self._ins = [names(name) for name in call.operands]
        self._outs = [names(slot.name) for slot in call.results]
        self.label = f"{with_gradient.name} {launch.__name__} {call}"

    def rule(self) -> str:
        ins, outs = (", ".join(map(" ".join, side)) for side in (self._ins, self._outs))
        return f"{ins} -> {outs}"

    def split(self, mesh: Any, given: Sequence[Placed], wanted: Sequence[Placed]) -> Split:
        tokens, rank = self._tokens, len(self._tokens)
        own = (
            array
            for name, array in zip(self._call.operands, given, strict=True)
            if name not in SHARED
        )
        spec = common_spec([Placed(tokens, PartitionSpec(*a.spec.partitions[:rank])) for a in own])
        entries = dict(zip(self._ins[0], spec, strict=False))
        ins, outs = (
            [PartitionSpec(*map(entries.get, axes)) for axes in side]
            for side in (self._ins, self._outs)
        )
        summed = tuple(range(self._call.options.mapped, rank))
        return Split(
            partial(self._on_shard, ShardRows(tokens, summed, spec, mesh.shape)), ins, outs
        )

    def _on_shard(self, tokens: ShardRows, *operands: Array) -> list[Array]:
        arrays = dict(zip(self._call.operands, operands, strict=True))
        for name in arrays.keys() & WEIGHTS:
            arrays[name] = tokens.fill_padding(arrays[name], tokens.axes)
        results = in_chunks(self._call, arrays, self._launch, self._platform)
        return [
            tokens.sum_over_shards(result) if slot.name in ("total", *SHARED) else result
            for slot, result in zip(self._call.results, results, strict=True)
        ]
