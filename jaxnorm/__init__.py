"""Normalization, softmax and dropout kernels for JAX.

The names in `__all__` are the public interface. Everything else, submodules included, is private.
"""

import pkgutil

# A checkout's own folder hides an installed copy, whose compiled modules it needs.
__path__ = pkgutil.extend_path(__path__, __name__)

from ._accelerate import accelerate
from ._native import export_checks
from ._serialization import register_containers as _register_containers
from .add_norm import add_layer_norm, add_rms_norm
from .channel_norm import batch_norm, group_norm, instance_norm
from .cross_entropy import cross_entropy
from .dropout import bias_act_dropout, dropout, dropout_add, dropout_mask
from .explain import explain
from .moments import mean, std, var, var_mean
from .norm import layer_norm, rms_norm
from .quantize import Quantize, Quantized
from .softmax import log_softmax, softmax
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
    "group_norm",
    "instance_norm",
    "layer_norm",
    "log_softmax",
    "mean",
    "rms_norm",
    "softmax",
    "std",
    "update_running_stats",
    "var",
    "var_mean",
]
