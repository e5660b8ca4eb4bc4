"""Times the GPU kernels under forced launch plans, to retune cuda/tuning for a card.

For each workload and direction, prints the share of the copy limit that the tuned plan reaches, and
then the best forced plans, as packs/threads/stages/walk/bursts, as `force_plan` in
cuda/tuning/row_plan.h takes them.
"""

import argparse
import itertools
import json
import os
from functools import partial
from pathlib import Path
from typing import Any

# A CUDA graph would replay the plan that it was captured with.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_enable_command_buffer="

from jaxnorm import _native

from . import inputs, timing
from .workloads import add_selection, selected

_CHOICES = {
    "packs": [0, 1, 2, 3, 4],
    "threads": [0],
    "stages": [0],
    "walk": [0, 2, 4, 16, 1024],
    "bursts": [0],
}


def _under(plan: tuple[int, ...], program: timing.Program) -> Any:
    library = _native.LIBRARIES["cuda"].module
    assert library
    library.force_plan(*plan)
    return program()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    add_selection(parser)
    for name, values in _CHOICES.items():
        parser.add_argument(
            f"--{name}", nargs="+", type=int, default=values, help=f"default: {values}"
        )
    parser.add_argument("--show", type=int, default=6, help="how many plans to print")
    parser.add_argument("--output", type=Path, help="a JSON file for every plan's share")
    arguments = parser.parse_args()
    workloads, values, dtype = selected(arguments)
    if not timing.on_gpu():
        raise SystemExit("launch plans are the GPU's, and JAX sees none")
    tuned = (0,) * len(_CHOICES)
    plans = {tuned, *itertools.product(*(getattr(arguments, name) for name in _CHOICES))}

    every = {}
    for workload in workloads:
        operation = workload.operation
        args = inputs.draw(operation.arguments, workload.full_shape(values), dtype)
        programs: dict[Any, timing.Program] = {"copy": timing.copy_program(args[0])}
        for mode in inputs.MODES[: len(operation.passes)]:
            program = inputs.program(operation.ours, mode, args, operation.varying)
            programs |= {(mode, plan): partial(_under, plan, program) for plan in plans}
        timings = timing.measure(programs)

        for mode, passes in zip(inputs.MODES, operation.passes_in(dtype), strict=False):
            seconds = {plan: timings[mode, plan].seconds for plan in plans}
            if mode == "training":  # A plan that suits one direction need not suit the other.
                mode, passes = "backward", passes - operation.passes_in(dtype)[0]
                seconds = {
                    plan: t - timings["forward", plan].seconds for plan, t in seconds.items()
                }
            shares = {
                plan: 50 * passes * timings["copy"].seconds / t for plan, t in seconds.items()
            }
            every[f"{workload.label} {mode}"] = {
                "/".join(map(str, p)): s for p, s in shares.items()
            }
            best = sorted(plans, key=seconds.__getitem__)[: arguments.show]
            listed = "  ".join(f"{'/'.join(map(str, plan))} {shares[plan]:.1f}" for plan in best)
            print(f"{workload.label:30} {mode:8} {shares[tuned]:5.1f} | {listed}", flush=True)
    if arguments.output:
        arguments.output.write_text(json.dumps(every))


if __name__ == "__main__":
    main()
