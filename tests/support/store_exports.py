"""Writes what tests/stored lacks: exports for each FFI target and sized call, and pickles.

Stored files never change.

Run it with the oldest jax that jaxnorm supports, and a build with the CUDA kernels.
"""

import contextlib
import pickle
import re
from functools import partial

import jax
import numpy as np
from cases import CASES, HEAD, INNER_CASES, with_pullback
from halved_rows import halving_rows
from harness import F32, ROOT
from stored_calls import PICKLED, SIZED_CALLS

import jaxnorm

FOLDER = ROOT / "tests/stored"


def any_batch(case):
    (batch,) = jax.export.symbolic_shape("b")
    sizes = {"b": batch, "t": 4, "w": 10, "1": 1}
    return [jax.ShapeDtypeStruct([sizes[axis] for axis in axes], F32) for axes in case.layouts]


def targets_of(exported):
    return set(re.findall(r"custom_call @(jaxnorm_\w+_v\d+)\(", exported.mlir_module()))


def export(function, *args):
    return jax.export.export(
        jax.jit(function), platforms=("cpu", "cuda"), disabled_checks=jaxnorm.export_checks()
    )(*args)


def write_once(path, contents):
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(contents)


def store(case, transform):
    def flat(function):
        return lambda *args: jax.tree.leaves(transform(function)(*args))

    exported = export(flat(case.ours), *any_batch(case))
    for target in targets_of(exported) - {path.stem for path in FOLDER.iterdir()}:
        (FOLDER / f"{target}.exported").write_bytes(exported.serialize())
        args = case.arguments(dtype=F32)
        with jax.enable_x64(True):
            results = flat(case.textbook)(*(array.astype(np.float64) for array in args))
        np.savez_compressed(FOLDER / target, *args, *(np.asarray(r, F32) for r in results))


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Leaves out the checkout's paths.
    for context in (contextlib.nullcontext, halving_rows):
        for case in [*CASES, *INNER_CASES, HEAD]:
            with context():
                store(case, lambda function: function)
                store(case, with_pullback)
    for call in SIZED_CALLS:
        exported = export(partial(call.results, implementation="native"), *call.arguments())
        write_once(FOLDER / "sized" / f"{call}.exported", exported.serialize())
    for name, build in PICKLED.items():
        write_once(FOLDER / "pickles" / f"{name}.pickle", pickle.dumps(build()))
