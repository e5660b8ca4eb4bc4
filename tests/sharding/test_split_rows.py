"""A split row takes several calls, and which of them run depends on the results that are used."""

import jax
import jax.numpy as jnp
from cases import CASES, HEAD
from halved_rows import halving_rows
from harness import assert_trees_close, each


@each("case", [case for case in (*CASES, HEAD) if case.reduced == "w"])
def test_each_result_and_each_gradient_alone(kernels, case):
    args = case.arguments()
    with jax.enable_x64(True):
        count = len(jax.eval_shape(case.textbook, *args))

    def alone(function):
        def of_result(i):
            def loss(*args):
                return jnp.sin(function(*args)[i]).sum()

            return [loss, *(jax.grad(loss, j) for j in range(len(args)))]

        return lambda *args: [f(*args) for i in range(count) for f in of_result(i)]

    with halving_rows():
        got = kernels.run(alone(kernels.bind(case.ours)), *args)
    with jax.enable_x64(True):
        assert_trees_close(got, jax.device_get(jax.jit(alone(case.textbook))(*args)))
