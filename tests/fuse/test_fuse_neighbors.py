"""Gates, rotations, sandwich norms and skip paths, in their spellings and with near misses."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from fusing import BF16, F32, MATRIX, B, R, W, X, ln, native, normal, primitives, rms, sites
from harness import each, kernel_calls
from jax.ad_checkpoint import checkpoint_name
from jax.nn import gelu, relu, sigmoid, silu

import jaxnorm

NORM = "rms_norm: scale"
ACTIVATIONS = {
    "relu": relu,
    "squared_relu": lambda x: jnp.square(relu(x)),
    "sigmoid": sigmoid,
    "silu": silu,
    "gelu": gelu,
    "gelu_exact": partial(gelu, approximate=False),
}
WIDE, WIDE_BIAS = normal(8, 16) / 4, normal(16)


def halves(x):
    return jnp.split(x, 2, -1)


@each("name", ACTIVATIONS)
def test_a_gate_with_each_activation(check, name):
    check(lambda x, up: up * ACTIVATIONS[name](x), (X, R), f"gated_activation: {name}")


@each("name", ["squared_relu", "sigmoid"])
def test_an_activation_after_a_norm_or_a_bias(check, name):
    act = ACTIVATIONS[name]
    check(lambda x, w: act(rms(x, w)), (X, W), f"{NORM}, {name}")
    check(lambda x, m, b: act(x @ m + b), (X, MATRIX, B), f"bias_act_dropout: bias, {name}")


CUTS = {
    "split": halves,
    "up first": lambda h: halves(h)[::-1],
    "slices": lambda h: (h[..., :8], h[..., 8:]),
    "an axis of two": lambda h: jnp.unstack(h.reshape(2, 6, 2, 8), axis=-2),
    "indices": lambda h: ((pair := h.reshape(2, 6, 2, 8))[:, :, 1], pair[:, :, 0]),
}


@each("cut", CUTS)
@each("has_bias", [False, True])
def test_a_packed_gate(check, cut, has_bias):
    def layer(x, kernel, bias):
        gate, up = CUTS[cut](x @ kernel + bias if has_bias else x @ kernel)
        return silu(gate) * up

    fused = "x_bias, up_bias, " * has_bias
    check(layer, (X, WIDE, WIDE_BIAS), f"gated_activation: packed, {fused}silu")


def test_two_inputs_with_their_biases(check):
    def layer(x, a, b, p, q):
        return gelu(x @ a + p) * (x @ b + q)

    check(layer, (X, MATRIX, MATRIX.T, W, B), "gated_activation: x_bias, up_bias, gelu")


def test_two_inputs_are_only_taken_from_matrix_products():
    def choice(fn):
        (row,) = jaxnorm.explain(jaxnorm.fuse(fn), normal(128, 128))
        return row.reason

    if jax.default_backend() == "cpu":
        assert not choice(lambda x: silu(x @ x) * (x @ x.T))
    assert "what computes its inputs" in choice(lambda x: x * sigmoid(1.702 * x))


NOT_PACKED = {
    "every other column": lambda h: silu(h[..., ::2]) * h[..., 1::2],
    "overlapping": lambda h: silu(h[..., :4]) * h[..., 2:6],
    "the same half": lambda h: silu(h[..., :4]) * h[..., :4],
    "halves of the rows": lambda h: silu(h[:, :3]) * h[:, 3:],
    "another use": lambda h: (silu(h[..., :4]) * h[..., 4:], h),
    "a named half": lambda h: silu(checkpoint_name(h[..., :4], "gate")) * h[..., 4:],
}


@each("case", NOT_PACKED)
def test_pieces_that_are_read_as_two_inputs(check, case):
    check(NOT_PACKED[case], (X,), "gated_activation: silu")


NOT_GATES = {
    "a broadcast factor": lambda x, up: silu(x) * up[:, :1],
    "a broadcast gate": lambda x, up: sigmoid(x[:, :1]) * up,
    "an activation with another use": lambda x, up: (a := silu(x)) * up + a,
    "a quotient": lambda x, up: silu(x) / up,
}


@each("case", NOT_GATES)
def test_what_is_no_gate(check, case):
    check(NOT_GATES[case], (X, R), [])


GATED_NORMS = {
    "after": (lambda x, z, w: rms(x, w) * silu(z), "silu"),
    "after, on the left": (lambda x, z, w: sigmoid(z) * rms(x, 1 + w), "sigmoid"),
    "before": (lambda x, z, w: rms(x * silu(z), w), "silu, gate_first"),
    "before, in groups": (
        lambda x, z, w: rms((x * silu(z)).reshape(2, 6, 2, 4), w.reshape(2, 4)),
        "silu, gate_first",
    ),
    "an own call": (lambda x, z, w: jaxnorm.rms_norm(x, w) * silu(z), "silu"),
}


@each("case", GATED_NORMS)
def test_a_gated_norm(check, case):
    fn, words = GATED_NORMS[case]
    check(fn, (X, R, W), f"gated_rms_norm: gate, scale, {words}")


def test_a_gate_and_a_norm_that_stay_apart(check):
    def kept(x, z, w):
        return rms(product := x * silu(z), w), product

    check(kept, (X, R, W), ["gated_activation: silu", NORM])
    check(lambda x, z: ln(x * silu(z)), (X, R), ["gated_activation: silu", "layer_norm"])
    check(lambda x, z, w: (rms(x, w) + w) * silu(z), (X, R, W), f"{NORM}, bias")


# (batch, position, head, column), and tables whose entries all differ.
Q, HALF, FULL = normal(2, 3, 4, 8), normal(2, 3, 1, 4), normal(2, 3, 1, 8)


def by_halves(z, cos, sin):
    a, b = halves(z)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def rotate_half(z, cos, sin):
    return z * cos + jnp.concatenate([-z[..., 4:], z[..., :4]], -1) * sin


def every_two(z, cos, sin):
    a, b = z[..., ::2], z[..., 1::2]
    return jnp.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(z.shape)


def flipped_pairs(z, cos, sin):
    return z * cos + sin * jnp.flip(z.reshape(2, 3, 4, 4, 2), -1).reshape(z.shape)


def partly(rotate, z, cos, sin):
    return jnp.concatenate([rotate(z[..., :4], cos[..., :2], sin[..., :2]), z[..., 4:]], -1)


ROTATIONS = {
    "by halves": (by_halves, HALF),
    "the other way": (lambda z, cos, sin: by_halves(z, cos, -sin), HALF),
    "rotate_half": (rotate_half, FULL),
    "roll": (lambda z, cos, sin: z * cos + jnp.roll(z, 4, -1) * sin, FULL),
    "every two": (every_two, HALF),
    "flipped pairs": (flipped_pairs, FULL),
    "partly": (partial(partly, by_halves), HALF),
    "partly, every two": (partial(partly, every_two), HALF),
}


@each("case", ROTATIONS)
def test_a_rotation(check, case):
    rotate, tables = ROTATIONS[case]
    check(lambda q, w, t: rotate(rms(q, w), *t), (Q, W, tables), "rms_norm_rope: scale")


def test_a_rotation_in_bfloat16_with_float32_tables(check):
    def layer(q, w, tables):
        return by_halves(rms(q.astype(F32), 1 + w).astype(BF16), *tables).astype(BF16)

    check(layer, (Q.astype(BF16), W, HALF), "rms_norm_rope: scale", tolerance=2e-2)


NOT_ROTATIONS = {
    "a roll by a quarter": lambda z, cos, sin: z + jnp.roll(z, 2, -1) * jnp.tile(sin, 2),
    "a roll of the heads": lambda z, cos, sin: z + jnp.roll(z, 2, -2) * jnp.tile(sin, 2),
    "a table from z": lambda z, cos, sin: by_halves(z, cos, jnp.sin(z[..., :4])),
    "another use": lambda z, cos, sin: (by_halves(z, cos, sin), z),
    "the last columns": lambda z, cos, sin: jnp.concatenate(
        [z[..., :4], by_halves(z[..., 4:], cos[..., :2], sin[..., :2])], -1
    ),
    "pairs that are written as halves": lambda z, cos, sin: jnp.concatenate(
        [z[..., ::2] * cos - z[..., 1::2] * sin, z[..., 1::2] * cos + z[..., ::2] * sin], -1
    ),
}


@each("case", NOT_ROTATIONS)
def test_what_is_no_rotation(check, case):
    check(lambda q, w, t: NOT_ROTATIONS[case](rms(q, w), *t), (Q, W, HALF), NORM)


def test_tables_for_each_row_stay_in_xla():
    q, tables = normal(64, 3, 1, 128), normal(2, 64, 3, 1, 64)
    rows = jaxnorm.explain(jaxnorm.fuse(lambda q, t: by_halves(rms(q), *t)), q, tables)
    assert [row.op for row in rows] == ["rms_norm"]


def sandwich(h, x, v, w):
    x = x + rms(h, 1 + v)
    return rms(x, 1 + w), x


def test_a_sandwich(check):
    check(sandwich, (X, R, B, W), "sandwich_rms_norm: x_scale, residual, scale")
    check(lambda h, x: rms(rms(h) + x), (X, R), "sandwich_rms_norm: residual")


def test_a_sandwich_whose_inner_norm_is_needed(check):
    def layer(h, x, w):
        return rms(x + (inner := rms(h, w)), w), inner

    check(layer, (X, R, W), [NORM, "add_rms_norm: residual, scale"])


def backward_inputs(fn, *args):
    """The operands of each backward kernel."""
    calls = kernel_calls(jax.grad(lambda *args: native(fn)(*args).sum()), *args)
    return [read for name, read, _ in calls if "backward" in name]


@each("norm", [rms, ln, jaxnorm.rms_norm])
def test_a_skip_path_meets_the_norm_in_its_backward_kernel(check, norm):
    def block(x, m):
        return x + jnp.sin(norm(x) @ m)

    check(block, (X, MATRIX), None)
    (read,) = backward_inputs(block, X, MATRIX)
    assert {"dy", "dtotal"} <= read
    assert "add_any" not in primitives(jax.grad(lambda x: native(block)(x, MATRIX).sum()), X)


def test_a_use_that_does_not_follow_the_norm_keeps_its_own_x():
    """Otherwise it would be mapped along with the scale."""

    def block(x, w):
        return x + rms(x, w), x + 1

    mapped = jax.vmap(native(block), (None, 0), (0, None))
    np.testing.assert_array_equal(mapped(X, np.stack([W, B]))[1], X + 1)
    assert sites(block, X, W) == [NORM]
