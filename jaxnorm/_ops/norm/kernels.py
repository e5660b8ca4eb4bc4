"""The kernels of layer norm and RMS norm."""

import math
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from ...primitives.autodiff import Operation
from ...primitives.call import Arrays, Call, ColumnTarget, Merge, Role, Signature
from ...primitives.kernel import Kernel
from .. import measured, summaries
from ..activation import ACTIVATION_NUMBERS
from . import reference
from .quantization import ROUNDING_NUMBERS

_DECODE_ROWS, _DECODE_WIDTHS = 64, range(1024, 8193)

ROLES = {
    **dict.fromkeys(("x", "y", "quantized"), Role.FULL),
    **dict.fromkeys(("scale", "bias", "given_scale"), Role.PARAM),
    **dict.fromkeys((*reference.SAVED, "var", "row_scale"), Role.ROW),
}


def attributes(options: reference.NormOptions) -> dict[str, Any]:
    common = {
        "epsilon": np.float64(options.epsilon),
        "scale_offset": np.float64(options.scale_offset),
        "activation": np.int64(ACTIVATION_NUMBERS[options.activation]),
    }
    if not (quantize := options.quantize):
        return common
    return common | {
        "rounding": np.int64(ROUNDING_NUMBERS[quantize.rounding]),
        "lowest": np.float64(quantize.lowest),
        "highest": np.float64(quantize.highest),
    }


def rms_attributes(options: reference.NormOptions, prefix: str = "") -> dict[str, Any]:
    """For the fusions whose norm has no other options."""
    return {
        prefix + name: np.float64(getattr(options, name)) for name in ("epsilon", "scale_offset")
    }


def residuals_besides_input(options: reference.NormOptions, operands: Collection[str]) -> list[str]:
    statistics = reference.SAVED if options.centered else ("rstd",)
    parameters = ("scale", "bias") if options.activation else ("scale",)
    return [*statistics, *(name for name in parameters if name in operands)]


def is_plain_rms(options: reference.NormOptions) -> bool:
    return not (options.centered or options.activation or options.quantize)


def why_xla_wins(options: reference.NormOptions, call: Call, x: Any) -> str:
    """Small RMS norms, as in decoding, are faster in XLA's own code.

    In a CUDA graph, a custom call costs about a microsecond more than one of XLA's kernels. That
    matters in calls of a few microseconds. benchmarks/steps.py measures it.
    """
    inference = {slot.name for slot in call.results} <= {"y", "total"}
    if not (
        is_plain_rms(options) and inference and call.axes == (-1,) and "key" not in call.operands
    ):
        return ""
    *leading, width = x.shape
    if any(map(jax.export.is_symbolic_dim, x.shape)) or x.dtype != jax.dtypes.bfloat16:
        return ""
    decodes = 0 < math.prod(leading) <= _DECODE_ROWS and width in _DECODE_WIDTHS
    return f"XLA is faster on up to {_DECODE_ROWS} rows" if decodes else ""


def merges(options: reference.NormOptions, call: Call) -> list[Merge]:
    first = summaries.moments if options.centered else summaries.mean_square
    finds_scale = options.quantize and "given_scale" not in call.operands
    scales = not {"quantized", "row_scale"}.isdisjoint(slot.name for slot in call.results)
    return [first, summaries.magnitude] if finds_scale and scales else [first]


def backward_merges(options: reference.NormOptions, call: Call) -> list[Merge]:
    """The gradients of the norm's own parameters need no sum over a row."""
    if all(slot.name in ("dscale", "dbias") for slot in call.results):
        return []
    return [summaries.sums(2) if options.centered else summaries.square_sums]


def resume_from_total(
    options: reference.NormOptions, call: Call, operands: Arrays, complete: Arrays
) -> tuple[Signature, Call, Arrays, Arrays] | None:
    """Once a fusion has written a split row's total, the plain norm does the rest."""
    if "total" not in complete:
        return None
    own = {name: array for name, array in operands.items() if name in ROLES}
    signature = (layer_norm if options.centered else rms_norm).forward.signature
    return signature, call.replace(options=options), own | {"x": complete["total"]}, complete


def _residuals(call: Call, operands: Arrays, varying: Collection[str]) -> list[str]:
    return ["x", *residuals_besides_input(call.options, operands)]


def _declare(name: str, is_centered: bool) -> Operation:
    forward = Signature(
        name=name,
        target=f"jaxnorm_{name}_forward",
        columns=ColumnTarget(
            f"jaxnorm_inner_{name}_forward",
            by_row=True,
            takes=lambda call: not call.options.quantize,
        ),
        roles=ROLES,
        definition=reference.forward,
        attributes=attributes,
        why_xla_wins=lambda call, types: (
            measured.why_joined(call) or why_xla_wins(call.options, call, types["x"])
        ),
        for_xla=measured.forward if is_centered else None,  # A decoder's RMS norm needs no kernel.
        merges=lambda call: merges(call.options, call),
    )
    backward = forward.backward(
        reference.backward,
        merges=lambda call: backward_merges(call.options, call),
        for_xla=measured.backward if is_centered else None,
    )
    return Operation(Kernel(forward), Kernel(backward), _residuals)


layer_norm = _declare("layer_norm", is_centered=True)
rms_norm = _declare("rms_norm", is_centered=False)
