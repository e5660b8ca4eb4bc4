"""The same operations in PyTorch: eager, compiled, and through Liger's kernels."""

import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from jax import Array
from torch.nn import functional

from .operations import EPSILON, RATE, Function


def _layer_norm(x: Any, scale: Any = None, bias: Any = None) -> Any:
    return functional.layer_norm(x, x.shape[-1:], scale, bias, EPSILON)


def _rms_norm(x: Any, scale: Any) -> Any:
    return functional.rms_norm(x, x.shape[-1:], scale, EPSILON)


def _add_rms_norm(x: Any, residual: Any, scale: Any) -> Any:
    total = x + residual
    return _rms_norm(total, scale), total


def _layer_norm_int8(x: Any, scale: Any, bias: Any) -> Any:
    y = _layer_norm(x, scale, bias)
    step = y.abs().amax(-1, keepdim=True) / 127
    return (y / step).round().to(torch.int8), step


_dropout = partial(functional.dropout, p=RATE)
_EAGER: dict[str, Function] = {
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "adaptive_layer_norm": lambda x, scale, bias: _layer_norm(x) * (1 + scale) + bias,
    "add_rms_norm": _add_rms_norm,
    "dropout_add_layer_norm": lambda x, residual, x_bias, scale, bias, _: _layer_norm(
        residual + _dropout(x + x_bias), scale, bias
    ),
    "dropout_add": lambda x, residual, _: residual + _dropout(x),
    "bias_gelu_dropout": lambda x, bias, _: _dropout(functional.gelu(x + bias, approximate="tanh")),
    "layer_norm_int8": _layer_norm_int8,
}


def _liger(name: str) -> Function | None:
    if not torch.cuda.is_available() or not importlib.util.find_spec("liger_kernel"):
        return None
    from liger_kernel.transformers import functional as liger

    functions: dict[str, Function] = {
        "layer_norm": lambda x, scale, bias: liger.liger_layer_norm(x, scale, bias, EPSILON),
        "rms_norm": lambda x, scale: liger.liger_rms_norm(x, scale, EPSILON),
        "add_rms_norm": lambda x, r, scale: liger.liger_fused_add_rms_norm(x, r, scale, EPSILON),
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
    tensors = [x, *(t.to(x.dtype) if t.is_floating_point() else t for t in rest)]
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
