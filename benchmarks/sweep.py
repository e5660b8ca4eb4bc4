"""Times the GPU kernels under forced launch plans, to retune cuda/tuning for a card.

For each workload and direction, prints the share of the copy limit that the tuned plan reaches, and
then the best forced plans. cuda/tuning/overrides.h lists the choices.
"""

import argparse
import itertools
import json
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

# A CUDA graph would replay the plan that it was captured with.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_enable_command_buffer="

from jaxnorm.primitives.ffi import library

from . import inputs, timing
from .workloads import Workload, add_selection, selected

Plan = tuple[tuple[str, int], ...]

_ROWS = ("direct=1,2 packs=1,2,3,4 l2_prefetch=1,2", "direct=1 walk=2,4,16,1024 stages=2,3")
_REDUCTIONS = ("reduce_packs=16,32,64,128",)
_COLUMNS = (
    "slab_threads=128,256 row_bytes=32,64,128 block_kilobytes=24,48,96",
    "resident_kilobytes=1 streamed_rows=32,128 applied_rows=4,8,16",
)
_ON_COLUMNS = ("group_norm", "instance_norm", "batch_norm", "layer_norm_axis_0")


def plans_of(grid: str) -> Iterator[Plan]:
    """Every combination of a grid such as `packs=2,4 walk=4,16`."""
    choices = (choice.split("=") for choice in grid.split())
    return itertools.product(*([(name, int(v)) for v in each.split(",")] for name, each in choices))


def _name(plan: Plan) -> str:
    return " ".join(f"{choice}={value}" for choice, value in plan)


def _usual_grids(workload: Workload) -> tuple[str, ...]:
    if workload.name == "var_mean":
        return _REDUCTIONS + _COLUMNS
    if workload.name.startswith(_ON_COLUMNS):
        return _COLUMNS
    return _ROWS + (_REDUCTIONS if workload.name == "cross_entropy" else ())


def _under(plan: Plan, program: timing.Program) -> Any:
    for platform in library.GPU_PLATFORMS:
        if module := library.LIBRARIES[platform].module:
            module.override(**dict(plan))
    return program()


def shares(
    workload: Workload, values: int, dtype: Any, grids: list[str] | None
) -> dict[str, dict[str, float]]:
    """For each direction, the share of each plan. The tuned one is called ""."""
    plans = {(), *(plan for grid in grids or _usual_grids(workload) for plan in plans_of(grid))}
    operation, shape = workload.operation, workload.full_shape(values)
    args, passes = inputs.draw(operation.arguments, shape, dtype), operation.passes_in(dtype, shape)
    function = partial(operation.ours, implementation="native")
    # Each direction runs alone: a plan that suits one need not suit the other.
    directions = {"forward": (passes[0], inputs.program(function, "forward", args, ()))}
    if len(passes) > 1:
        backward = inputs.backward_program(function, args, operation.varying)
        directions["backward"] = (passes[1] - passes[0], backward)
    programs: dict[Any, timing.Program] = {"copy": timing.copy_program(args[0])}
    for direction, (_, program) in directions.items():
        programs |= {(direction, plan): partial(_under, plan, program) for plan in plans}
    timings = timing.measure(programs)
    one_pass = timings["copy"].seconds / 2
    return {
        direction: {
            _name(plan): 100 * count * one_pass / timings[direction, plan].seconds for plan in plans
        }
        for direction, (count, _) in directions.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    add_selection(parser)
    parser.add_argument("--grid", nargs="+", help="such as 'packs=2,4 walk=4,16'")
    parser.add_argument("--show", type=int, default=3, help="how many plans to print")
    parser.add_argument("--output", type=Path, help="a JSON file for every plan's share")
    arguments = parser.parse_args()
    workloads, values, dtype = selected(arguments)
    if not timing.on_gpu():
        raise SystemExit("launch plans are the GPU's, and JAX sees none")

    every = {}
    for workload in workloads:
        for direction, share in shares(workload, values, dtype, arguments.grid).items():
            every[f"{workload.label} {direction}"] = share
            print(f"{workload.label}, {direction}: {share['']:.1f} as tuned", flush=True)
            for plan in sorted(share, key=share.__getitem__, reverse=True)[: arguments.show]:
                print(f"  {share[plan]:5.1f}  {plan}")
    if arguments.output:
        arguments.output.write_text(json.dumps(every))


if __name__ == "__main__":
    main()
