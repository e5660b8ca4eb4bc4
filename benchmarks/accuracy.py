"""Prints the errors of jaxnorm, Flax and PyTorch against float64, on the CPU."""

import importlib.metadata
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jaxnorm

SHAPE = BATCH, LENGTH, CHANNELS = 8, 64, 1024
GROUPS = 32
EPSILON = 1e-5

# The values that share statistics, as axes of (batch, length, groups, a group's channels).
AXES = {"layer_norm": (2, 3), "rms_norm": (2, 3), "group_norm": (1, 3), "batch_norm": (0, 1)}

Pair = tuple[Any, Any]  # The result, and the gradient of x.


class Case(NamedTuple):
    norm: str
    mean: float = 0.0
    std: float = 1.0
    dtype: str = "float32"


Library = Callable[[Case, np.ndarray, np.ndarray], Pair]

CASES = [
    Case("layer_norm"),
    Case("layer_norm", dtype="bfloat16"),
    Case("layer_norm", mean=1e2),
    Case("layer_norm", mean=1e4),
    Case("layer_norm", std=1e30),
    Case("rms_norm"),
    Case("rms_norm", std=1e30),
    Case("group_norm"),
    Case("group_norm", mean=1e4),
    Case("batch_norm"),
    Case("batch_norm", mean=1e4),
]


def grouped(array: Any) -> np.ndarray:
    return np.asarray(array).astype(np.float64).reshape(BATCH, LENGTH, GROUPS, -1)


def textbook(case: Case, x: np.ndarray, dy: np.ndarray) -> Pair:
    mean = partial(np.mean, axis=AXES[case.norm], keepdims=True)
    x, dy = (a if case.norm == "rms_norm" else a - mean(a) for a in (grouped(x), grouped(dy)))
    rstd = 1 / np.sqrt(mean(x * x) + EPSILON)
    y = x * rstd
    return y, rstd * (dy - y * mean(dy * y))


def _with_gradient(function: Callable[..., Any], x: np.ndarray, dy: np.ndarray) -> Pair:
    y, pull_back = jax.vjp(jax.jit(function), x)
    return y, pull_back(dy)[0]


def with_jaxnorm(case: Case, x: np.ndarray, dy: np.ndarray) -> Pair:
    groups = {"num_groups": GROUPS} if case.norm == "group_norm" else {}
    norm = partial(getattr(jaxnorm, case.norm), epsilon=EPSILON, implementation="native", **groups)
    return _with_gradient(norm, x, dy)


def with_flax(case: Case, x: np.ndarray, dy: np.ndarray, **options: Any) -> Pair:
    layers: dict[str, Callable[..., nn.Module]] = {
        "layer_norm": nn.LayerNorm,
        "rms_norm": nn.RMSNorm,
        "group_norm": partial(nn.GroupNorm, GROUPS),
        "batch_norm": partial(nn.BatchNorm, use_running_average=False),
    }
    layer = layers[case.norm](epsilon=EPSILON, dtype=x.dtype, **options)
    return _with_gradient(lambda x: layer.init_with_output(jax.random.key(0), x)[0], x, dy)


def with_torch(case: Case, x: np.ndarray, dy: np.ndarray) -> Pair:
    import torch
    from torch.nn import functional

    def channels_first(norm: Callable[..., Any], *args: Any, **options: Any) -> Any:
        return lambda x: norm(x.mT.contiguous(), *args, eps=EPSILON, **options).mT

    norm = {
        "layer_norm": lambda x: functional.layer_norm(x, [CHANNELS], eps=EPSILON),
        "rms_norm": lambda x: functional.rms_norm(x, [CHANNELS], eps=EPSILON),
        "group_norm": channels_first(functional.group_norm, GROUPS),
        "batch_norm": channels_first(functional.batch_norm, None, None, training=True),
    }[case.norm]
    tensors = (torch.tensor(a.astype(np.float32)).to(getattr(torch, case.dtype)) for a in (x, dy))
    y, dx = torch.autograd.functional.vjp(norm, *tensors)
    return y.double().numpy(), dx.double().numpy()


def errors(case: Case, library: Library) -> list[float]:
    """The worst row's or group's, for the result and for the gradient."""
    random, dtype = np.random.default_rng(0), jnp.dtype(case.dtype)
    x = random.normal(case.mean, case.std, SHAPE).astype(dtype)
    dy = random.normal(size=SHAPE).astype(dtype)
    largest = partial(np.max, axis=AXES[case.norm])
    with jax.default_device(jax.devices("cpu")[0]):
        pairs = zip(library(case, x, dy), textbook(case, x, dy), strict=True)
    return [np.max(largest(abs(grouped(got) - want)) / largest(abs(want))) for got, want in pairs]


def _short(number: float) -> str:
    """One significant digit."""
    text = f"{number:.0e}".replace("e+00", "").replace("+", "")
    return text.replace("e-0", "e-").replace("e0", "e").replace("nan", "NaN")


def main() -> None:
    libraries: dict[str, Library] = {
        "jaxnorm": with_jaxnorm,
        "Flax": with_flax,
        "Flax, two passes": partial(with_flax, use_fast_variance=False),
    }
    packages = ["jax", "flax"]
    if importlib.util.find_spec("torch"):
        libraries["PyTorch"] = with_torch
        packages.append("torch")
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages), end="\n\n")
    print("| Norm | Type | Mean | Deviation |", " | ".join(libraries), "|")
    print("|---" * (4 + len(libraries)) + "|")
    for case in CASES:
        cells = (" / ".join(map(_short, errors(case, library))) for library in libraries.values())
        labels = f"`{case.norm}`", case.dtype, _short(case.mean), _short(case.std)
        print("|", " | ".join((*labels, *cells)), "|")


if __name__ == "__main__":
    main()
