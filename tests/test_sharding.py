"""Every function on a mesh of host devices: its values, and what the devices exchange."""

import collections
import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES, gradient_penalty, scanned, tangents, value_and_gradients
from harness import assert_trees_close, each, normal
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm

pytestmark = [pytest.mark.usefixtures("x64", "cpu")]
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
SHAPE = (8, 12, 16)
every_case = each("case", CASES)
both_kinds = each("kind", [AUTO, EXPLICIT])


def make_mesh(*kinds, shape=(2, 4)):
    devices = jax.devices("cpu")[: math.prod(shape)]
    return jax.make_mesh(shape, ("a", "b"), axis_types=(kinds * 2)[:2], devices=devices)


def specs(case, **split):
    """`split` gives the mesh axes of b(atch), t(ime) and w(idth)."""
    return tuple(P(*map(split.get, layout)) for layout in case.layouts)


def place(case, mesh, shape=SHAPE, **split):
    shardings = (NamedSharding(mesh, spec) for spec in specs(case, **split))
    return tuple(map(jax.device_put, case.arguments(shape), shardings))


def collectives(function, *args):
    """For each kind of collective in the compiled program, how many values it moves."""
    text, moved = jax.jit(function).lower(*args).compile().as_text(), collections.Counter()
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    for types, kind in re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", text):
        for dims in re.findall(r"\[([\d,]*)\]", types):
            moved[kind] += math.prod(map(int, filter(None, dims.split(","))))
    return moved


def reaches_kernels(case, split):
    """Of the operations whose statistics are split, those built on moments keep their kernels."""
    return not set(split) & set(case.reduced) or case.name in ("batch_norm", "var_mean", "std")


def check(cpu, case, args, wrap=lambda f: f, on_kernels=True):
    ours = value_and_gradients(wrap(cpu.bind(case.ours) if on_kernels else case.ours))
    got = cpu.run(ours, *args) if on_kernels else jax.jit(ours)(*args)
    with jax.set_mesh(None):
        want = jax.jit(value_and_gradients(case.textbook))(*jax.device_get(args))
    assert_trees_close(got, want)
    return collectives(ours, *args)


@every_case
@both_kinds
@each("split", [{"b": "a"}, {"b": "b", "t": "a"}, {"b": ("a", "b")}, {"t": "b"}])
def test_sharded_leading_axes_exchange_no_more_than_plain_jax(cpu, case, kind, split):
    args = place(case, make_mesh(kind), **split)
    moved = check(cpu, case, args, on_kernels=reaches_kernels(case, split))
    plain = collectives(value_and_gradients(partial(case.ours, implementation="xla")), *args)
    assert set(moved) <= {"all-reduce"}
    assert moved.total() <= plain.total()


@every_case
@both_kinds
def test_a_sharded_last_axis_exchanges_only_statistics(cpu, case, kind):
    split = {"b": "b", "w": "a"}
    args = place(case, make_mesh(kind), (16, 64, 256), **split)
    moved = check(cpu, case, args, on_kernels=reaches_kernels(case, split))
    assert set(moved) <= {"all-reduce"}
    assert moved.total() < args[0].size / 8 / 4


@both_kinds
def test_explain_knows_of_a_sharded_normalised_axis(kind):
    x = jax.device_put(normal(SHAPE), NamedSharding(make_mesh(kind), P("a", None, "b")))
    (row,) = jaxnorm.explain(jaxnorm.rms_norm, x)
    assert (row.implementation, row.reason) == ("xla", "the normalised axis is sharded")


@every_case
@both_kinds
def test_other_transformations_under_set_mesh(cpu, case, kind):
    transforms = [gradient_penalty, tangents, lambda f: value_and_gradients(scanned(f))]
    wants = [jax.jit(transform(case.textbook))(*case.arguments(SHAPE)) for transform in transforms]
    with jax.set_mesh(mesh := make_mesh(kind)):
        args = place(case, mesh, b="a", t="b")
        for transform, want in zip(transforms, wants, strict=True):
            assert_trees_close(jax.jit(transform(cpu.bind(case.ours)))(*args), want, 1e-8)


@every_case
@both_kinds
def test_operands_that_arrive_sharded_differently(cpu, case, kind):
    mesh = make_mesh(kind)
    x, *_ = place(case, mesh, b=("a", "b"))
    _, *rest = place(case, mesh, w="b")
    check(cpu, case, (x, *rest))


@every_case
@each("split, shape", [({"b": "a", "t": "b"}, (3, 7, 16)), ({"b": "a", "w": "b"}, (3, 4, 14))])
def test_uneven_shards(case, split, shape):
    mesh = make_mesh(AUTO)

    def totals(f, *args):  # Uneven shards exist only inside a program.
        shardings = [NamedSharding(mesh, spec) for spec in specs(case, **split)]
        results = value_and_gradients(f)(*lax.with_sharding_constraint([*args], shardings))
        return [jnp.sin(result).sum() for result in jax.tree.leaves(results)]

    args = place(case, mesh, shape)
    ours = partial(totals, partial(case.ours, implementation="native"))
    assert_trees_close(jax.jit(ours)(*args), jax.jit(partial(totals, case.textbook))(*args))
    assert "all-gather" not in collectives(ours, *args)


@every_case
def test_six_devices(cpu, case):
    args = place(case, make_mesh(AUTO, shape=(3, 2)), b="b", t="a")
    check(cpu, case, args, on_kernels=reaches_kernels(case, "bt"))


@every_case
@each("check_vma", [True, False])
@each("inner", ["directly", "scanned"])
def test_shard_map(cpu, case, check_vma, inner):
    mesh, wrap = make_mesh(AUTO), scanned if inner == "scanned" else lambda f: f
    in_specs = specs(case, b=("a", "b"))
    mapped = jax.shard_map(
        mesh=mesh, in_specs=in_specs, out_specs=P(("a", "b")), check_vma=check_vma
    )
    args = place(case, mesh, b=("a", "b"))
    for transform in (value_and_gradients, gradient_penalty):
        got = jax.jit(transform(mapped(wrap(cpu.bind(case.ours)))))(*args)
        assert_trees_close(got, jax.jit(transform(mapped(wrap(case.textbook))))(*args), 1e-8)


@every_case
def test_pmap(cpu, case):
    def step(f):
        in_axes = (0, *[None] * (len(case.layouts) - 1))
        return jax.pmap(value_and_gradients(f), in_axes=in_axes, devices=jax.devices("cpu"))

    x, *rest = case.arguments()
    args = (np.stack([x * k for k in range(1, 9)]), *rest)
    got = cpu.watch(lambda: step(cpu.bind(case.ours))(*args))
    assert_trees_close(got, step(case.textbook)(*args))


def test_where_no_kernel_can_be_reached(cpu):
    case = CASES[0]
    with jax.set_mesh(mesh := make_mesh(AUTO, EXPLICIT)):
        args = place(case, mesh, b="a", t="b")
        check(cpu, case, args, on_kernels=False)
        assert "mixes explicit and automatic" in jaxnorm.explain(case.ours, *args)[0].reason
        with pytest.raises(ValueError, match="mixes explicit and automatic"):
            cpu.bind(case.ours)(*args)
    with jax.set_mesh(mesh := make_mesh(AUTO)):
        partly = jax.shard_map(in_specs=specs(case, b="a"), out_specs=P("a"), axis_names={"a"})
        args = place(case, mesh, b="a", t="b")
        check(cpu, case, args, partly, on_kernels=False)
        assert "leaves some mesh axes" in jaxnorm.explain(partly(case.ours), *args)[0].reason
