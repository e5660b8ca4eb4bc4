"""The same operations in PyTorch: eager, compiled, and through Liger's kernels."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
from jax import Array
from torch.nn import functional

from .operations import EPSILON, Function


def _layer_norm(x: Any, scale: Any = None, bias: Any = None) -> Any:
    return functional.layer_norm(x, x.shape[-1:], scale, bias, EPSILON)


def _rms_norm(x: Any, scale: Any) -> Any:
    return functional.rms_norm(x, x.shape[-1:], scale, EPSILON)


_EAGER: dict[str, Function] = {
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "adaptive_layer_norm": lambda x, scale, bias: _layer_norm(x) * (1 + scale) + bias,
}


def _liger(name: str) -> Function | None:
    if not torch.cuda.is_available() or not importlib.util.find_spec("liger_kernel"):
        return None
    from liger_kernel.transformers import functional as liger

    functions: dict[str, Function] = {
        "layer_norm": lambda x, scale, bias: liger.liger_layer_norm(x, scale, bias, EPSILON),
        "rms_norm": lambda x, scale: liger.liger_rms_norm(x, scale, EPSILON),
    }
    return functions.get(name)


def function_of(peer: str, name: str) -> Function | None:
    if peer == "liger":
        return _liger(name)
    if peer == "torch":
        return _EAGER[name]
    torch.compiler.reset()  # Or later shapes would get dynamic kernels, and then none.
    return torch.compile(_EAGER[name], dynamic=False)


def program(function: Function, mode: str, args: Sequence[Array]) -> Callable[[], Any]:
    """PyTorch's norms take no float32 parameters beside 16-bit input, so all get x's type."""
    x, *rest = (torch.from_dlpack(array).clone() for array in args)
    tensors = [x, *(t.to(x.dtype) if t.is_floating_point() else t for t in rest)]
    varying = [t.requires_grad_(mode == "training") for t in tensors if t.is_floating_point()]
    results = function(*tensors)
    if mode == "training":
        several = isinstance(results, tuple)
        cotangents = [*map(torch.randn_like, results if several else [results])]

    def run() -> None:
        results = function(*tensors)
        if mode == "training":
            torch.autograd.grad(results, varying, cotangents)
        if x.is_cuda:
            torch.cuda.synchronize()

    return run
