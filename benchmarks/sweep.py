"""Times the GPU kernels under forced launch plans, to retune cuda/tuning for a card.

For each workload and direction, prints the share of the copy limit that the tuned plan reaches, and
then the best forced plans. Their numbers are the arguments of `force_plan` (row_plan.h),
`force_slabs` (slab_plan.h) or `force_folds` (fold_plan.h). 0 leaves a choice as tuned.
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
    "force_plan": {
        "packs": [0, 1, 2, 3, 4],
        "threads": [0],
        "stages": [0],
        "walk": [0, 2, 4, 16, 1024],
        "bursts": [0],
    },
    "force_slabs": {
        "slab-threads": [0, 128],
        "row-bytes": [0, 32, 128],
        "block-kb": [0, 24],
        "resident-kb": [0, 1, 200],
        "streamed-rows": [0, 16],
        "ahead-kb": [0],
    },
    "force_folds": {"fold-packs": [0, 16, 32, 64, 128]},
}
_ON_COLUMNS = ("group_norm", "instance_norm", "batch_norm", "layer_norm_axis_0")
_FOLDS = ("cross_entropy", "var_mean")


def _under(force: str, plan: tuple[int, ...], program: timing.Program) -> Any:
    getattr(_native.LIBRARIES["cuda"].module, force)(*plan)
    return program()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    add_selection(parser)
    for name, usual in (choice for each in _CHOICES.values() for choice in each.items()):
        parser.add_argument(
            f"--{name}", nargs="+", type=int, default=usual, help=f"default: {usual}"
        )
    parser.add_argument("--show", type=int, default=6, help="how many plans to print")
    parser.add_argument("--output", type=Path, help="a JSON file for every plan's share")
    arguments = parser.parse_args()
    workloads, values, dtype = selected(arguments)
    if not timing.on_gpu():
        raise SystemExit("launch plans are the GPU's, and JAX sees none")

    every = {}
    for workload in workloads:
        force = "force_slabs" if workload.name.startswith(_ON_COLUMNS) else "force_plan"
        force = "force_folds" if workload.name in _FOLDS else force
        choices = [getattr(arguments, name.replace("-", "_")) for name in _CHOICES[force]]
        plans = {tuned := (0,) * len(choices), *itertools.product(*choices)}
        operation, shape = workload.operation, workload.full_shape(values)
        args, every_passes = (
            inputs.draw(operation.arguments, shape, dtype),
            operation.passes_in(dtype, shape),
        )
        programs: dict[Any, timing.Program] = {"copy": timing.copy_program(args[0])}
        for mode in inputs.MODES[: len(operation.passes)]:
            program = inputs.program(operation.ours, mode, args, operation.varying)
            programs |= {(mode, plan): partial(_under, force, plan, program) for plan in plans}
        timings = timing.measure(programs)

        for mode, passes in zip(inputs.MODES, every_passes, strict=False):
            seconds = {plan: timings[mode, plan].seconds for plan in plans}
            if mode == "training":  # A plan that suits one direction need not suit the other.
                mode, passes = "backward", passes - every_passes[0]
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
