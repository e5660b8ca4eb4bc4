"""The stock layers of Flax, Haiku and Equinox, with their state, and under `accelerate`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fusing import IMAGE, W, X, assert_close, labels_of, native, normal, primitives, sites

import jaxnorm

nn = pytest.importorskip("flax.linen", exc_type=ImportError)
KEY = jax.random.key(0)


def variables_of(module, *args):
    shapes = jax.eval_shape(module.init, {"params": KEY, "dropout": KEY}, *args)
    return jax.tree.map(lambda leaf: normal(*leaf.shape), shapes)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(x + nn.BatchNorm(False)(x))
        x = nn.silu(nn.GroupNorm(2)(x))
        x = x + nn.Dropout(0.25, deterministic=False)(nn.Dense(8)(x))
        return nn.LayerNorm()(x) + x, nn.RMSNorm()(jnp.sin(x))


def apply_net(variables, x):
    return Net().apply(variables, x, rngs={"dropout": KEY}, mutable="batch_stats")


def net_sites(branch):
    return [
        "batch_norm: scale, bias, shortcut, relu",
        "group_norm: scale, bias, silu",
        f"add_layer_norm: {branch}residual, scale, bias",
        "rms_norm: scale",
    ]


def test_linen(check):
    check(apply_net, (variables_of(Net(), IMAGE), IMAGE), net_sites(""))


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.LayerNorm(use_fast_variance=False), "layer_norm: scale, bias"),
        (nn.InstanceNorm(), "group_norm: scale, bias"),
        (nn.GroupNorm(4), "group_norm: scale, bias"),
    ],
    ids=["two_passes", "instance", "group"],
)
def test_linen_on_one_example(check, layer, expected):
    check(layer.apply, (variables_of(layer, IMAGE[:1]), IMAGE[:1]), None)
    assert sites(layer.apply, variables_of(layer, IMAGE), IMAGE) == [expected]


@pytest.mark.parametrize("dropout", [False, True])
def test_under_accelerate_neighbors_join_and_masks_stay(check, dropout):
    args = variables_of(Net(), IMAGE), IMAGE
    with jaxnorm.accelerate(dropout=dropout):
        check(apply_net, args, net_sites("x_bias, dropout, " * dropout))
        assert primitives(native(apply_net), *args).count("rsqrt") == 0


def test_under_accelerate_a_site_that_is_left_keeps_its_statistics(kernels):
    x = (X[..., :4] + 1e4).astype(np.float32)  # One pass loses all its digits. Four is too narrow.
    layer = nn.LayerNorm(use_scale=False, use_bias=False)
    with jaxnorm.accelerate():
        got = kernels.run(jaxnorm.fuse(lambda x: nn.relu(layer.apply({}, x))), x)
    x = x.astype(float) - x.astype(float).mean(-1, keepdims=True)
    np.testing.assert_allclose(got, np.maximum(x / x.std(-1, keepdims=True), 0), atol=1e-4)


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def nnx_net(nnx):
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.norm, self.drop = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x):
            return self.drop(nnx.relu(self.norm(x)))

        def loss(self, x):
            return jnp.sin(self(x)).sum()

    return Net(nnx.Rngs(0))


def test_nnx_state_is_mutated(kernels, nnx):
    def train(loss):
        net, step = nnx_net(nnx), nnx.jit(nnx.value_and_grad(loss))
        return [step(net, X) for _ in range(2)], nnx.state(net)

    def loss(net, x):
        return net.loss(x)

    want = train(loss)
    for fused in (
        native(loss),
        native(nnx.jit(loss)),
        lambda net, x: native(net.loss)(x),
        lambda net, x: jnp.sin(native(net)(x)).sum(),
    ):
        assert_close(kernels.watch(partial(train, fused)), want)


def test_nnx_objects_keep_their_identity_and_new_attributes(nnx):
    def fn(net, x):
        net.seen = nnx.Intermediate(net(x))
        net.eval()
        return net

    fused, plain = nnx_net(nnx), nnx_net(nnx)
    assert native(fn)(fused, X) is fused
    assert fused.drop.deterministic
    assert_close(nnx.state(fused), nnx.state(fn(plain, X)))


def test_nnx_state_is_returned_from_under_jax_grad(kernels, nnx):
    graphdef, params, rest = nnx.split(nnx_net(nnx), nnx.Param, ...)

    def loss(params, rest):
        net = nnx.merge(graphdef, params, rest, copy=True)
        return net.loss(X), (nnx.state(net, nnx.BatchStat), rest)

    def step(loss):
        return jax.jit(jax.grad(loss, has_aux=True))(params, rest)

    assert_close(kernels.watch(lambda: step(native(loss))), step(loss))


def test_a_new_nnx_object_shares_what_it_took_from_an_argument(nnx):
    net = nnx_net(nnx)
    assert native(lambda net: nnx.Sequential(net.norm))(net).layers[0] is net.norm


def test_an_nnx_object_of_an_outer_trace_is_only_read(kernels, nnx):
    layer = nnx.LayerNorm(8, rngs=nnx.Rngs(0))
    assert_close(kernels.watch(lambda: jax.jit(lambda x: native(layer)(x))(X)), layer(X))


def test_equinox(kernels):
    eqx = pytest.importorskip("equinox")
    layers = [
        eqx.nn.LayerNorm(8),
        eqx.nn.Lambda(jax.nn.silu),
        eqx.nn.RMSNorm(8),
        eqx.nn.Lambda(jnp.sin),
        eqx.nn.BatchNorm(8, "batch", mode="batch"),
    ]
    net, state = eqx.nn.make_with_state(eqx.nn.Sequential)(layers)

    def loss(net, state, x):
        y, state = jax.vmap(net, (0, None), (0, None), axis_name="batch")(x, state)
        return jnp.sin(y * W).sum(), state

    def step(loss):
        return eqx.filter_jit(eqx.filter_value_and_grad(loss, has_aux=True))(net, state, X[0])

    assert labels_of(jaxnorm.explain(native(loss), net, state, X[0])) == [
        "layer_norm: scale, bias, silu",
        "rms_norm: scale, bias",
        "batch_norm: scale, bias",
    ]
    assert_close(kernels.watch(lambda: step(native(loss))), step(loss))


def test_haiku(check):
    hk = pytest.importorskip("haiku")

    @hk.transform_with_state
    def net(x):
        x = jax.nn.relu(hk.BatchNorm(True, True, 0.9)(x, True))
        return hk.RMSNorm(-1)(hk.LayerNorm(-1, True, True)(hk.GroupNorm(2)(x)))

    def apply(params, x):
        y, new_state = net.apply(params, state, None, x)
        return y, new_state["batch_norm/~/var_ema"]["average"]

    params, state = jax.jit(net.init)(KEY, IMAGE)
    expected = [f"{op}_norm: scale, bias" for op in ("group", "layer")]
    check(apply, (params, IMAGE), ["batch_norm: scale, bias, relu", *expected, "rms_norm: scale"])
