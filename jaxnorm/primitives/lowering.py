"""The choice between a kernel and its definition, made for each platform while lowering."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax import Array
from jax.interpreters import mlir

from . import compat, record
from .axes import Rows
from .call import Arrays, Call, Shape, Signature
from .compat import Context, Primitive
from .ffi import dispatch, library
from .sharding import partitioning
from .sharding.by_rows import ByRows

_SIGNATURES: dict[Primitive, Signature] = {}
_COMPARED_ON = "cuda"  # The platform of which `why_xla_wins` speaks.


def register(primitive: Primitive, signature: Signature) -> None:
    _SIGNATURES[primitive] = signature
    if not signature.overwrites:
        register_platforms(primitive, functools.partial(_lower, signature))
        return
    # Two steps, because JAX 0.10 cannot lower uncached rules for several platforms at once.
    in_place = _twin(primitive, signature)
    apart = _twin(primitive, dataclasses.replace(signature, overwrites=None))

    def lower(ctx: Context, *values: Any, call: Call) -> Any:
        # XLA would copy the caller's buffer before it let a kernel overwrite it.
        chosen = apart if compat.is_callers_buffer(values[0]) else in_place
        return mlir.lower_fun(functools.partial(chosen.bind, call=call))(ctx, *values)

    compat.register_uncached_lowering(primitive, lower)


def register_platforms(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """`rule` takes the platform's name first."""
    mlir.register_lowering(primitive, functools.partial(rule, "this platform"))
    for platform in ("cpu", *library.GPU_PLATFORMS):
        compat.register_lowering(primitive, functools.partial(rule, platform), platform)


def _twin(primitive: Primitive, signature: Signature) -> Primitive:
    """A copy of `primitive` with its own lowering. It is bound only while lowering."""
    twin = Primitive(primitive.name)
    twin.multiple_results = True
    twin.def_effectful_abstract_eval(primitive.abstract_eval)
    register_platforms(twin, functools.partial(_lower, signature))
    return twin


def register_plain(
    primitive: Primitive, name: str, plain: Callable[..., Sequence[Array]], reason: str
) -> None:
    """For a primitive that has no kernel."""

    def lower(ctx: Context, *values: Any, call: Call) -> Any:
        record.mark(name, ctx.avals_in[0], "xla", reason, call)
        return mlir.lower_fun(functools.partial(plain, call))(ctx, *values)

    mlir.register_lowering(primitive, lower)


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"This GPU runs plain JAX, which is slower, because {reason}.", stacklevel=1)


def _shapes(ctx: Context, call: Call) -> dict[str, Shape]:
    return {name: aval.shape for name, aval in zip(call.operands, ctx.avals_in, strict=True)}


def why_plain(
    signature: Signature, platform: str, ctx: Context, call: Call, shapes: Mapping[str, Shape]
) -> str:
    """Why a call takes its definition; empty if the kernel takes operands of these shapes."""
    if call.implementation == "xla":
        return 'implementation="xla"'
    if 0 in shapes[call.operands[0]]:  # No error under "native": no kernel has anything to do.
        return "the array is empty"
    missing = library.why_no_kernels(platform)
    reason = missing or dispatch.why_unfit(signature, call, shapes) or compat.why_unreachable(ctx)
    if reason and call.implementation == "native":
        raise ValueError(f'implementation="native" finds no kernel for {signature.name}: {reason}')
    if missing and platform in library.GPU_PLATFORMS:
        _warn_once(missing)
    return reason


def why_slow(primitive: Primitive, call: Any, avals: Sequence[Any], platform: str) -> str:
    """For `fuse`: why the user's own code would be faster than this equation, if it would."""
    if (signature := _SIGNATURES.get(primitive)) is None:
        return ""
    shapes = {name: aval.shape for name, aval in zip(call.operands, avals, strict=True)}
    if dispatch.needs_transpose(signature, call, shapes):
        return "a kernel would need a transpose"
    xla_wins = signature.why_xla_wins(call, call.named(avals)) if platform == _COMPARED_ON else ""
    return (
        xla_wins
        or compat.why_not_partitioned(avals[0])
        or dispatch.why_unfit(signature, call, shapes)
    )


def _lower(signature: Signature, platform: str, ctx: Context, *values: Any, call: Call) -> Any:
    first = ctx.avals_in[0]
    may_choose = call.implementation is None and platform == _COMPARED_ON and 0 not in first.shape
    xla_wins = signature.why_xla_wins(call, call.named(ctx.avals_in)) if may_choose else ""
    reason = xla_wins or why_plain(signature, platform, ctx, call, _shapes(ctx, call))
    entry = record.mark(signature.name, first, "xla" if reason else platform, reason, call)

    if not reason and dispatch.needs_transpose(signature, call, _shapes(ctx, call)):
        entry.update(platform, "through a transpose")

    def whole(operands: Arrays) -> Arrays:
        if xla_wins and signature.for_xla:
            return signature.fit(call, signature.for_xla(call.rows(first.shape), call, operands))
        run = Signature.evaluate if reason else dispatch.launch
        # A single row does not stay on chip: XLA spreads it over several blocks, and launches a
        # kernel for each reduction.
        stay_on_chip = bool(xla_wins) and not call.across and first.size > first.shape[-1]
        rows = Rows(first.shape, call.axes, call.across, stay_on_chip)
        return run(signature, call, rows, operands)

    def positional(*operands: Array) -> list[Array]:
        results = whole(call.named(operands))
        return [results[slot.name] for slot in call.results]

    if reason:  # XLA partitions a definition by itself.
        return mlir.lower_fun(positional)(ctx, *values)
    by_rows = ByRows(ctx, signature, call, entry, may_choose)
    return partitioning.lower(ctx, by_rows, positional, entry, values)
