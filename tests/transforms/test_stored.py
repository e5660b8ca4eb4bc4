"""What was exported or pickled with a release still works. store_exports.py wrote them."""

import pickle

import jax
import numpy as np
import pytest
from harness import assert_same_bits, assert_trees_close, each, normal, wide
from store_exports import FOLDER
from stored_calls import PICKLED, SIZED_CALLS

STORED = sorted(path.stem for path in FOLDER.glob("*.exported"))


def load(path, kernels):
    if kernels.name == "rocm":
        pytest.skip("the stored programs are for the CPU and CUDA")
    return jax.export.deserialize(bytearray(path.read_bytes()))


def test_every_target_has_a_stored_program(kernels):
    assert sorted(kernels.library.handlers) == STORED


@each("target", STORED)
def test_a_stored_program_gives_its_stored_results(kernels, target):
    exported = load(FOLDER / f"{target}.exported", kernels)
    assert exported.mlir_module().count(f"@{target}(") >= len(exported.platforms) == 2
    with np.load(FOLDER / f"{target}.npz") as file:
        arrays, count = [*file.values()], len(exported.in_avals)
    assert_trees_close(kernels.run(exported.call, *arrays[:count]), arrays[count:], 1e-4)


@each("call", SIZED_CALLS)
def test_plans_fit_a_stored_workspace(kernels, call):
    args = call.arguments()
    results = kernels.run(load(FOLDER / "sized" / f"{call}.exported", kernels).call, *args)
    wants = kernels.run(kernels.bind(call.results), *args)  # Other tests hold this to float64.
    for got, want in zip(results, wants, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        # Rounding moves a few values by one step of their type, and a wrong plan moves most.
        assert np.linalg.norm(wide(got) - wide(want)) <= 2e-3 * np.linalg.norm(wide(want))


def unpickled(name):
    return pickle.loads((FOLDER / "pickles" / f"{name}.pickle").read_bytes())


@each("name", ["Stats", "Quantize", "Quantized"])
def test_a_pickled_container_opens_whole(name):
    got, want = unpickled(name), PICKLED[name]()
    assert type(got) is type(want)
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert_same_bits(*(jax.tree.map(np.asarray, tree) for tree in (got, want)))


@each("name", ["equinox_layer", "linen_layer", "nnx_layer"])
def test_a_pickled_layer_runs_as_it_did(kernels, name):
    if name == "nnx_layer":
        pytest.importorskip("flax.nnx", exc_type=ImportError)

    def run(layer):
        if name == "linen_layer":
            return lambda x: layer.init_with_output(jax.random.key(0), x)[0]
        return jax.vmap(layer)

    x = normal((3, 6))
    assert_same_bits(*(kernels.run(run(layer), x) for layer in (unpickled(name), PICKLED[name]())))
