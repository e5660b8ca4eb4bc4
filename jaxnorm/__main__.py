"""`python -m jaxnorm`: describes the installation, then checks and times every function."""

import itertools
import platform
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jaxlib

import jaxnorm

from . import _selfcheck
from ._checks import CHECKS, Check
from .primitives.ffi import library


def _describe() -> None:
    versions = f"jax {jax.__version__}, jaxlib {jaxlib.__version__}"
    print(f"jaxnorm {jaxnorm.__version__}, {versions}, Python {platform.python_version()}")
    print("devices:", ", ".join(f"{d.platform}:{d.id} ({d.device_kind})" for d in jax.devices()))
    for name, loaded in library.LIBRARIES.items():
        if (module := loaded.module) is None:
            print(f"{name} kernels: none, {loaded.problem}{loaded.cure and ': '}{loaded.cure}")
        else:
            build = module.isa() if name == "cpu" else f"architectures {module.architectures}"
            print(f"{name} kernels: {library.why_no_kernels(name) or 'loaded'} ({build})")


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


def _outcomes(checks: list[Check], where: str) -> list[_selfcheck.Outcome]:
    implementation = "xla" if library.why_no_kernels(where) else "native"
    outcomes: list[_selfcheck.Outcome] = []
    for check in checks:
        shapes = check.shapes.gpu if where in library.GPU_PLATFORMS else check.shapes.cpu
        outcomes += _selfcheck.run(check, shapes, implementation)
    return outcomes


def _report(checks: list[Check], where: str, size: int) -> bool:
    """Prints a function's line, and says whether it passed."""
    outcomes, timed = _outcomes(checks, where), checks[0]
    failures = [outcome for outcome in outcomes if not outcome.passed]
    shape = (size // 2048, 2048) if len(timed.shapes.cpu[0]) == 2 else (size >> 18, 1024, 256)
    args = jax.device_put(_selfcheck.draw_arguments(timed, shape))
    route = ", ".join(sorted({r.implementation for r in jaxnorm.explain(timed.function, *args)}))
    ours, xla = (
        _milliseconds(partial(timed.function, implementation=i), args) for i in (None, "xla")
    )
    errors = f"{max(o.result for o in outcomes):7.2f}{max(o.gradient for o in outcomes):10.2f}"
    verdict = "FAILED" if failures else "ok"
    print(f"{timed.name:22}{route:9}{len(outcomes):5}{errors}  {verdict:6}{ours:7.2f}{xla:9.2f}")
    for call in failures:
        print(f"  {call.dtype} {call.shape}: error {call.result:.3g}, gradient {call.gradient:.3g}")
    return not failures


def main() -> int:
    _describe()
    where = library.platform_of(jax.devices()[0])
    size = 2**21 if where == "cpu" else 2**26
    print("\nThe worst errors of float32, bfloat16 and float16 calls, as shares of their bounds,")
    print(f"and the wall time of forward + backward on {size:,} values of float32.\n")
    print(f"{'function':22}{'runs on':9}calls{'error':>7}{'gradient':>10}{'ms':>15}{'XLA ms':>9}")
    passed = True
    for name, checks in itertools.groupby(CHECKS, lambda check: check.name):
        try:
            passed &= _report([*checks], where, size)
        except jax.errors.JaxRuntimeError as error:
            print(f"{name:22}FAILED: {error}")
            passed = False
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
