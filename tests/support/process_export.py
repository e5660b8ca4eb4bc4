"""Runs each exported function in a folder, and its gradient, on the arguments stored beside it."""

import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxnorm.primitives.ffi import library


def run(function, args):
    """The results, their gradients, and whether kernels served each."""
    calls = library.LIBRARIES["cpu"].module.calls
    start = calls()
    results, pull_back = jax.block_until_ready(jax.vjp(function, *args))
    middle = calls()
    gradients = jax.block_until_ready(pull_back(jax.tree.map(jnp.cos, results)))
    return jax.device_get((results, gradients)), (middle > start, calls() > middle)


if __name__ == "__main__":
    for path in Path(sys.argv[1]).glob("*.exported"):
        function = jax.export.deserialize(bytearray(path.read_bytes())).call
        inputs = pickle.loads(path.with_suffix(".inputs").read_bytes())
        outputs = [run(function, args) for args in inputs]
        path.with_suffix(".outputs").write_bytes(pickle.dumps(outputs))
