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


def test_a_row_split_among_devices_is_listed(cpu):
    def fn(x, w):
        return x * lax.rsqrt(lax.pmean(mean(x * x), "i") + 0.1) * w

    reason = "only batch_norm takes statistics over a named axis"
    check(cpu, mapped(fn), (X, W), f"rms_norm [{reason}]")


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
    def choice(fn, *args):
        (row,) = jaxnorm.explain(jaxnorm.fuse(fn), *args)
        return row.reason, "rsqrt" in primitives(jaxnorm.fuse(fn), *args)

    wide = jnp.ones((64, 128))
    with jax.set_mesh(EXPLICIT):
        x = jax.device_put(wide, P(None, "i"))
        assert choice(rms, x) == ("the normalised axis is sharded", True)
    mesh = jax.make_mesh((2, 2), ("i", "j"), (AxisType.Auto,) * 2, devices=jax.devices("cpu")[:4])
    partly = mapped(rms, mesh=mesh, axis_names={"i"})
    assert choice(partly, wide, wide[0]) == ("the mesh mixes kinds of axes", True)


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
