"""Programs that were exported with a release still run. store_exports.py wrote them."""

import jax
import numpy as np
from harness import assert_trees_close, each
from store_exports import FOLDER

STORED = sorted(path.stem for path in FOLDER.glob("*.exported"))


def test_every_target_has_a_stored_program(kernels):
    assert sorted(kernels.library.handlers) == STORED


@each("target", STORED)
def test_a_stored_program_gives_its_stored_results(kernels, target):
    exported = jax.export.deserialize(bytearray((FOLDER / f"{target}.exported").read_bytes()))
    assert exported.mlir_module().count(f"@{target}(") >= len(exported.platforms) == 2
    with np.load(FOLDER / f"{target}.npz") as file:
        arrays, count = [*file.values()], len(exported.in_avals)
    assert_trees_close(kernels.run(exported.call, *arrays[:count]), arrays[count:], 1e-4)
