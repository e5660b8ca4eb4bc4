"""Normalization, softmax and dropout kernels for JAX.

The names in `__all__` are the public interface. Everything else, submodules included, is private.
"""

import pkgutil

# A checkout's own folder hides an installed copy, whose compiled modules it needs.
__path__ = pkgutil.extend_path(__path__, __name__)

from ._accelerate import accelerate
from ._explain import explain
from ._fuse.api import fuse
from ._ops.add_norm.api import add_layer_norm, add_rms_norm
from ._ops.channel_norm.api import batch_norm, group_norm, instance_norm
from ._ops.cross_entropy.api import cross_entropy
from ._ops.dropout.api import bias_act_dropout, dropout, dropout_add, dropout_mask
from ._ops.gate.api import gated_activation
from ._ops.gated_norm.api import gated_rms_norm
from ._ops.linear_loss.api import linear_cross_entropy
from ._ops.moments.api import mean, std, var, var_mean
from ._ops.norm.api import layer_norm, rms_norm
from ._ops.rope.api import rms_norm_rope
from ._ops.softmax.api import log_softmax, softmax
from ._serialization import register_containers as _register_containers
from .primitives.ffi.library import export_checks
from .quantize import Quantize, Quantized
from .stats import Stats, update_running_stats

_register_containers()

__version__ = "0.1.0"

__all__ = [
    "Quantize",
    "Quantized",
    "Stats",
    "accelerate",
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "bias_act_dropout",
    "cross_entropy",
    "dropout",
    "dropout_add",
    "dropout_mask",
    "explain",
    "export_checks",
    "fuse",
    "gated_activation",
    "gated_rms_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "linear_cross_entropy",
    "log_softmax",
    "mean",
    "rms_norm",
    "rms_norm_rope",
    "softmax",
    "std",
    "update_running_stats",
    "var",
    "var_mean",
]
