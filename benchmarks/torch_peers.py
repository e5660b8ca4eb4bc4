"""The same operations in PyTorch: eager, compiled, and through Liger's kernels."""

import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from jax import Array
from torch.nn import functional

from .operations import Function
from .plain import EPSILON, GROUPS, RATE


def _layer_norm(x: Any, scale: Any = None, bias: Any = None) -> Any:
    return functional.layer_norm(x, x.shape[-1:], scale, bias, EPSILON)


def _rms_norm(x: Any, scale: Any) -> Any:
    return functional.rms_norm(x, x.shape[-1:], scale, EPSILON)


def _add_rms_norm(x: Any, residual: Any, scale: Any) -> Any:
    total = x + residual
    return _rms_norm(total, scale), total


def _packed_gate(activation: Function, x: Any) -> Any:
    gate, up = x.chunk(2, -1)
    return activation(gate) * up


def _rms_norm_rope(x: Any, scale: Any, cos: Any, sin: Any) -> Any:
    a, b = _rms_norm(x, scale).chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def _layer_norm_int8(x: Any, scale: Any, bias: Any) -> Any:
    y = _layer_norm(x, scale, bias)
    step = y.abs().amax(-1, keepdim=True) / 127
    return (y / step).round().to(torch.int8), step


def _causal_softmax(x: Any) -> Any:
    hidden = torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
    return x.masked_fill(hidden, -torch.inf).softmax(-1)


def _group_norm_silu(x: Any, scale: Any, bias: Any) -> Any:
    return functional.silu(functional.group_norm(x, GROUPS, scale, bias, EPSILON))


def _channels_last(function: Function) -> Function:
    """Through views, which is PyTorch's own channels-last format."""
    return lambda x, *rest: function(x.movedim(-1, 1), *rest).movedim(1, -1)


_dropout = partial(functional.dropout, p=RATE)
_EAGER: dict[str, Function] = {
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "adaptive_layer_norm": lambda x, scale, bias: _layer_norm(x) * (1 + scale) + bias,
    "add_rms_norm": _add_rms_norm,
    "swiglu": partial(_packed_gate, functional.silu),
    "geglu": partial(_packed_gate, partial(functional.gelu, approximate="tanh")),
    "gated_rms_norm": lambda x, gate, scale: _rms_norm(x, scale) * functional.silu(gate),
    "rms_norm_rope": _rms_norm_rope,
    "sandwich": lambda x, residual, x_scale, scale: _add_rms_norm(
        _rms_norm(x, x_scale), residual, scale
    ),
    "dropout_add_layer_norm": lambda x, residual, x_bias, scale, bias, _: _layer_norm(
        residual + _dropout(x + x_bias), scale, bias
    ),
    "dropout_add": lambda x, residual, _: residual + _dropout(x),
    "bias_gelu_dropout": lambda x, bias, _: _dropout(functional.gelu(x + bias, approximate="tanh")),
    "layer_norm_int8": _layer_norm_int8,
    "softmax": lambda x: x.softmax(-1),
    "masked_softmax": lambda x, bias: (x + bias).softmax(-1),
    "causal_softmax": _causal_softmax,
    "log_softmax": lambda x: x.log_softmax(-1),
    "cross_entropy": lambda x, labels: functional.cross_entropy(x, labels, reduction="none"),
    "soft_cross_entropy": partial(functional.cross_entropy, reduction="none"),
    "group_norm_silu": _channels_last(_group_norm_silu),
    "group_norm_silu_nchw": _group_norm_silu,
    "instance_norm": _channels_last(
        lambda x, *affine: functional.instance_norm(x, None, None, *affine)
    ),
    "batch_norm_relu": _channels_last(
        lambda x, *affine: functional.batch_norm(x, None, None, *affine, training=True).relu()
    ),
    "var_mean": lambda x: torch.var_mean(x, -1, correction=0),
    "layer_norm_axis_0": lambda x, *affine: _layer_norm(x.movedim(0, -1), *affine).movedim(-1, 0),
}


def _liger(name: str) -> Function | None:
    if not torch.cuda.is_available() or not importlib.util.find_spec("liger_kernel"):
        return None
    from liger_kernel.transformers import functional as liger

    functions: dict[str, Function] = {
        "layer_norm": lambda x, scale, bias: liger.liger_layer_norm(x, scale, bias, EPSILON),
        "rms_norm": lambda x, scale: liger.liger_rms_norm(x, scale, EPSILON),
        "add_rms_norm": lambda x, r, scale: liger.liger_fused_add_rms_norm(x, r, scale, EPSILON),
        "swiglu": lambda x: liger.liger_swiglu(*x.chunk(2, -1)),
        "geglu": lambda x: liger.liger_geglu(*x.chunk(2, -1)),
        "sandwich": lambda x, r, x_scale, scale: liger.liger_fused_add_rms_norm(
            liger.liger_rms_norm(x, x_scale, EPSILON), r, scale, EPSILON
        ),
        "softmax": liger.liger_softmax,
        "group_norm_silu_nchw": lambda x, scale, bias: functional.silu(
            liger.liger_group_norm(x, scale, bias, x.shape[1], GROUPS, EPSILON)
        ),
    }
    return functions.get(name)


def function_of(peer: str, name: str) -> Function | None:
    if peer == "liger":
        return _liger(name)
    if peer == "torch":
        return _EAGER[name]
    torch.compiler.reset()  # Or later shapes would get dynamic kernels, and then none.
    return torch.compile(_EAGER[name], dynamic=False)


def program(
    function: Function, mode: str, args: Sequence[Array], varying: Sequence[int]
) -> Callable[[], Any]:
    """PyTorch's norms take no float32 parameters beside 16-bit input, so all get x's type."""
    x, *rest = (torch.from_dlpack(array).clone() for array in args)
    tensors = [x, *(t.to(x.dtype) if t.is_floating_point() else t.long() for t in rest)]
    leaves = [tensors[i].requires_grad_(mode == "training") for i in varying]
    results = function(*tensors)
    if mode == "training":
        several = isinstance(results, tuple)
        cotangents = [*map(torch.randn_like, results if several else [results])]

    def run() -> None:
        results = function(*tensors)
        if mode == "training":
            torch.autograd.grad(results, leaves, cotangents)
        if x.is_cuda:
            torch.cuda.synchronize()

    return run
