"""Clocks: the sum of kernel times from CUPTI on a GPU, and wall time."""

import collections
import ctypes
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Program = Callable[[], Any]
Key = TypeVar("Key", bound=Hashable)
_GPU_REPEATS = 9
_CPU_ROUNDS, _CALLS_IN_ROUND = 5, 5
_FEWEST_TURNS = 5


class Timing(NamedTuple):
    seconds: float
    kernels: dict[str, float]  # On a GPU: each kernel's seconds.


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def keep_freed_memory() -> None:
    """Stops glibc from mapping each large block afresh: page faults would be most of the time."""
    trim_threshold, mmap_max, arena_max = -1, -4, -8
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(arena_max, 1)


def copy_program(x: jax.Array) -> Program:
    """A copy of `x`, as fast as the device makes one."""
    if on_gpu():
        copy = jax.jit(jnp.copy)
        return lambda: copy(x)
    threads = cores()
    source, pool = np.asarray(x).reshape(-1).view(np.uint8), ThreadPoolExecutor(threads)
    targets, sources = (np.array_split(a, threads) for a in (source.copy(), source))
    return lambda: [*pool.map(np.copyto, targets, sources)]


def measure(programs: Mapping[Key, Program]) -> dict[Key, Timing]:
    for program in programs.values():
        jax.block_until_ready(program())
    return _kernel_times(programs) if on_gpu() else _wall_times(programs)


def step_times(
    programs: Mapping[Key, Program], seconds: float, steps_in_turn: int = 6
) -> dict[Key, list[float]]:
    """A step's wall time in each turn, with the host running ahead as in a training loop.

    The programs take turns until `seconds` have passed.
    """
    for program in programs.values():
        jax.block_until_ready(program())
    times: dict[Key, list[float]] = {key: [] for key in programs}
    order, turns, end = [*programs], 0, time.perf_counter() + seconds
    while turns < _FEWEST_TURNS or time.perf_counter() < end:
        for key in order:
            start = time.perf_counter()
            for _ in range(steps_in_turn - 1):
                programs[key]()  # Dropped at once: six sets of gradients might not fit.
            jax.block_until_ready(programs[key]())
            times[key].append((time.perf_counter() - start) / steps_in_turn)
        order, turns = order[1:] + order[:1], turns + 1  # None always has the coolest card.
    return times


def _wall_times(programs: Mapping[Key, Program]) -> dict[Key, Timing]:
    times = collections.defaultdict(list)
    for _ in range(_CPU_ROUNDS):
        for key, program in programs.items():  # In turns, so that a noisy neighbour slows all.
            time.sleep(0.02)  # Lets the previous library's threads stop spinning.
            for _ in range(_CALLS_IN_ROUND):
                start = time.perf_counter()
                jax.block_until_ready(program())
                times[key].append(time.perf_counter() - start)
    return {key: Timing(statistics.median(seconds), {}) for key, seconds in times.items()}


def _kernel_times(programs: Mapping[Key, Program]) -> dict[Key, Timing]:
    """JAX's profiler records every kernel of the process, PyTorch's too."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.host_tracer_level = 0, 1
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for index, program in enumerate(programs.values()):
                with jax.profiler.TraceAnnotation(f"measured {index}"):
                    time.sleep(0.001)  # The host's and the device's clocks agree only roughly.
                    for _ in range(_GPU_REPEATS):
                        jax.block_until_ready(program())
                    time.sleep(0.001)
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))

    spans: dict[str, tuple[float, float]] = {}
    kernels = []
    for plane in profile.planes:
        for line in plane.lines:
            if plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                kernels += [(e.start_ns, e.name, e.duration_ns) for e in line.events]
            else:
                spans |= {e.name: (e.start_ns, e.end_ns) for e in line.events}

    def timing(index: int) -> Timing:
        first, last = spans[f"measured {index}"]
        durations = collections.defaultdict(list)
        busy_until = first
        for start, name, duration in kernels:
            if first <= start <= last:
                # A dependent launch starts before the one before it ends. That time counts once.
                durations[name].append(max(start + duration - max(start, busy_until), 0) * 1e-9)
                busy_until = max(busy_until, start + duration)
        if not durations or any(len(each) % _GPU_REPEATS for each in durations.values()):
            raise RuntimeError(f"the profile lacks kernels of {[*programs][index]}")
        launches = {
            f"{name} #{i}": statistics.median(each[i :: len(each) // _GPU_REPEATS])
            for name, each in durations.items()
            for i in range(len(each) // _GPU_REPEATS)
        }
        return Timing(sum(launches.values()), launches)

    kernels.sort()
    return {key: timing(index) for index, key in enumerate(programs)}
