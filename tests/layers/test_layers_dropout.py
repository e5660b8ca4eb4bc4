"""Each framework's dropout: the stock arguments, keys and errors, with jaxnorm's mask."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from frameworks import FRAMEWORKS, default_promotion, drop, modules_of, native  # noqa: F401
from harness import BF16, F32, assert_same_bits, each, normal

import jaxnorm

pytestmark = pytest.mark.usefixtures("native")
SHAPE = (4, 6, 16)


@each("dtype", [F32, BF16])
@each(
    ("framework", "dims"),
    [*((name, ()) for name in FRAMEWORKS), *((name, (1, -2, 0)) for name in FRAMEWORKS[:3])],
)
def test_values_and_gradients_follow_the_mask(kernels, framework, dims, dtype):
    (stock, ours), x, key = modules_of(framework), normal(SHAPE, dtype), jax.random.key(1)

    def both_ways(module, x):
        y, pullback = jax.vjp(
            lambda x: drop(framework, module, x, 0.75, key, broadcast_dims=dims), x
        )
        return y, *pullback(x)

    kept = jaxnorm.dropout_mask(SHAPE, rate=0.75, key=key, broadcast_dims=(0, 1) if dims else ())
    want = np.where(kept, x.astype(F32) * 4, 0).astype(dtype)
    assert_same_bits(kernels.run(lambda x: both_ways(ours, x), x), (want, want))
    with default_promotion():
        assert jax.eval_shape(lambda x: both_ways(stock, x), x)[0].dtype == dtype


@each("framework", FRAMEWORKS)
def test_a_traced_rate(kernels, framework):
    (_, ours), x, key = modules_of(framework), normal(SHAPE), jax.random.key(1)
    got = kernels.run(lambda rate: drop(framework, ours, x, rate, key), 0.5)
    assert_same_bits(got, jaxnorm.dropout(x, rate=0.5, key=key))


def outcome(thunk):
    try:
        return np.asarray(thunk()).tolist()
    except Exception as error:
        return type(error), str(error)


@each("framework", FRAMEWORKS)
@each(("rate", "has_key"), [(0.0, False), (1.0, True), (1.5, True), (0.5, False)])
def test_trivial_and_invalid_calls_end_as_the_stock_ones_do(framework, rate, has_key):
    x, key = jnp.arange(8.0), jax.random.key(0) if has_key else None
    with default_promotion():
        want, got = (
            outcome(lambda m=m: drop(framework, m, x, rate, key)) for m in modules_of(framework)
        )
    assert got == want


@each("framework", FRAMEWORKS)
def test_complex_input_runs_the_frameworks_code(framework):
    (stock, ours), x, key = (
        modules_of(framework),
        jnp.arange(8, dtype=jnp.complex64),
        jax.random.key(0),
    )
    with default_promotion():
        assert_same_bits(*(drop(framework, module, x, 0.5, key) for module in (ours, stock)))
        (row,) = jaxnorm.explain(lambda x: drop(framework, ours, x, 0.5, key), x)
    assert (row.op, row.implementation) == ("dropout", "xla")
    assert "complex64" in row.reason


def test_linen_takes_the_key_that_the_stock_layer_would(kernels):
    (nn, ours), x = modules_of("linen"), normal(SHAPE)
    layer, rngs = ours.Dropout(0.5, rng_collection="noise"), {"noise": jax.random.key(3)}
    key = nn.Dropout(0.5).apply({}, rngs=rngs, method=lambda layer: layer.make_rng("noise"))
    got = kernels.run(lambda x: layer.apply({}, x, deterministic=False, rngs=rngs), x)
    assert_same_bits(got, jaxnorm.dropout(x, rate=0.5, key=key))
    assert layer.apply({}, x, deterministic=True) is x
    with pytest.raises(ValueError, match="deterministic"):
        layer.apply({}, x)


def test_nnx_advances_its_streams_as_the_stock_layer_does(kernels):
    (nnx, ours), x = modules_of("nnx"), jnp.asarray(normal(SHAPE))
    stock, layer = (module.Dropout(0.5, rngs=nnx.Rngs(dropout=3)) for module in (nnx, ours))
    for _ in range(2):
        want = jaxnorm.dropout(x, rate=0.5, key=stock.rngs())
        assert_same_bits(kernels.watch(lambda: layer(x)), want)
    assert layer.rngs.count[...] == stock.rngs.count[...] == 2
    want = jaxnorm.dropout(x, rate=0.5, key=nnx.Rngs(dropout=4).dropout())
    assert_same_bits(kernels.watch(lambda: layer(x, rngs=nnx.Rngs(dropout=4))), want)
    layer.eval()
    assert layer(x) is x


def test_equinox_has_an_inference_mode_and_a_mask_for_each_example(kernels):
    (_, ours), x = modules_of("equinox"), normal(SHAPE)
    import equinox as eqx

    layer, keys = ours.Dropout(0.5), jax.random.split(jax.random.key(0), len(x))
    batched = jax.vmap(lambda x, key: layer(x, key=key))
    want = np.stack([jaxnorm.dropout(a, rate=0.5, key=key) for a, key in zip(x, keys, strict=True)])
    assert_same_bits(kernels.run(batched, x, keys), want)
    assert [row.shape for row in jaxnorm.explain(batched, x, keys)] == [SHAPE]
    assert eqx.nn.inference_mode(layer)(x) is x
    with pytest.warns(UserWarning, match="deprecated"):
        assert layer(x, deterministic=True) is x
