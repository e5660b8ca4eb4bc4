"""Normalization, softmax and dropout kernels for JAX.

The names in `__all__` are the public interface. Everything else, submodules included, is private.
"""

import pkgutil

# A checkout's own folder hides an installed copy, whose compiled modules it needs.
__path__ = pkgutil.extend_path(__path__, __name__)

from ._native import export_checks
from .add_norm import add_layer_norm, add_rms_norm
from .dropout import bias_act_dropout, dropout, dropout_add, dropout_mask
from .explain import explain
from .norm import layer_norm, rms_norm
from .quantize import Quantize, Quantized
from .stats import Stats

__version__ = "0.1.0"

__all__ = [
    "Quantize",
    "Quantized",
    "Stats",
    "add_layer_norm",
    "add_rms_norm",
    "bias_act_dropout",
    "dropout",
    "dropout_add",
    "dropout_mask",
    "explain",
    "export_checks",
    "layer_norm",
    "rms_norm",
]
