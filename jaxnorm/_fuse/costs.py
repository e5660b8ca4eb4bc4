"""Where XLA is faster than a kernel, so that `implementation=None` leaves a site as written.

docs/fuse.md lists these limits, and docs/speed.md has the measurements.
A kernel also parts its neighbours, which XLA might have joined with the site: a tie goes to XLA.
"""

from typing import NamedTuple

from ..primitives import lowering
from ..primitives.ffi import library
from . import compat
from .site import Site

_ROW_NORMS = ("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm")
_CHANNEL_NORMS = ("group_norm", "batch_norm")
_SOFTMAXES = ("softmax", "log_softmax")

_NARROWEST_ROW = 8  # A thread, or a vector, works on eight values at least.
_NARROWEST_MASKED_ROW = 16

_GPU_SMALL_CALL = 2**20  # Values. Up to here, a custom call's extra microsecond shows.
_GPU_SMALL_CHANNEL_CALL = 2**16  # XLA needs several kernels for these at any size,
_GPU_LONG_SOFTMAX = 2**14  # and for rows longer than this.
_GPU_ROW_READ_TWICE = 2**18
# Up to these even widths, XLA's forward pass is at the limit. A QK norm's rows are among them.
_GPU_SHORT_ROWS = (
    dict.fromkeys(_SOFTMAXES, 100) | dict.fromkeys(_ROW_NORMS, 128) | {"rms_norm": 256}
)

_CPU_SMALL_CALL = 2**12
_CPU_NARROWEST_ROW, _CPU_SHORT_ROW = 16, 64


class Loss(NamedTuple):
    reason: str
    only_forward: bool = False  # The kernel still wins where the site is differentiated.


def before_tracing(site: Site, platform: str) -> Loss | None:
    """What the site alone tells."""
    if reason := library.why_no_kernels(platform) or site.why_slow:
        return Loss(reason)
    if 0 < site.width < (_NARROWEST_MASKED_ROW if site.draws_mask else _NARROWEST_ROW):
        return Loss(f"XLA is faster on rows of {site.width} values")
    # JAX's random bits cost more than all the rest, and XLA takes several passes over logits.
    if site.draws_mask or site.op.endswith("cross_entropy") or site.op == "products":
        return None
    if site.op == "sibling_product":
        return Loss("without a gradient, a joint product costs no copy", only_forward=True)
    return _on_cpu(site) if platform == "cpu" else _on_gpu(site)


def _on_gpu(site: Site) -> Loss | None:
    op, width, size = site.op, site.width, site.x.size
    is_long_softmax = op in _SOFTMAXES and width > _GPU_LONG_SOFTMAX
    small = _GPU_SMALL_CHANNEL_CALL if op in _CHANNEL_NORMS else _GPU_SMALL_CALL
    if size <= small and not is_long_softmax:
        return Loss("XLA is faster on so few values")
    # A derivative rule cannot hold a collective: JAX may trace it after the axis has ended.
    if op == "batch_norm" and not site.has_collective:
        return Loss("without a gradient, XLA joins it with its neighbours", only_forward=True)
    if op in _CHANNEL_NORMS:
        return None
    if op == "bias_act_dropout":
        return Loss("without a gradient, XLA joins it with the matrix product", only_forward=True)
    if op == "gated_activation":
        return Loss("without a gradient, XLA is as fast", only_forward=True)
    if op in _ROW_NORMS and width >= _GPU_ROW_READ_TWICE and site.x.dtype.itemsize > 2:
        return Loss("XLA is faster on such long rows")
    if width <= _GPU_SHORT_ROWS.get(op, 0) and width % 2 == 0:
        return Loss(f"without a gradient, XLA is as fast on rows of {width}", only_forward=True)
    return None


def _on_cpu(site: Site) -> Loss | None:
    op, width = site.op, site.width
    if site.plane > 1 and site.plane % 2:
        return Loss("XLA is faster on channels-first planes of an odd size")
    if op in _CHANNEL_NORMS:
        return None
    if op == "bias_act_dropout":
        return Loss("XLA is as fast without dropout")
    if width < _CPU_NARROWEST_ROW or (op in _SOFTMAXES and width <= _CPU_SHORT_ROW):
        return Loss(f"XLA is faster on rows of {width} values")
    if width <= _CPU_SHORT_ROW or site.x.size <= _CPU_SMALL_CALL:
        return Loss("without a gradient, XLA is faster on so few values", only_forward=True)
    return None


def after_tracing(replacement: compat.Jaxpr, platform: str) -> Loss | None:
    """What the dispatch says of the kernels that the site would call."""
    for eqn in compat.equations_in(replacement):
        avals = [var.aval for var in eqn.invars]
        if reason := lowering.why_slow(eqn.primitive, eqn.params.get("call"), avals, platform):
            return Loss(reason)
    return None
