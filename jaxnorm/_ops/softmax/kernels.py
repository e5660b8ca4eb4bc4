"""The kernels of softmax and log-softmax."""

import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...primitives.autodiff import Operation
from ...primitives.axes import Rows
from ...primitives.call import Arrays, Call, ColumnTarget, Launch, Role, Signature
from ...primitives.kernel import Kernel
from .. import summaries
from . import reference

SAVED = dict.fromkeys(("maximum", "log_sum"), Role.ROW)
_ROLES = {
    **dict.fromkeys(("x", "y"), Role.FULL),
    **dict.fromkeys(("scale", "bias", "where", "last_key"), Role.PARAM),
    **SAVED,
}


def _attributes(options: reference.SoftmaxOptions) -> dict[str, Any]:
    return {
        "fixed_scale": np.float64(options.fixed_scale),
        "soft_cap": np.float64(options.soft_cap or 0),
    }


def _may_underflow(call: Call, operands: Arrays) -> bool:
    """Whether all of a row's probabilities may be subnormal, and so too coarse for a gradient."""
    (y,), sizes = call.results, [operands["x"].shape[axis] for axis in call.axes]
    return y.dtype.name == "float16" and (
        any(map(jax.export.is_symbolic_dim, sizes)) or math.prod(sizes) > 2**14
    )


def _residuals(call: Call, operands: Arrays, varying: Collection[str]) -> list[str]:
    """The probabilities if they suffice, since attention saves them anyway. Else the inputs."""
    options = call.options
    if options.log or options.soft_cap or "scale" in varying or _may_underflow(call, operands):
        return [*operands, *SAVED]
    return ["y", *(name for name in ("scale", "last_key") if name in operands)]


def _is_bare(call: Call) -> bool:
    """The kernels for an inner axis take a fixed scale, and nothing else."""
    names = (*call.operands, *(slot.name.removeprefix("d") for slot in call.results))
    return not call.options.soft_cap and all(_ROLES.get(name) is not Role.PARAM for name in names)


def _with_own_keys(launch: Launch, rows: Rows, call: Call, operands: Arrays) -> Arrays:
    """Counts a causal mask's keys from this device's first."""
    if "last_key" not in operands:
        return launch(call, operands)
    return launch(call, operands | {"last_key": operands["last_key"] - jnp.int32(rows.start(-1))})


def _declare(name: str) -> Operation:
    forward = Signature(
        name=name,
        target=f"jaxnorm_{name}_forward",
        columns=ColumnTarget(f"jaxnorm_inner_{name}_forward", by_row=True, takes=_is_bare),
        roles=_ROLES,
        definition=reference.forward,
        attributes=_attributes,
        merges=lambda call: [summaries.exp_sum],
        across_shards=_with_own_keys,
    )
    backward = forward.backward(reference.backward, merges=lambda call: [summaries.sums(1)])
    return Operation(Kernel(forward), Kernel(backward), _residuals)


softmax = _declare("softmax")
log_softmax = _declare("log_softmax")
