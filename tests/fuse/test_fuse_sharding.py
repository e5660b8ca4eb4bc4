"""`fuse` on meshes and over named axes."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from fusing import (
    CUBE,
    IMAGE,
    LABELS,
    MATRIX,
    PADDED,
    B,
    R,
    W,
    X,
    assert_close,
    check,
    mean,
    native,
    primitives,
    rms,
)
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm

DEVICES = jax.devices("cpu")[:2]
AUTO = jax.make_mesh((2,), ("i",), (AxisType.Auto,), devices=DEVICES)
EXPLICIT = jax.make_mesh((2,), ("i",), (AxisType.Explicit,), devices=DEVICES)
mapped = partial(jax.shard_map, mesh=AUTO, in_specs=(P("i"), P()), out_specs=P("i"))


def constrained(x):
    return lax.with_sharding_constraint(x, NamedSharding(AUTO, P("i")))


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_inside(cpu, check_vma):
    def block(x, w):
        return lax.scan(lambda c, _: (rms(c @ MATRIX + c, w), None), x, length=2)[0]

    check(cpu, mapped(block, check_vma=check_vma), (X, W), "add_rms_norm: residual, scale")


def test_shard_map_outside(cpu):
    check(cpu, mapped(native(rms)), (X, W), "rms_norm: scale", reference=mapped(rms))


def synchronized(x, w, stacked=True, join=lambda a: lax.pmean(a, "i")):
    means = [x.mean((0, 1, 2)), (x * x).mean((0, 1, 2))]
    m, squares = join(jnp.stack(means)) if stacked else map(join, means)
    v = squares - m * m
    return jax.nn.relu((x - m) * lax.rsqrt(v + 1e-3) * w) + jnp.cos(m + v)


def by_vmap(fn):
    return lambda x, w: jax.vmap(fn, (0, None), axis_name="i")(x[:, None], w)


@pytest.mark.parametrize("stacked", [True, False])
@pytest.mark.parametrize("over", [mapped, partial(mapped, check_vma=False), by_vmap])
def test_batch_norm_over_a_named_axis(cpu, over, stacked):
    fn = over(partial(synchronized, stacked=stacked))
    check(cpu, fn, (IMAGE, W), "batch_norm: scale, relu")


@pytest.mark.parametrize("over", [mapped, partial(mapped, check_vma=False), by_vmap])
def test_batch_norm_over_an_axis_that_is_named_around_fuse(cpu, over):
    fn, reference = over(native(synchronized)), over(synchronized)
    check(cpu, jax.jit(fn), (IMAGE, W), "batch_norm: scale, relu", reference=reference)


def test_a_sum_over_devices_is_no_mean(cpu):
    check(cpu, mapped(partial(synchronized, join=lambda a: lax.psum(a, "i") / 4)), (IMAGE, W), [])


def split_rms(x, r, w):
    return x * lax.rsqrt(lax.pmean(mean(x * x), "i") + 0.1) * w


def split_layer_norm(x, r, w):
    total = x + r
    centered = total - lax.psum(total.sum(-1, keepdims=True), "i") / 8
    return centered * lax.rsqrt(lax.pmean(mean(centered**2), "i") + 0.1) * w + total


def with_its_variance(x, r, w):
    var = lax.pmean(mean(x * x), "i")
    return x * lax.rsqrt(var + 0.1) + var


ROW = P(None, None, "i")
by_row = partial(jax.shard_map, mesh=AUTO, in_specs=(ROW, ROW, P("i")), out_specs=ROW)
SPLIT_NORMS = {
    "rms_norm: scale": split_rms,
    "add_layer_norm: residual, scale": split_layer_norm,
    "rms_norm": with_its_variance,
}


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("site", SPLIT_NORMS)
def test_a_row_split_among_devices(cpu, site, check_vma):
    fn = by_row(SPLIT_NORMS[site], check_vma=check_vma)
    check(cpu, fn, (X + 30, R, W), site)
    inside = by_row(native(SPLIT_NORMS[site]), check_vma=check_vma)
    check(cpu, jax.jit(inside), (X, R, W), site, reference=fn)
    for transform in (jax.jacfwd, jax.hessian):
        got, want = (transform(lambda w, f=f: jnp.sin(f(X, R, w)).sum()) for f in (native(fn), fn))
        assert_close(jax.jit(got)(W), jax.jit(want)(W))


def test_a_row_split_by_a_vmap_is_listed(cpu):
    def over(fn):
        return jax.vmap(fn, (0, 0, None), axis_name="i")

    reason = "only batch_norm takes statistics over the axis of a vmap"
    check(cpu, jax.jit(over(native(split_rms))), (X, R, W), None, reference=over(split_rms))
    assert [row.reason for row in jaxnorm.explain(over(native(split_rms)), X, R, W)] == [reason]


def split_loss(spelling, logits, labels):
    """As in Megatron, and in T5X and MaxText."""
    own = labels - 4 * lax.axis_index("i")
    if spelling == "stopped_first":
        z = logits - lax.pmax(lax.stop_gradient(logits).max(-1, keepdims=True), "i")
    else:
        z = logits - lax.pmax(lax.stop_gradient(logits.max(-1)), "i")[..., None]
    log_sum = jnp.log(lax.psum(jnp.exp(z).sum(-1), "i"))
    if spelling == "gather":
        picked = jnp.take_along_axis(z, jnp.clip(own, 0, 3)[..., None], -1)[..., 0]
        return log_sum - lax.psum(jnp.where((own >= 0) & (own < 4), picked, 0), "i")
    if spelling == "log_probabilities":
        return -lax.psum((jax.nn.one_hot(own, 4) * (z - log_sum[..., None])).sum(-1), "i")
    hot = jnp.arange(4) + 4 * lax.axis_index("i") == labels[..., None]
    hot = hot if spelling == "shifted_classes" else jax.nn.one_hot(own, 4, dtype=bool)
    return log_sum + 0.1 * log_sum**2 - lax.psum(jnp.where(hot, z, 0).sum(-1), "i")


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(
    "spelling", ["one_hot", "shifted_classes", "stopped_first", "gather", "log_probabilities"]
)
def test_classes_split_among_devices(cpu, spelling, check_vma):
    specs = {"in_specs": (ROW, P()), "out_specs": P(), "check_vma": check_vma}
    fn = jax.shard_map(partial(split_loss, spelling), mesh=AUTO, **specs)
    check(cpu, lambda x: fn(x + 1000, PADDED), (X,), "cross_entropy")
    assert "reduce_max" not in primitives(native(fn), X, PADDED)


def test_a_device_whose_classes_are_all_masked(cpu):
    fn = jax.shard_map(partial(split_loss, "gather"), mesh=AUTO, in_specs=(ROW, P()), out_specs=P())
    check(
        cpu,
        lambda x: fn(jnp.where(jnp.arange(8) < 4, x, -jnp.inf), LABELS % 4),
        (X,),
        "cross_entropy",
    )


CONSTRAINED = {
    "total": (lambda x, r, w: rms(constrained(x + r), w), "add_rms_norm: residual, scale"),
    "steps": (lambda x, r, w: constrained(rms(x)) * w, "rms_norm: scale"),
    "logits": (lambda x, r, w: jax.nn.softmax(constrained(x * 2) + w), "softmax: scale, bias"),
    "loss": (
        lambda x, r, w: (jax.nn.one_hot(LABELS, 8) * constrained(jax.nn.log_softmax(x))).sum(),
        "cross_entropy",
    ),
}


@pytest.mark.parametrize("name", CONSTRAINED)
def test_a_constraint_between_the_steps_stays(cpu, name):
    fn, expected = CONSTRAINED[name]
    check(cpu, fn, (X, R, W), expected)
    assert primitives(native(fn), X, R, W).count("sharding_constraint") == 1
    got, want = (jax.jit(f).lower(X, R, W).compile().output_shardings for f in (native(fn), fn))
    assert got.is_equivalent_to(want, 0 if name == "loss" else 3)


def test_an_explicit_mesh(cpu):
    def fn(x, image, cube, labels, w, b):
        logits = jax.nn.log_softmax(rms(x + jnp.sin(x), w))
        m, v = image.mean((0, 1, 2)), image.var((0, 1, 2))
        weights = jax.nn.softmax(jnp.where(jnp.tri(8, dtype=bool), cube, -1e30))
        return (jax.nn.one_hot(labels, 8) * logits).sum(-1), weights, (image - m) * lax.rsqrt(v) + b

    with jax.set_mesh(EXPLICIT):
        args = *jax.device_put((X, IMAGE, CUBE, LABELS), P("i")), W, B
        expected = [
            "add_rms_norm: residual, scale",
            "softmax: causal",
            "cross_entropy",
            "batch_norm: bias",
        ]
        check(cpu, fn, args, expected)
        assert jax.make_jaxpr(native(fn))(*args).out_avals == jax.make_jaxpr(fn)(*args).out_avals


@pytest.mark.parametrize("spec", [P("i"), P(None, None, "i")], ids=["batch", "row"])
def test_the_neighbors_on_an_explicit_mesh(cpu, spec):
    def fn(x, w):
        a, b = jnp.split(rms(jax.reshard(x, P("i")), w), 2, -1)
        rotated = jnp.concatenate([a * W[:4] - b * B[:4], b * W[:4] + a * B[:4]], -1)
        total = x + rms(jnp.sin(x), w)
        return jax.nn.glu(rotated), rms(total, w), rms(jnp.cos(x), w) * jax.nn.silu(jnp.sin(x))

    with jax.set_mesh(EXPLICIT):
        args = jax.device_put(X, spec), W
        found = {label.split(":")[0] for label in check(cpu, fn, args, None)}
        assert found >= {"rms_norm_rope", "gated_activation", "sandwich_rms_norm", "gated_rms_norm"}
        assert jax.make_jaxpr(native(fn))(*args).out_avals == jax.make_jaxpr(fn)(*args).out_avals


@pytest.mark.usefixtures("cpu")
def test_the_program_stays_where_a_mesh_leaves_no_kernel():
    if "jax_use_shardy_partitioner" not in jax.config.values:
        pytest.skip("this JAX has only Shardy")
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        with jax.set_mesh(AUTO):
            x = jax.device_put(jnp.ones((64, 128)), P("i"))
            (row,) = jaxnorm.explain(jaxnorm.fuse(rms), x)
            assert "rsqrt" in primitives(jaxnorm.fuse(rms), x)
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
    assert row.reason == "the Shardy partitioner is turned off"


def test_bodies_on_an_explicit_mesh(cpu):
    @partial(jax.jit, out_shardings=NamedSharding(EXPLICIT, P()))
    def fn(x, w):
        step = jax.checkpoint(lambda c, _: (rms(c @ MATRIX + c, w), None))
        return lax.scan(step, x, length=2)[0]

    x = jax.device_put(X, NamedSharding(EXPLICIT, P("i")))
    with jax.set_mesh(EXPLICIT):
        check(cpu, fn, (x, W), "add_rms_norm: residual, scale")
    got, want = cpu.watch(lambda: native(fn)(x, W)), fn(x, W)
    assert got.sharding == want.sharding
    assert_close(got, want)
