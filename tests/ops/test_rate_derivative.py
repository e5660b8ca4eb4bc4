"""The derivative for a traced dropout rate: that of the scaling, with the mask held fixed."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import gradient_penalty, gradients, tangents
from harness import BF16, F32, F64, assert_trees_close, each, kernel_calls, normal, residuals
from jax.sharding import PartitionSpec as P
from meshes import both_kinds, make_mesh, put
from oracle_dropout import mask_of

import jaxnorm

KEY = np.uint32([3, 5])
X, RESIDUAL, GATE = normal((4, 10), F64), normal((4, 10), F64, 1), normal((1, 10), F64, 2)
RATE = np.float64(0.25)
MODES = {
    "training": {"key": KEY},
    "training_unscaled": {"key": KEY, "upscale": False},
    "inference": {"deterministic": True},
    "inference_scaled": {"deterministic": True, "upscale": False},
}


def ours(mode, rate, x, residual, gate, implementation):
    drop = {"rate": rate, "implementation": implementation, **MODES[mode]}
    return (
        jaxnorm.dropout(x, **drop),
        jaxnorm.dropout_add(x, residual, x_bias=gate, gate=gate, **drop),
        jaxnorm.bias_act_dropout(x, gate, **drop),
        *jaxnorm.add_layer_norm(x, residual, gate=gate, **drop),
        *jaxnorm.add_rms_norm(x, residual, **drop),
    )


def textbook(mode, rate, x, residual, gate):
    mask = mask_of(x.shape, RATE, KEY).astype(x.dtype)
    factor = {"training": mask / (1 - rate), "training_unscaled": mask, "inference": 1}.get(
        mode, 1 - rate
    )
    gated, total = residual + gate * factor * x, residual + factor * x
    return (
        factor * x,
        residual + gate * factor * (x + gate),
        factor * jax.nn.gelu(x + gate),
        jax.nn.standardize(gated),
        gated,
        total / jnp.sqrt((total**2).mean(-1, keepdims=True) + 1e-5),
        total,
    )


def compare(backend, mode, transform):
    args = RATE, X, RESIDUAL, GATE
    got = backend.run(transform(backend.bind(partial(ours, mode))), *args)
    assert_trees_close(got, jax.jit(transform(partial(textbook, mode)))(*args))


@each("mode", MODES)
def test_both_modes_of_differentiation(backend, x64, mode):
    compare(backend, mode, lambda f: lambda *a: (gradients(f)(*a), tangents(f)(*a)))


def alone_for_each_example(f):
    def one(rate, *arrays):
        return gradients(lambda rate: f(rate, *arrays))(rate)

    return lambda rate, x, *rest: jax.vmap(one, (None, 0, None, None))(
        rate, jnp.stack([x, -x]), *rest
    )


def mapped_rates(f):
    mapped = jax.vmap(f, (0, None, None, None))
    return lambda rate, *arrays: gradients(mapped)(jnp.stack([rate, rate]), *arrays)


@each("mode", ["training", "inference_scaled"])
@pytest.mark.parametrize("transform", [gradient_penalty, alone_for_each_example, mapped_rates])
def test_under_other_transformations(cpu, x64, mode, transform):
    # Second derivatives alone run no kernel.
    compare(cpu, mode, lambda f: lambda *a: (f(*a), transform(f)(*a)))


@each("dtype", [BF16, F32])
def test_the_ends_of_the_range(backend, dtype):
    def slopes(mode, rates):
        drop = partial(backend.bind(jaxnorm.dropout), jnp.full(8, 2, dtype), **MODES[mode])
        return jax.vmap(jax.grad(lambda rate: drop(rate=rate).astype(F32).sum()))(rates)

    rates = np.float32([0, 1, -0.5, 1.5, np.nan])
    assert backend.run(partial(slopes, "training"), rates).tolist() == [16, 0, 0, 0, 0]
    assert backend.run(partial(slopes, "inference_scaled"), rates).tolist() == [-16, -16, 0, 0, 0]


@both_kinds
def test_on_a_mesh(cpu, x64, kind):
    mesh = make_mesh(kind, shape=(2, 2))
    args = RATE, put(X, mesh, "a"), put(RESIDUAL, mesh, "a"), GATE
    with jax.set_mesh(mesh):
        got = jax.jit(gradients(cpu.bind(partial(ours, "training"))))(*args)
    assert_trees_close(got, gradients(partial(textbook, "training"))(RATE, X, RESIDUAL, GATE))


def test_shard_map_sums_over_its_shards(cpu):
    @jax.shard_map(
        mesh=make_mesh(jax.sharding.AxisType.Auto), in_specs=(P(), P("a")), out_specs=P("a")
    )
    def drop(rate, x):
        return cpu.bind(jaxnorm.dropout)(x, rate=rate, key=KEY)

    slope = jax.jit(jax.grad(lambda rate: drop(rate, jnp.ones(32)).sum()))(0.5)
    assert float(slope) == 2 * 4 * mask_of((16,), 0.5, KEY).sum()


def test_a_rate_that_is_not_differentiated_costs_nothing(kernels):
    drop, x = partial(kernels.bind(jaxnorm.dropout), key=KEY), normal((4, 10))
    (call,) = kernel_calls(jax.grad(lambda x, rate: drop(x, rate=rate).sum()), x, 0.5)
    assert call[1:] == ({"dtotal", "key", "rate", "numbering"}, {"dx"})
    assert (x.shape, "float32") not in residuals(partial(drop, rate=jnp.float32(0.5)), x)


def test_a_quantized_result_refuses_it():
    def scale(rate):
        x, int8 = normal((2, 4)), jaxnorm.Quantize("int8")
        return jaxnorm.add_rms_norm(x, x, rate=rate, key=KEY, quantize=int8)[0].scale.sum()

    with pytest.raises(TypeError, match="quantize= cannot be differentiated"):
        jax.grad(scale)(0.5)
