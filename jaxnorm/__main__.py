"""`python -m jaxnorm`: describes the installation, then checks and times every function."""

import platform
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jaxlib
import numpy as np

import jaxnorm

from . import _native
from ._checks import CHECKS, Check

_RESULT_BOUND, _GRADIENT_BOUND = 2e-6, 2e-5
_CHECKED_SHAPE = (37, 1003)


def _describe() -> None:
    versions = f"jax {jax.__version__}, jaxlib {jaxlib.__version__}"
    print(f"jaxnorm {jaxnorm.__version__}, {versions}, Python {platform.python_version()}")
    print("devices:", ", ".join(f"{d.platform}:{d.id} ({d.device_kind})" for d in jax.devices()))
    for name, library in _native.LIBRARIES.items():
        if (module := library.module) is None:
            print(f"{name} kernels: none, {library.problem}")
        else:
            build = module.isa() if name == "cpu" else f"architectures {module.architectures}"
            print(f"{name} kernels: {_native.why_no_kernels(name) or 'loaded'} ({build})")


def _draw(check: Check, shape: tuple[int, int], seed: int = 0) -> list[np.ndarray]:
    random = np.random.default_rng(seed)
    return [random.standard_normal(shape[-rank:], np.float32) for rank in check.ranks]


def _errors(check: Check) -> tuple[float, float]:
    """Those of the result, and of the derivative in a random direction."""
    args, direction = _draw(check, _CHECKED_SHAPE), _draw(check, _CHECKED_SHAPE, 1)

    def textbook(step: float) -> np.ndarray:
        return check.textbook(
            *(a + step * d.astype(float) for a, d in zip(args, direction, strict=True))
        )

    got, pull_back = jax.vjp(check.function, *args)
    want, slope = textbook(0), (textbook(1e-6) - textbook(-1e-6)) / 2e-6
    cotangent = np.cos(want).astype(np.float32)
    gradients = pull_back(cotangent)
    got_slope = sum(
        np.vdot(np.asarray(g, float), d) for g, d in zip(gradients, direction, strict=True)
    )
    terms = slope * cotangent
    return (
        np.abs(np.asarray(got) - want).max() / np.abs(want).max(),
        abs(got_slope - terms.sum()) / (np.linalg.norm(terms) or 1),
    )


def _milliseconds(function: Callable[..., Any], args: list[Any]) -> float:
    @jax.jit
    def step(*args: Any) -> Any:
        result, pull_back = jax.lax.optimization_barrier(jax.vjp(function, *args))
        return result, pull_back(result)

    def once() -> float:
        start = time.perf_counter()
        jax.block_until_ready(step(*args))
        return time.perf_counter() - start

    return 1e3 * statistics.median(once() for _ in range(9))


def main() -> int:
    _describe()
    shape = (1024 if jax.default_backend() == "cpu" else 32768, 2048)
    print(f"\nfloat32 against float64; wall time of forward + backward on {shape}\n")
    print(f"{'function':22}{'runs on':9}{'error':>8}{'gradient':>10}{'':8}{'ms':>7}{'XLA ms':>9}")
    failures = 0
    for check in CHECKS:
        args = jax.device_put(_draw(check, shape))
        route = ", ".join(
            sorted({row.implementation for row in jaxnorm.explain(check.function, *args)})
        )
        error, gradient_error = _errors(check)
        passed = error <= _RESULT_BOUND and gradient_error <= _GRADIENT_BOUND
        failures += not passed
        ours, xla = (
            _milliseconds(partial(check.function, implementation=i), args) for i in (None, "xla")
        )
        verdict = "ok" if passed else "FAILED"
        accuracy = f"{error:8.1e}{gradient_error:10.1e}  {verdict:6}"
        print(f"{check.name:22}{route:9}{accuracy}{ours:7.2f}{xla:9.2f}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
