"""Every function under JAX's transformations, against its formula under the same ones."""

import itertools
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES, gradient_penalty, gradients, scalar, scanned, tangents, value_and_gradients
from harness import F32, F64, assert_trees_close, each, kernel_calls, normal

import jaxnorm

pytestmark = [pytest.mark.usefixtures("x64")]
every_case = each("case", CASES)


def linearized(f):
    def both(*args):
        results, push_forward = jax.linearize(f, *args)
        return results, push_forward(*map(jnp.cos, args))

    return both


def pulled_back_for_many(f):
    def many(*args):
        results, pull_back = jax.vjp(f, *args)
        return jax.vmap(pull_back)(jax.tree.map(lambda r: jnp.stack([r, jnp.cos(r)]), results))

    return many


def branched(f):
    return lambda *a: jax.lax.cond(a[0].sum() < 1e9, f, lambda *a: f(*map(jnp.negative, a)), *a)


FIRST_ORDER = {
    "value_and_grad": value_and_gradients,
    "jvp": tangents,
    "linearize": linearized,
    "vmap_of_vjp": pulled_back_for_many,
    "checkpoint": lambda f: gradients(jax.checkpoint(f)),
    "scan": lambda f: value_and_gradients(scanned(f)),
    "cond": lambda f: gradients(branched(f)),
}
HIGHER_ORDER = {
    "jacfwd": lambda f: lambda *a: jax.jacfwd(f, len(a) - 1)(*a),
    "penalty": gradient_penalty,
    "hessian": lambda f: lambda *a: jax.hessian(scalar(f), len(a) - 1)(*a),
    "jvp_of_grad": lambda f: tangents(gradients(f)),
    "grad_of_jvp": lambda f: gradients(lambda *a: tangents(f)(*a)[1]),
    "jvp_of_jvp": lambda f: tangents(tangents(f)),
}


@cache
def expected(case, transform):
    """Computed once for all back ends."""
    return jax.device_get(jax.jit(transform(case.textbook))(*case.arguments()))


@every_case
@each("name", FIRST_ORDER)
def test_first_order(backend, case, name):
    transform, args = FIRST_ORDER[name], case.arguments()
    got = backend.run(transform(backend.bind(case.ours)), *args)
    assert_trees_close(got, expected(case, transform))


@every_case
@each("name", HIGHER_ORDER)
def test_higher_order(case, name):
    transform, args = HIGHER_ORDER[name], case.arguments()
    got = jax.jit(transform(partial(case.ours, implementation="native")))(*args)
    assert_trees_close(got, jax.jit(transform(case.textbook))(*args))


@every_case
@each("disable_jit", [False, True])
def test_eager(kernels, case, disable_jit):
    args = case.arguments()
    with jax.disable_jit(disable_jit):
        got = kernels.watch(lambda: value_and_gradients(kernels.bind(case.ours))(*args))
    assert_trees_close(got, expected(case, value_and_gradients))


@every_case
def test_every_subset_of_arguments_and_results(kernels, case):
    args = case.arguments()
    count = len(jax.eval_shape(case.textbook, *args))

    def subsets(n):
        return [s for k in range(1, n + 1) for s in itertools.combinations(range(n), k)]

    def every_gradient(f):
        def through(results):
            return scalar(lambda *a: [f(*a)[i] for i in results])

        # Each subset of one side meets the whole of the other, and its smallest parts.
        pairs = [
            (wrt, results)
            for wrt, results in itertools.product(subsets(len(args)), subsets(count))
            if len(wrt) == len(args) or len(results) == count or len(wrt) == len(results) == 1
        ]
        return lambda *a: [jax.grad(through(results), wrt)(*a) for wrt, results in pairs]

    got = kernels.run(every_gradient(kernels.bind(case.ours)), *args)
    assert_trees_close(got, jax.jit(every_gradient(case.textbook))(*args))


def stacked(args, in_axes):
    return [
        a if axis is None else np.stack([a, np.cos(a), a / 2], axis)
        for a, axis in zip(args, in_axes, strict=True)
    ]


@every_case
@each("order", ["vmap_of_grad", "grad_of_vmap"])
def test_vmap_over_any_argument(kernels, case, order):
    args = case.arguments()
    choices = [(0,) * len(args)]
    choices += [tuple(-1 if i == k else None for i in range(len(args))) for k in range(len(args))]

    def every_mapping(f):
        def one(in_axes, args):
            if order == "vmap_of_grad":
                return jax.vmap(value_and_gradients(f), in_axes)(*args)
            return value_and_gradients(jax.vmap(f, in_axes))(*args)

        return lambda inputs: [*map(one, choices, inputs)]

    inputs = [stacked(args, in_axes) for in_axes in choices]
    got = kernels.run(every_mapping(kernels.bind(case.ours)), inputs)
    assert_trees_close(got, jax.jit(every_mapping(case.textbook))(inputs))


@every_case
def test_nested_vmap_adds_no_launch(kernels, case):
    count = len(case.layouts)
    inner, outer = (1, *[None] * (count - 1)), (*[None] * (count - 1), 0)
    args = stacked(stacked(case.arguments(), inner), outer)

    def nested(f):
        return jax.vmap(jax.vmap(f, inner), outer)

    ours = nested(kernels.bind(case.ours))
    assert len(kernel_calls(ours, *args)) == len(
        kernel_calls(kernels.bind(case.ours), *case.arguments())
    )
    assert "while" not in jax.jit(ours).lower(*args).as_text()
    got = kernels.run(value_and_gradients(ours), *args)
    assert_trees_close(got, jax.jit(value_and_gradients(nested(case.textbook)))(*args))


def test_shared_parameters_get_no_gradient_for_each_example(kernels):
    mapped = jax.vmap(kernels.bind(jaxnorm.layer_norm), (0, None))
    step = jax.grad(lambda scale, x: mapped(x, scale).sum())
    text = jax.jit(step).lower(normal(16), normal((7, 16))).as_text()
    backward = next(line for line in text.splitlines() if "backward_v1" in line)
    assert backward.split("->")[-1].startswith(" (tensor<1x16xf32>, ")


@each("channel_axis", [0, 1])
@pytest.mark.parametrize(
    "keywords", [{"axis_name": "i"}, {"stats": jaxnorm.Stats(np.zeros(5), np.ones(5))}]
)
def test_a_batch_that_vmap_joins_has_one_sum_for_each_channel(kernels, channel_axis, keywords):
    def norm(x, scale, channel_axis):
        return (kernels.bind(jaxnorm.batch_norm)(x, scale, channel_axis=channel_axis, **keywords),)

    def whole(x, scale):
        return jax.vmap(lambda x: norm(x, scale, channel_axis + 1), axis_name="i")(x[None])[0]

    mapped = jax.vmap(partial(norm, channel_axis=channel_axis), (0, None), axis_name="i")
    args = normal((7, 5, 5), F64), normal(5, F64, 1)
    text = jax.jit(gradients(mapped)).lower(*args).as_text()
    (sums,) = (line for line in text.splitlines() if "dscale" in line)
    assert "tensor<1x1x5x1x1xf64>" in sums.split("->")[-1]
    assert_trees_close(kernels.run(gradients(mapped), *args), jax.jit(gradients(whole))(*args))


def test_what_is_not_asked_for_is_not_computed(kernels):
    args, function = (normal((4, 8)), normal(8), normal(8)), kernels.bind(jaxnorm.layer_norm)

    def results(f):
        return [written for _, _, written in kernel_calls(f, *args)]

    assert results(function) == [{"y"}]
    assert results(lambda *a: function(*a, return_stats=True)[1].var) == [{"var"}]
    for index, name in enumerate(["dx", "dscale", "dbias"]):
        statistics = {"mean", "correction", "rstd"}
        assert results(jax.grad(lambda *a: function(*a).sum(), index)) == [statistics, {name}]
        assert results(lambda *a, i=index: jax.vjp(function, *a)[1](a[0])[i])[1] == {name}


@every_case
def test_a_cotangent_that_a_skip_path_needs_survives(kernels, case):
    def with_skip(f):
        def step(x, *rest):
            (y, *_), pull_back = jax.vjp(lambda x: f(x, *rest)[:1], x)
            cotangent = jnp.cos(y)
            return pull_back((cotangent,)), cotangent

        return step

    args = case.arguments()
    got = kernels.run(with_skip(kernels.bind(case.ours)), *args)
    assert_trees_close(got, jax.jit(with_skip(case.textbook))(*args))


@each("modes", ["".join(m) for n in (1, 2, 3) for m in itertools.product("fr", repeat=n)])
def test_known_derivatives_in_every_mix_of_modes(modes):
    def f(t):
        x = jnp.array([0.3, -1.2, 2, 0.5]) + t * jnp.array([1, 0.5, -2, 0.25])
        return jnp.array([1, -2, 3, 0.5]) @ jaxnorm.layer_norm(
            x, epsilon=0.1, implementation="native"
        )

    for mode in modes:
        f = jax.jacfwd(f) if mode == "f" else jax.grad(f)
    want = [0.10957, -2.64269, -12.15529][len(modes) - 1]
    assert float(jax.jit(f)(0.0)) == pytest.approx(want, abs=1e-5)


@every_case
def test_float32_stays_float32_with_x64_on_or_off(kernels, case):
    args, step = case.arguments(dtype=F32), value_and_gradients(kernels.bind(case.ours))
    with_x64 = kernels.run(step, *args)
    with jax.enable_x64(False):
        assert_trees_close(kernels.run(step, *args), with_x64, 1e-5)


@every_case
def test_export_with_symbolic_shapes(kernels, case):
    names = dict(zip("btw1", (*jax.export.symbolic_shape("b, t, 2 * w"), 1), strict=True))
    shapes = [jax.ShapeDtypeStruct([names[a] for a in layout], float) for layout in case.layouts]
    export = jax.export.export(
        jax.jit(kernels.bind(case.ours)),
        platforms=[kernels.name],
        disabled_checks=jaxnorm.export_checks(),
    )
    loaded = jax.export.deserialize(export(*shapes).serialize(vjp_order=1))
    for shape in [(1, 1, 6), (2, 700, 24), (2, 1, 140000)]:
        args = case.arguments(shape)
        got = kernels.run(value_and_gradients(loaded.call), *args)
        assert_trees_close(got, jax.jit(value_and_gradients(case.textbook))(*args), 1e-8)
