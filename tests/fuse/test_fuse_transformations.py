"""`fuse` around and inside JAX's transformations, and what must survive it."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from fusing import (
    F32,
    IMAGE,
    LABELS,
    MASK,
    MATRIX,
    B,
    R,
    W,
    X,
    assert_close,
    ln,
    mean,
    native,
    primitives,
    quickly,
    rms,
    sites,
    var,
    with_gradients,
)
from jax import lax
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals

import jaxnorm

RMS = "rms_norm: scale"
saving = partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names("kept"))


def block(x, w):
    return checkpoint_name(rms(x @ MATRIX, w), "kept") @ MATRIX


def scanned(fn):
    return lambda x, w: lax.scan(lambda c, _: (fn(c, w), c), x, length=2)[0]


@jax.custom_vjp
def own_vjp(x):
    return rms(x)


@jax.custom_jvp
def relu(x):  # Only a namesake of JAX's.
    return jnp.maximum(x, 0)


own_vjp.defvjp(lambda x: (rms(x), None), lambda _, g: (3 * g,))
relu.defjvp(lambda x, t: (relu(*x), t[0]))
guided = jax.custom_jvp(jax.nn.relu)
guided.defjvps(lambda t, y, x: 2 * t)
straight = jax.custom_jvp(jax.nn.softmax, nondiff_argnums=(1, 2))
straight.defjvp(lambda axis, where, x, t: (straight(*x), t[0]))
around_ours = jax.custom_jvp(lambda x: jaxnorm.rms_norm(x, implementation="native"))
around_ours.defjvp(lambda x, t: (around_ours(*x), 3 * t[0]))

INSIDE = {
    "jit": (jax.jit(block), RMS),
    "scan": (scanned(block), RMS),
    "checkpoint": (saving(block), RMS),
    "cond": (lambda x, w: lax.cond(w[0] > -9, block, lambda x, w: x, x, w), RMS),
    "all": (jax.jit(scanned(saving(jax.jit(block)))), RMS),
    "custom_vjp": (lambda x, w: rms(own_vjp(x), w), RMS),
    "own_relu": (lambda x, w: relu(rms(x, w)), RMS),
    "own_rule_for_relu": (lambda x, w: guided(rms(x, w)), RMS),
    "own_rule_for_softmax": (lambda x, w: straight(rms(x, w)), RMS),
    "own_rule_for_a_kernel": (lambda x, w: around_ours(x + x * x) * w, "rms_norm"),
}
OUTSIDE = {
    "vmap": lambda fn: jax.vmap(fn, (0, None)),
    "checkpoint": saving,
    "scan": scanned,
    "jvp": lambda fn: lambda x, w: (fn(x, w), jax.jvp(fn, (x, w), (x, w))),
}


@pytest.mark.parametrize("name", INSIDE)
def test_inside(check, name):
    fn, expected = INSIDE[name]
    check(fn, (X, W), expected, floor=1.0)


@pytest.mark.parametrize("name", OUTSIDE)
def test_outside(kernels, name):
    pair = [OUTSIDE[name](fn) for fn in (native(block), block)]
    program = quickly(lambda: [with_gradients(fn, X, W) for fn in pair])
    assert_close(*kernels.watch(program), floor=1.0)


def test_while(kernels):
    def fn(x, w):
        return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, rms(c[1], w)), (0, x))

    assert_close(kernels.watch(lambda: jax.jit(native(fn))(X, W)), jax.jit(fn)(X, W))


def test_without_jit(kernels):
    got = kernels.watch(lambda: with_gradients(native(block), X, W))
    assert_close(got, quickly(partial(with_gradients, block))(X, W))


def test_a_program_without_sites_is_unchanged():
    def fn(x):
        return lax.scan(lambda c, r: (jnp.where(c > 0, c @ r.T @ r, 0), c), jnp.sin(x[0]), x)

    assert str(jax.make_jaxpr(native(fn))(X)) == str(jax.make_jaxpr(fn)(X))


def test_an_inner_jit_is_rewritten_once():
    inner = jax.jit(block)
    first, second = (jax.make_jaxpr(native(inner))(X, W).eqns[0] for _ in range(2))
    assert first.params["jaxpr"] is second.params["jaxpr"]


def named(x):
    return checkpoint_name(x, "kept")


NAMED = {
    "result": (block, RMS),
    "input": (lambda x, w: rms(named(x @ MATRIX).astype(F32), w), RMS),
    "total": (lambda x, w: rms(named(x @ MATRIX + x), w), RMS),
    "branch": (lambda x, w: rms(named(x @ MATRIX + w) + x, w), "add_rms_norm: residual, scale"),
    "logits": (lambda x, w: jax.nn.softmax(named(x @ MATRIX + w)), "softmax"),
    "before_gelu": (lambda x, w: jax.nn.gelu(named(x @ MATRIX + w)), []),
}


@pytest.mark.parametrize("name", NAMED)
def test_a_checkpoint_saves_and_repeats_what_it_did(check, name, capsys):
    fn, expected = NAMED[name]
    check(saving(fn), (X, W), expected, floor=1.0)

    def saved_and_products(fn):
        print_saved_residuals(fn, X, W)
        lines = capsys.readouterr().out.splitlines()
        products = primitives(jax.grad(lambda x: jnp.sin(fn(x, W)).sum()), X).count("dot_general")
        return sum("argument" not in line and "constant" not in line for line in lines), products

    assert saved_and_products(native(saving(fn))) == saved_and_products(saving(fn))


def test_names_between_the_steps(check):
    def fn(x, w):
        m = checkpoint_name(mean(x), "mean")
        y = (x - m) * checkpoint_name(lax.rsqrt(checkpoint_name(var(x), "var") + 0.1), "rstd")
        return named(y) * w

    check(saving(fn), (X, W), "layer_norm: scale")
    assert "name=kept" in str(jax.make_jaxpr(native(fn))(X, W))


def test_effects_keep_their_order(kernels):
    seen = []

    def fn(x, w):
        m = mean(x)
        jax.debug.callback(lambda _: seen.append(1), m, ordered=True)
        cell = jax.new_ref(w)
        cell[...] += m.sum()
        jax.debug.callback(lambda: seen.append(2), ordered=True)
        return (x - m) * lax.rsqrt(var(x) + 0.1) * cell[...]

    assert_close(kernels.watch(lambda: jax.jit(native(fn))(X, W)), jax.jit(fn)(X, W))
    jax.effects_barrier()
    assert seen == [1, 2, 1, 2]


def test_name_scopes_stay():
    def fn(x):
        return jax.named_call(jnp.sin, name="after")(jax.named_call(rms, name="mine")(x))

    eqns = jax.make_jaxpr(jax.named_call(native(fn), name="outer"))(X).eqns
    assert {str(eqn.source_info.name_stack) for eqn in eqns} == {"outer/mine", "outer/after"}


def symbolic_model(x, r, mask, labels, w):
    b, t, _ = x.shape
    h = ln((x + r).reshape(b * t, 8)).reshape(x.shape) * w
    weights = jax.nn.softmax(jnp.where(mask[..., :1] | (jnp.arange(t) > 8), h @ h.mT, -1e9))
    logits = jax.nn.log_softmax(weights @ h)
    return (jax.nn.one_hot(labels, 8) * logits).sum(), x * lax.rsqrt((x * x).sum(1)[:, None])


def test_symbolic_shapes(kernels):
    args = X, R, MASK, LABELS, W
    specs = jax.export.symbolic_args_specs(args, ["b, t, _"] * 3 + ["b, t", "_"])
    export = jax.export.export(
        jax.jit(native(symbolic_model)), disabled_checks=jaxnorm.export_checks()
    )
    exported = export(*specs)
    for kernel in ("add_layer_norm", "softmax", "cross_entropy"):
        assert f"jaxnorm_{kernel}_forward" in exported.mlir_module()
    assert_close(kernels.watch(lambda: exported.call(*args)), jax.jit(symbolic_model)(*args))


def test_empty_arrays():
    assert jax.eval_shape(native(rms), IMAGE[:0], W).shape == (0, 4, 4, 8)


def test_a_weak_type_stays():
    def fn(x):
        x = lax.broadcast(x, (8,))
        return x * lax.rsqrt(lax.reduce_sum(x * x, (0,)))

    assert jax.eval_shape(fn, 2.0).weak_type
    assert jax.eval_shape(native(fn), 2.0).weak_type


def test_static_arguments_and_results():
    def fn(x, mode, *, then):
        return then(rms(x)) if mode == "train" else x, mode, jnp.float32(2)

    y, mode, two = native(fn)(X, "train", then=jnp.sin)
    assert (mode, isinstance(two, jax.Array)) == ("train", True)
    assert_close(y, jnp.sin(rms(X)))


def test_a_decorator_keeps_the_name_and_binds_as_a_method():
    class Layer:
        @native
        def apply(self, x):
            return rms(x, B)

    assert Layer.apply.__name__ == "apply"
    assert [row.op for row in jaxnorm.explain(Layer().apply, X)] == ["rms_norm"]


def test_around_grad_it_says_where_it_belongs():
    step = jax.jit(jax.grad(lambda x: block(x, W).sum()))
    with pytest.warns(UserWarning, match=r"write jax.grad\(jaxnorm.fuse") as caught:
        assert sites(step, X) == []
    assert "_fuse" + "/" not in caught[0].filename


@pytest.mark.parametrize(
    ("fn", "keywords", "error"),
    [(3, {}, "fn must be a function"), (rms, {"implementation": "fast"}, "implementation must be")],
)
def test_bad_arguments(fn, keywords, error):
    with pytest.raises((TypeError, ValueError), match=error):
        jaxnorm.fuse(fn, **keywords)
