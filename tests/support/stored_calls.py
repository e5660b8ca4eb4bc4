"""Calls that are stored at real sizes, where plans need the workspace, and pickled objects."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from cases import DROP
from harness import BF16, F16, F32, normal

import jaxnorm


@dataclasses.dataclass(frozen=True)
class SizedCall:
    name: str
    function: Callable  # Takes the keyword `implementation`.
    shape: tuple[int, ...]
    dtype: np.dtype = BF16
    activations: int = 1
    parameters: int = 2
    parameter_axis: int = -1
    has_gradient: bool = True

    def __str__(self):
        return self.name

    def arguments(self):
        full = [normal(self.shape, self.dtype, seed) for seed in range(self.activations)]
        width = self.shape[self.parameter_axis]
        return *full, *(normal(width, F32, 9 + i, 1, 0.2) for i in range(self.parameters))

    def results(self, *args, implementation=None):
        """A flat list, which ends in the gradients. The cotangents are cut from the first array."""
        function = partial(self.function, implementation=implementation)
        if not self.has_gradient:
            return jax.tree.leaves(function(*args))
        results, pull_back = jax.vjp(function, *args)
        noise = args[0].ravel()[::-1]
        cotangents = jax.tree.map(
            lambda r: noise[: r.size].reshape(r.shape).astype(r.dtype), results
        )
        return jax.tree.leaves((results, pull_back(cotangents)))


def _add_layer_norm(x, residual, scale, bias, x_bias, gate, **keywords):
    return jaxnorm.add_layer_norm(
        x, residual, scale, bias, x_bias=x_bias, gate=gate, **DROP, **keywords
    )


def _cross_entropy(logits, **keywords):
    labels = jnp.arange(len(logits)) * 997 % logits.shape[1]
    return jaxnorm.cross_entropy(logits, labels, label_smoothing=0.1, **keywords)


_bare = partial(SizedCall, parameters=0)
_quantised = partial(SizedCall, has_gradient=False)
_int8 = partial(jaxnorm.layer_norm, quantize=jaxnorm.Quantize(jnp.int8))
_float8 = partial(jaxnorm.add_rms_norm, quantize=jaxnorm.Quantize(jnp.float8_e4m3fn, 0.02))
_group_norm = partial(jaxnorm.group_norm, num_groups=32, activation="silu")

SIZED_CALLS = [
    SizedCall("layer_norm_many_rows", jaxnorm.layer_norm, (2048, 1024)),
    SizedCall("layer_norm_tiny_rows", jaxnorm.layer_norm, (70000, 12), F16),
    SizedCall("layer_norm_very_wide", jaxnorm.layer_norm, (5, 300001)),
    SizedCall("rms_norm_very_wide", jaxnorm.rms_norm, (6, 262144), F32, parameters=1),
    SizedCall("add_layer_norm_many_rows", _add_layer_norm, (1500, 768), BF16, 2, 4),
    SizedCall("add_layer_norm_very_wide", _add_layer_norm, (9, 65537), BF16, 2, 4),
    SizedCall("add_rms_norm", jaxnorm.add_rms_norm, (300, 4096), BF16, 2, 1),
    SizedCall("bias_gelu", partial(jaxnorm.bias_act_dropout, **DROP), (600, 3072), parameters=1),
    _quantised("layer_norm_int8", _int8, (100, 4096)),
    _quantised("layer_norm_int8_very_wide", _int8, (3, 300001)),
    _quantised("add_rms_norm_float8", _float8, (7, 70001), BF16, 2, 1),
    _bare("softmax_very_wide", jaxnorm.softmax, (3, 300001)),
    _bare("log_softmax_vocabulary", jaxnorm.log_softmax, (16, 50257)),
    _bare("cross_entropy_very_wide", _cross_entropy, (5, 262144)),
    _bare("var_mean_very_wide", partial(jaxnorm.var_mean, axis=-1), (3, 400000)),
    SizedCall("group_norm_large_image", _group_norm, (1, 256, 256, 64)),
    SizedCall(
        "group_norm_large_planes",
        partial(_group_norm, channel_axis=1),
        (1, 32, 255, 257),
        parameter_axis=1,
    ),
    SizedCall("instance_norm_large_image", jaxnorm.instance_norm, (1, 512, 512, 8), F32),
    SizedCall("batch_norm", partial(jaxnorm.batch_norm, activation="silu"), (8, 56, 56, 64)),
    SizedCall(
        "inner_layer_norm", partial(jaxnorm.layer_norm, axis=0), (3000, 400), parameter_axis=0
    ),
    _bare("inner_softmax", partial(jaxnorm.softmax, axis=0), (20000, 48)),
]


def _equinox_layer():
    from jaxnorm.layers import equinox

    return equinox.LayerNorm(6, eps=0.1, activation="silu")


def _linen_layer():
    from jaxnorm.layers import linen

    return linen.GroupNorm(2, epsilon=0.1, activation="relu")


def _nnx_layer():
    from flax import nnx

    from jaxnorm.layers import nnx as ours

    return ours.RMSNorm(6, epsilon=0.1, activation="gelu", rngs=nnx.Rngs(0))


def _numbers(*values, dtype=F32):
    return jnp.asarray(values, dtype)


# Each builds what was pickled under its name.
PICKLED = {
    "Stats": lambda: jaxnorm.Stats(_numbers(1, 2), _numbers(3, 4), 5),
    "Quantize": lambda: jaxnorm.Quantize(jnp.int8, 0.25, "away", (-100, 90)),
    "Quantized": lambda: jaxnorm.Quantized(_numbers(-3, 7, dtype=jnp.int8), _numbers(0.5)),
    "equinox_layer": _equinox_layer,
    "linen_layer": _linen_layer,
    "nnx_layer": _nnx_layer,
}
