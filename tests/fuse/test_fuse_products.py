"""Matrix products whose results a custom call reads."""

import jax
import jax.numpy as jnp
import pytest
from fusing import W, X, assert_close, check, native, normal, primitives, rms
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import AUTO, Program, make_mesh, put

JOINT, BIAS, KERNELS = normal(8, 24), normal(24), [normal(8, 8) for _ in range(3)]
NORMS = ["rms_norm: scale"] * 2

CUTS = {
    "split": lambda y: jnp.split(y, 3, -1),
    "slices": lambda y: (y[..., :8], y[..., 8:16], y[..., 16:]),
    "unstack": lambda y: jnp.unstack(y.reshape(2, 6, 3, 8), axis=2),
    "by_head": lambda y: jnp.split(y.reshape(2, 6, 2, 12), 3, -1),
    "strided": lambda y: [jax.lax.slice_in_dim(y, i, None, 3, 2) for i in range(3)],
}


def attend(q, k, v):
    scale = W[: q.shape[-1]].reshape(*[1] * (q.ndim - 1), -1)
    return jnp.sin(rms(q, scale)) * jnp.sin(rms(k, scale)) + v


def siblings(x, kernels):
    return attend(*(x @ kernel for kernel in kernels))


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("cut", CUTS)
def test_a_joint_projection_becomes_a_product_for_each_part(cpu, cut, has_bias):
    def fn(x, kernel, bias):
        return attend(*CUTS[cut](x @ kernel + bias[None, None] if has_bias else x @ kernel))

    check(cpu, fn, (X, JOINT, BIAS), NORMS)
    assert primitives(native(fn), X, JOINT, BIAS).count("dot_general") == 3


LEFT_JOINT = {
    "used whole too": lambda y: attend(*CUTS["split"](y)) + y.sum(),
    "cut by token": lambda y: attend(*jnp.split(y[..., :8], 3, 1)),
    "overlapping": lambda y: attend(y[..., :8], y[..., 4:12], y[..., 8:24].sum(-1, keepdims=True)),
    "no custom call": lambda y: sum(CUTS["split"](y)),
}


@pytest.mark.parametrize("name", LEFT_JOINT)
def test_other_projections_stay_joint(cpu, name):
    def fn(x, kernel):
        return LEFT_JOINT[name](x @ kernel)

    check(cpu, fn, (X, JOINT), None)
    assert primitives(native(fn), X, JOINT).count("dot_general") == 1


def test_siblings_are_kept_apart_under_every_transformation(cpu):
    check(cpu, siblings, (X, KERNELS), NORMS)
    assert jax.jit(native(siblings)).lower(X, KERNELS).as_text().count("optimization_barrier") > 0
    for transform in (
        lambda f: jax.hessian(lambda x: f(x, KERNELS).sum()),
        lambda f: lambda x: jax.vmap(f, (None, 0))(x, [jnp.stack([k, -k]) for k in KERNELS]),
        lambda f: jax.grad(jax.checkpoint(lambda x: f(x, KERNELS).sum())),
    ):
        assert_close(jax.jit(transform(native(siblings)))(X), jax.jit(transform(siblings))(X))


def test_siblings_share_one_gather_of_their_input(cpu):
    mesh = make_mesh(AUTO, shape=(2,))
    by_column = NamedSharding(mesh, P(None, None, "a"))

    def fn(x, kernels):
        return attend(*(jax.lax.with_sharding_constraint(x @ k, by_column) for k in kernels))

    args = put(X, mesh, None, "a"), [put(kernel, mesh, None, "a") for kernel in KERNELS]
    assert Program(native(fn), *args).bytes["all-gather"] == X.nbytes
