"""linear_cross_entropy under JAX's transformations, against its formula under the same ones."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import gradients, value_and_gradients
from harness import F32, assert_trees_close, each, normal
from head_case import ARGUMENTS, ours, textbook
from jax.experimental import checkify
from test_transformations import FIRST_ORDER, HIGHER_ORDER, stacked

import jaxnorm

pytestmark = [pytest.mark.usefixtures("x64")]
both_paths = each("reduction", ["mean", "none"])


def pair(reduction, implementation="native"):
    return partial(ours, reduction, implementation=implementation), partial(textbook, reduction)


def accumulated(f):
    def twice(x, *rest):
        return jax.lax.scan(lambda total, x: (total + f(x, *rest)[0].sum(), None), 0.0, x)[:1]

    return lambda x, *rest: value_and_gradients(twice)(jnp.stack([x, x / 2]), *rest)


def transposed_pullback(f):
    def twice_transposed(*args):
        results, pull_back = jax.vjp(f, *args)
        return jax.linear_transpose(pull_back, results)(tuple(map(jnp.cos, args)))

    return twice_transposed


TRANSFORMS = FIRST_ORDER | {"scan": accumulated, "transposed_pullback": transposed_pullback}


@both_paths
@each("name", TRANSFORMS)
def test_first_order(backend, reduction, name):
    got, want = map(TRANSFORMS[name], pair(reduction, backend.implementation))
    assert_trees_close(backend.run(got, *ARGUMENTS), jax.jit(want)(*ARGUMENTS))


@both_paths
@each("name", HIGHER_ORDER)
def test_higher_order(reduction, name):
    got, want = (jax.jit(HIGHER_ORDER[name](f))(*ARGUMENTS) for f in pair(reduction))
    assert_trees_close(got, want)


@both_paths
@each("disable_jit", [False, True])
def test_eager(kernels, reduction, disable_jit):
    got, want = map(value_and_gradients, pair(reduction))
    with jax.disable_jit(disable_jit):
        results = kernels.watch(lambda: got(*ARGUMENTS))
    assert_trees_close(results, jax.jit(want)(*ARGUMENTS))


@both_paths
@each("outside", [False, True])
def test_vmap_over_any_argument(kernels, reduction, outside):
    choices = [(0, 0, 0, 0), *(tuple(-1 if i == k else None for i in range(4)) for k in range(4))]

    def every_mapping(f):
        def one(axes, args):
            if outside:
                return jax.vmap(value_and_gradients(f), axes)(*args)
            return value_and_gradients(jax.vmap(f, axes))(*args)

        return lambda inputs: [*map(one, choices, inputs)]

    got, want = map(every_mapping, pair(reduction))
    inputs = [stacked(ARGUMENTS, axes) for axes in choices]
    assert_trees_close(kernels.run(got, inputs), jax.jit(want)(inputs))


@both_paths
@each("order", [1, -1])
def test_examples_within_an_ensemble_and_the_reverse(kernels, reduction, order):
    inner, outer = [(0, None, None, None), (None, 1, None, None)][::order]
    args = stacked(stacked(ARGUMENTS, inner), outer)
    got, want = (gradients(jax.vmap(jax.vmap(f, inner), outer)) for f in pair(reduction))
    assert_trees_close(kernels.run(got, *args), jax.jit(want)(*args))


def test_grad_of_vmap_keeps_one_gradient_of_the_kernel():
    def loss(kernel, x, labels):
        return jax.vmap(jaxnorm.linear_cross_entropy, (0, None, 0))(x, kernel, labels).mean()

    args = normal((6, 11)), normal((7, 5, 6)), np.zeros((7, 5), np.int32)
    assert "[7,6,11]" not in str(jax.make_jaxpr(jax.grad(loss))(*args))


@both_paths
def test_export_for_any_number_of_tokens(kernels, reduction):
    def step(x, kernel, labels):
        function = partial(jaxnorm.linear_cross_entropy, reduction=reduction, chunk_size=4)
        return value_and_gradients(lambda *a: (function(*a, labels),))(x, kernel)

    b, t = jax.export.symbolic_shape("b, t")
    types = ((b, t, 6), F32), ((6, 11), F32), ((b, t), np.int32)
    exported = jax.export.export(jax.jit(step), disabled_checks=jaxnorm.export_checks())(
        *(jax.ShapeDtypeStruct(*own) for own in types)
    )
    restored = jax.export.deserialize(exported.serialize())
    for shape in [(1, 3), (2, 4), (3, 5)]:
        args = normal((*shape, 6)), normal((6, 11)), np.ones(shape, np.int32)
        assert_trees_close(kernels.run(restored.call, *args), jax.jit(step)(*args), 1e-5)


@both_paths
def test_finite_results_raise_no_alarm(reduction):
    step = value_and_gradients(pair(reduction)[0])
    error, _ = jax.jit(checkify.checkify(step, checkify.float_checks))(*ARGUMENTS)
    assert error.get() is None
    with jax.debug_nans(True):
        assert np.isfinite(step(*ARGUMENTS)[0][0]).all()


def test_explain(kernels):
    def rows(transform, reduction):
        found = jaxnorm.explain(transform(pair(reduction)[0]), *ARGUMENTS)
        return [(row.op.removeprefix("linear_cross_entropy"), row.implementation) for row in found]

    assert rows(value_and_gradients, "none")[-1] == ("_backward", kernels.name)
    assert rows(gradients, "mean") == [("", kernels.name)]
    assert rows(FIRST_ORDER["jvp"], "none") == [("", kernels.name), ("_tangent", "xla")]
