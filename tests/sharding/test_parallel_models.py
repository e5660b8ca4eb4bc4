"""The ways in which large models are split, and the functions that cases.py leaves out."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import DROP, with_pullback
from harness import BF16, F32, assert_same_bits, assert_trees_close, each, normal
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import AUTO, EXPLICIT, Program, both_kinds, make_mesh, put
from oracle_dropout import mask_of

import jaxnorm

pytestmark = [pytest.mark.usefixtures("cpu")]
BOTH = ("a", "b")


def compare(ours, textbook, *args):
    """Checks a function's one result and its gradients, and returns their program."""
    program = Program(with_pullback(lambda *a: (ours(*a),)), *args)
    want = Program(with_pullback(lambda *a: (textbook(*a),)), *jax.device_get(args)).run()
    assert_trees_close(program.run(), want, 1e-4)
    return program


def assert_only_reduces(program, values):
    assert set(program.bytes) <= {"all-reduce"}
    assert program.bytes.total() <= 4 * values


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)


@both_kinds
def test_vocabulary_parallel_cross_entropy(cpu, kind):
    mesh, labels = make_mesh(kind), np.int32([0, 255, 256, 511, 700, 1023, -100, 5])

    def textbook(logits):
        picked = jnp.take_along_axis(jax.nn.log_softmax(logits), labels.clip(0)[:, None], 1)
        return jnp.where(labels < 0, 0, -picked[:, 0])

    ours = partial(jaxnorm.cross_entropy, labels=labels, ignore_index=-100)
    program = compare(ours, textbook, put(normal((8, 1024), mean=1e4, std=5), mesh, "a", "b"))
    program.run_on_kernels(cpu)
    assert_only_reduces(program, 3 * 4)  # The maximum, the sum and the label's logit of 4 rows.


def test_an_embedding_table_may_spread_its_sharding_to_the_hidden_axis(cpu):
    mesh = make_mesh(AUTO, shape=(8,))
    ids, table = put(np.arange(16) * 3 % 32, mesh, "a"), put(normal((32, 64)), mesh, None, "a")
    program = Program(lambda t, i: with_pullback(lambda t: jaxnorm.layer_norm(t[i]))(t), table, ids)
    want = with_pullback(lambda t: standardized(t[np.asarray(ids)], 1))(normal((32, 64)))
    assert_trees_close(program.run_on_kernels(cpu), want, 1e-4)


@both_kinds
def test_a_spoilt_part_of_the_vocabulary_spoils_only_its_row(kind):
    logits, labels = normal((4, 32)), np.int32([3, 32, 9, 20])
    logits[0, 8:] = -np.inf  # Whole shards.
    logits[2, 31] = np.nan
    got = jaxnorm.cross_entropy(put(logits, make_mesh(kind), None, "b"), labels)
    want = -np.asarray(jax.nn.log_softmax(logits))[range(4), labels % 32]
    np.testing.assert_allclose(got, np.where([0, 1, 1, 0], np.nan, want), 1e-5)


@both_kinds
@each("name, channel_axis", [("group_norm", 3), ("instance_norm", 1), ("batch_norm", 1)])
def test_images_split_by_height(cpu, kind, name, channel_axis):
    def textbook(x, scale):
        x = jnp.moveaxis(x, channel_axis, 3)
        axes = {"group_norm": (1, 2, 4), "instance_norm": (1, 2), "batch_norm": (0, 1, 2)}[name]
        y = standardized(x.reshape(2, 16, 12, 2, 3), axes).reshape(x.shape)
        return jnp.moveaxis(y * scale[None, None, None], 3, channel_axis)

    groups = {"num_groups": 2} if name == "group_norm" else {}
    ours = partial(getattr(jaxnorm, name), channel_axis=channel_axis, **groups)
    x, spec = np.moveaxis(normal((2, 16, 12, 6)), 3, channel_axis), ["a", "b", None]
    spec.insert(channel_axis, None)
    program = compare(ours, textbook, put(x, make_mesh(kind), *spec), normal(6, seed=1))
    assert_only_reduces(program, 8 * 6)  # A few numbers for each channel.
    program.run_on_kernels(cpu)


@both_kinds
@each("groups", [1, 2, 4])
def test_channels_split_between_groups_or_within_them(cpu, kind, groups):
    def textbook(x, scale):
        return (
            standardized(x.reshape(2, 64, groups, -1), (1, 3)).reshape(x.shape) * scale[None, None]
        )

    mesh = make_mesh(kind)
    args = put(normal((2, 64, 24)), mesh, "a", None, "b"), put(normal(24, seed=1), mesh, "b")
    program = compare(partial(jaxnorm.group_norm, num_groups=groups), textbook, *args)
    assert program.bytes.total() <= 4 * 24
    program.run_on_kernels(cpu)


@both_kinds
def test_attention_split_by_batch_and_head(cpu, kind):
    mesh, shape = make_mesh(kind), (2, 4, 8, 8)
    kept = np.arange(8) < np.array([8, 5])[:, None, None, None]

    def ours(q, scale, bias):
        q = jaxnorm.rms_norm(q, scale)
        return jaxnorm.dropout(jaxnorm.softmax(q, where=kept, bias=bias, causal=True), **DROP)

    def textbook(q, scale, bias):
        q = q * lax.rsqrt((q * q).mean(-1, keepdims=True) + 1e-5) * scale[None]
        weights = jax.nn.softmax(q + bias, where=kept & np.tri(8, dtype=bool))
        return jnp.where(mask_of(shape, **DROP), weights / 0.75, 0)

    q, scale = put(normal(shape), mesh, "a", "b"), put(normal((4, 1, 8), seed=1), mesh, "b")
    program = compare(ours, textbook, q, scale, put(normal((1, 4, 8, 8), seed=2), mesh, None, "b"))
    program.run_on_kernels(cpu)
    assert_only_reduces(program, 8 + 8 * 8)  # One head's gradients.


@both_kinds
def test_batch_norm_and_its_running_statistics_cover_the_whole_batch(cpu, kind):
    def step(x, running):
        y, stats = cpu.bind(jaxnorm.batch_norm)(x, return_stats=True)
        return y, jaxnorm.update_running_stats(running, stats, momentum=0.5, unbiased=True)

    # Each shard has a mean of its own, beside a large common one.
    x = normal((8, 5, 3), mean=1e4) + np.arange(8, dtype=F32)[:, None, None]
    running, exact = jaxnorm.Stats(*np.zeros((2, 3), F32)), x.astype(np.float64)
    program = Program(step, put(x, make_mesh(kind), BOTH), running)
    y, (mean, var, _) = cpu.watch(program.run)
    want = (exact - exact.mean((0, 1))) / np.sqrt(exact.var((0, 1)) + 1e-5)
    np.testing.assert_allclose(y, want, 0, 4e-6)
    np.testing.assert_allclose(
        [mean, var], [exact.mean((0, 1)) / 2, exact.var((0, 1), ddof=1) / 2], 2e-6
    )
    assert program.kernels == {"group_norm_forward", "standardize_forward"}
    assert_only_reduces(program, 4 * 3)


REMAINING = {
    "quantize": lambda x, s: jaxnorm.rms_norm(x, s, quantize=jaxnorm.Quantize(jnp.int8)),
    "own_activation": lambda x, s: jaxnorm.bias_act_dropout(x, s, activation=jnp.abs, **DROP),
    "traced_rate": lambda x, s: jaxnorm.dropout(x, rate=jnp.abs(s).min(), key=jax.random.key(1)),
    "transposed": lambda x, s: jaxnorm.layer_norm(x.reshape(8, 2, 3, 16), axis=(1, 3)),
    "moments": lambda x, s: (jaxnorm.mean(x), jaxnorm.var(x, (0, 1))),
    "inference": lambda x, s: jaxnorm.batch_norm(x, s, stats=jaxnorm.Stats(s, s * s)),
}


@both_kinds
@each("name", REMAINING)
def test_remaining_options_with_sharded_parameters(cpu, kind, name):
    x, scale = normal((8, 6, 16)), normal(16, seed=1)
    want = jax.jit(REMAINING[name])(x, scale)
    with jax.set_mesh(mesh := make_mesh(kind, shape=(8,))):
        args = put(x, mesh, "a"), put(scale, mesh, "a")
        program = Program(REMAINING[name], *args)
        assert_trees_close(cpu.watch(program.run), want, 1e-5)
    assert program.bytes.total() < x.nbytes / 8 * 2


def test_gradients_are_summed_over_devices_before_they_are_rounded(cpu):
    dy = np.ones((8, 16), BF16)
    dy[0], dy[1] = 1024, -1024  # In bfloat16, 1024 + 1 is 1024.
    mesh, bias = make_mesh(AUTO, shape=(8,)), np.zeros(16, BF16)

    def gradient(x, dy):
        return jax.vjp(lambda b: cpu.bind(jaxnorm.layer_norm)(x, None, b), bias)[1](dy)[0]

    args = (put(np.roll(array, 3, 0), mesh, "a") for array in (normal((8, 16), BF16), dy))
    assert_same_bits(Program(gradient, *args).run_on_kernels(cpu), np.full(16, 6, BF16))


def test_reduced_parameters_and_unreduced_activations(cpu):
    """The types with which an explicit mesh puts off a sum."""

    def model(norm, h, weights, scale, **product):
        return norm(jnp.matmul(h, weights, **product), scale)

    arrays = normal((4, 8)), normal((8, 16), seed=1), normal(16, seed=2)
    plain = partial(model, lambda x, scale: standardized(x, 1) * scale[None])
    want = with_pullback(lambda *a: (plain(*a),))(*arrays)
    with jax.set_mesh(make_mesh(EXPLICIT)):
        specs = P("a", "b"), P("b"), P(reduced={"a"})
        ours = partial(model, jaxnorm.layer_norm, out_sharding=P("a", unreduced={"b"}))
        program = Program(
            with_pullback(lambda *a: (ours(*a),)), *map(jax.device_put, arrays, specs)
        )
        y, (dh, dweights, dscale) = program.run_on_kernels(cpu)
        got = y, (dh, dweights, jax.reshard(dscale, P()))
    assert_trees_close(got, want, 1e-4)


@each("devices, shape", [(6, (2, 3)), (6, (3, 2)), (8, (4, 2)), (5, (5, 1))])
def test_a_reshape_may_spread_one_mesh_axis_over_two_axes(cpu, devices, shape):
    """The shardings come from jit's options, so no array's type names the mesh."""
    sharding = NamedSharding(make_mesh(AUTO, shape=(devices,)), P("a"))

    def step(norm):
        return with_pullback(lambda x: (norm(x.reshape(*shape, 16)).reshape(x.shape),))

    x = normal((devices, 16))
    program = Program(step(jaxnorm.layer_norm), x, in_shardings=sharding)
    want = Program(step(partial(standardized, axes=2)), x).run()
    assert_trees_close(program.run_on_kernels(cpu), want, 1e-4)
    assert not program.bytes


def test_operands_on_meshes_of_different_shapes(cpu):
    x, residual = normal((6, 6, 16)), normal((6, 6, 16), seed=1)
    meshes = (make_mesh(AUTO, shape=shape) for shape in ((2, 3), (3, 2)))
    shardings = [NamedSharding(mesh, P("a", "b")) for mesh in meshes]
    program = Program(jaxnorm.add_layer_norm, x, residual, in_shardings=shardings)
    assert_trees_close(cpu.watch(program.run), (standardized(x + residual, 2), x + residual), 1e-5)


MASK_SPLITS = [
    ((2,), ("a",)),
    ((8,), (None, None, "a")),  # Shards of 3 values, which split Philox's draws of 8.
    ((2, 4), ("b", "a")),
    ((2, 4), (None, "a", "b")),
    ((3, 2), ("b", None, "a")),
    ((6,), (None, "a")),  # One row of the middle axis on each device.
]


def masks_of(x, key, **keywords):
    """Forward and backward, for each way of numbering the elements."""
    kept = []
    for dims in ((), (1,), (0, 2)):
        drop = partial(jaxnorm.dropout, rate=0.25, key=key, broadcast_dims=dims, **keywords)
        y, pull_back = jax.vjp(drop, x)
        kept += [y != 0, pull_back(x)[0] != 0]
    return [*kept, jaxnorm.add_rms_norm(x, 0 * x, rate=0.25, key=key, **keywords)[1] != 0]


def expected_masks(shape):
    dims = ((), (), (1,), (1,), (0, 2), (0, 2), ())
    return [mask_of(shape, **DROP, broadcast_dims=shared) for shared in dims]


@both_kinds
@each("devices, spec", MASK_SPLITS)
def test_the_mask_is_the_same_for_every_sharding(cpu, kind, devices, spec):
    x = put(np.ones((4, 6, 24), F32), make_mesh(kind, shape=devices), *spec)
    program = Program(masks_of, x, DROP["key"])
    assert_same_bits(program.run_on_kernels(cpu), expected_masks(x.shape))
    assert not program.bytes


@each("spec", [("a", "b"), (None, "a", "b")])
def test_the_mask_is_the_same_for_uneven_shards(cpu, spec):
    mesh, shape = make_mesh(AUTO), (3, 7, 13)

    def uneven(x, key):
        return masks_of(lax.with_sharding_constraint(x, NamedSharding(mesh, P(*spec))), key)

    program = Program(uneven, put(np.ones(shape, F32), mesh), DROP["key"])
    assert_same_bits(program.run_on_kernels(cpu), expected_masks(shape))


@both_kinds
def test_plain_jax_draws_each_shard_of_the_mask_in_place(kind):
    x = put(np.ones((4, 6, 64), F32), make_mesh(kind), "a", None, "b")
    program = Program(partial(masks_of, implementation="xla"), x, DROP["key"])
    assert_same_bits(program.run(), expected_masks(x.shape))
    assert not program.bytes


@each("devices", [(2, 4), (3, 2)])
def test_dropout_mask_is_drawn_where_it_is_wanted(cpu, devices):
    mesh, shape = make_mesh(AUTO, shape=devices), (6, 24)
    draw = partial(jaxnorm.dropout_mask, shape, rate=DROP["rate"])
    sharding = NamedSharding(mesh, P("a", "b"))
    program = Program(lambda key: draw(key=key), put(DROP["key"], mesh), out_shardings=sharding)
    assert_same_bits(cpu.watch(program.run), mask_of(shape, **DROP))
    assert not program.bytes


def test_in_shard_map_a_key_with_the_axis_index_gives_each_shard_its_own_mask(cpu):
    @jax.shard_map(mesh=make_mesh(AUTO, shape=(4,)), in_specs=(P("a"), P()), out_specs=P("a"))
    def masks(x, key):
        keys = key, jax.random.fold_in(key, lax.axis_index("a"))
        return [jaxnorm.dropout(x, rate=0.5, key=key) != 0 for key in keys]

    key = jax.random.PRNGKey(0)
    shared, own = cpu.run(masks, np.ones((4, 64), F32), np.asarray(key))
    assert_same_bits(shared, np.tile(mask_of((1, 64), 0.5, key), (4, 1)))
    assert_same_bits(
        own, np.stack([mask_of((64,), 0.5, jax.random.fold_in(key, i)) for i in range(4)])
    )
