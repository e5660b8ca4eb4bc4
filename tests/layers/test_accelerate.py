"""`accelerate`: what it changes, and that it can be undone."""

import inspect

import jax
import jax.numpy as jnp
import pytest
from frameworks import FRAMEWORKS, default_promotion, drop, modules_of, native  # noqa: F401
from harness import assert_same_bits, assert_trees_close, each, normal
from layer_cases import ON_STOCK_CODE, USUAL

import jaxnorm
from jaxnorm import _accelerate

pytestmark = pytest.mark.usefixtures("native")


@pytest.fixture(autouse=True)
def _stock_layers_can_run():
    with default_promotion():
        yield


def ops(function, *args):
    return [row.op for row in jaxnorm.explain(function, *args)]


@each("case", USUAL)
def test_a_stock_layer_under_jit_moves_to_the_kernels_and_back(kernels, case):
    (stock, _), x = case.drivers(), case.input()
    variables = jax.jit(lambda x: stock.init(x, **case.call))(x)
    forward = jax.jit(lambda x: stock.apply(*variables, x, **case.call))
    before = jax.block_until_ready(forward(x))
    with jaxnorm.accelerate():
        assert_trees_close(kernels.watch(lambda: forward(x)), before, 1e-5)
        assert ops(forward, x)[-1] == case.op
    calls = kernels.library.calls()
    assert_same_bits(forward(x), before)
    assert kernels.library.calls() == calls


@each("case", {case.framework: case for case in reversed(ON_STOCK_CODE)}.values())
def test_the_fallback_still_reaches_the_frameworks_code(case):
    (stock, _), x = case.drivers(), case.input()

    def run(x):
        return stock.apply(*stock.init(x, **case.call), x, **case.call)[0]

    want = jax.jit(run)(x)
    with jaxnorm.accelerate():
        assert_trees_close(jax.jit(run)(x), want, 1e-6)
        assert case.op in jaxnorm.explain(run, x)[0].reason


@each("framework", FRAMEWORKS)
def test_dropout_changes_only_on_request_and_calls_nest(framework):
    (stock, _), x, key = modules_of(framework), normal((4, 8)), jax.random.key(0)
    forward = jax.jit(lambda x: drop(framework, stock, x, 0.5, key))
    before = forward(x)
    with jaxnorm.accelerate():
        assert_same_bits(forward(x), before)
        with jaxnorm.accelerate(dropout=True):
            assert_same_bits(forward(x), jaxnorm.dropout(x, rate=0.5, key=key))
            with jaxnorm.accelerate():
                assert ops(forward, x) == ["dropout"]
            assert ops(forward, x) == ["dropout"]
        assert_same_bits(forward(x), before)


@each("framework", FRAMEWORKS)
def test_every_attribute_is_restored_even_after_an_error(framework):
    _, ours = modules_of(framework)
    functions = [patch.function for patch in ours._PATCHES]
    signatures = [*map(inspect.signature, functions)]

    def snapshot():
        return [(f.__code__, f.__kwdefaults__, dict(vars(f))) for f in functions]

    before = snapshot()

    def fail_inside():
        with jaxnorm.accelerate(), jaxnorm.accelerate(dropout=True), jaxnorm.accelerate():
            assert all(new != old for new, old in zip(snapshot(), before, strict=True))
            assert [*map(inspect.signature, functions)] == signatures
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fail_inside()
    assert snapshot() == before


def test_a_plain_call_lasts_and_a_second_one_keeps_the_compiled_functions():
    (nn, _), x, traces = modules_of("linen"), normal((4, 8)), []

    @jax.jit
    def forward(x):
        traces.append(x)
        return nn.RMSNorm(use_scale=False).apply({}, x)

    first = jaxnorm.accelerate()
    try:
        forward(x)
        with jaxnorm.accelerate():
            forward(x)
        forward(x)
        assert len(traces) == 1
        assert ops(forward, x) == ["rms_norm"]
    finally:
        with first:
            pass
    assert not ops(forward, x)


def test_existing_layers_are_included_and_lifted_classes_are_undone():
    (nnx, _), (nn, _), x = modules_of("nnx"), modules_of("linen"), normal((4, 8))
    layer, forward = nnx.LayerNorm(8, rngs=nnx.Rngs(0)), nnx.jit(lambda layer, x: layer(x))
    forward(layer, x)
    with jaxnorm.accelerate():
        assert ops(forward, layer, x) == ["layer_norm"]
        lifted = nn.jit(nn.RMSNorm)(use_scale=False)
        assert ops(lifted.apply, {}, x) == ["rms_norm"]
    assert not ops(forward, layer, x)
    assert not ops(lifted.apply, {}, x)


@each("lift", ["remat", "jit", "vmap"])
def test_a_class_that_was_lifted_before_is_included(kernels, lift):
    (nn, _), x = modules_of("linen"), normal((4, 8))
    options = {"variable_axes": {"params": None}, "split_rngs": {"params": False}}
    layer = getattr(nn, lift)(nn.LayerNorm, **(options if lift == "vmap" else {}))()
    want, variables = jax.jit(layer.init_with_output)(jax.random.key(0), x)
    with jaxnorm.accelerate():
        assert_trees_close(kernels.run(layer.apply, variables, x), want, 1e-5)
    assert not ops(layer.apply, variables, x)


def test_methods_that_were_taken_before_are_included():
    (nnx, _), (eqx, _), x = modules_of("nnx"), modules_of("equinox"), normal((8,))
    layers = nnx.LayerNorm(8, rngs=nnx.Rngs(0)), eqx.LayerNorm(8)
    methods = [jax.checkpoint(layer.__call__) for layer in layers]
    with jaxnorm.accelerate():
        assert [ops(method, x) for method in methods] == [["layer_norm"]] * 2


def test_haikus_interceptors_see_the_stock_class():
    (hk, _), seen = modules_of("haiku"), []

    def interceptor(call, args, kwargs, context):
        seen.append((context.orig_class, context.method_name))
        return call(*args, **kwargs)

    model = hk.transform(lambda x: hk.RMSNorm(-1, create_scale=False)(x))
    with jaxnorm.accelerate(), hk.intercept_methods(interceptor):
        assert ops(model.apply, {}, None, normal((8,))) == ["rms_norm"]
    assert seen == [(hk.RMSNorm, "__init__"), (hk.RMSNorm, "__call__")]


def test_a_users_subclass_keeps_its_own_activation(kernels):
    (nn, _), x = modules_of("linen"), normal((4, 8))

    class Squared(nn.RMSNorm):
        activation: object = jnp.square

        def __call__(self, x):
            return self.activation(super().__call__(x))

    layer = Squared(use_scale=False)
    want = layer.apply({}, x)
    with jaxnorm.accelerate():
        assert_trees_close(kernels.watch(lambda: layer.apply({}, x)), want, 1e-5)


def test_a_broken_framework_is_left_out_with_a_warning(monkeypatch):
    (nn, _), x, working = modules_of("linen"), normal((4, 8)), _accelerate._switches_of

    def without_nnx(adapter):
        if adapter == "nnx":
            raise ImportError("too old for this JAX")
        return working(adapter)

    monkeypatch.setattr(_accelerate, "_switches_of", without_nnx)
    with pytest.warns(UserWarning, match="leaves out nnx.*too old"), jaxnorm.accelerate():
        assert ops(nn.RMSNorm(use_scale=False).apply, {}, x) == ["rms_norm"]
