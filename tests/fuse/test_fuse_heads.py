"""A projection with its loss, and soft labels."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from fusing import (
    BF16,
    F32,
    LABELS,
    MASK,
    MATRIX,
    PADDED,
    R,
    X,
    assert_close,
    native,
    normal,
    rms,
    sites,
)
from harness import each

import jaxnorm

KERNEL, BIAS, WEIGHTS = normal(8, 8) / 2, normal(8), np.abs(normal(2, 6))
COUNTS = MASK[..., 0]
HEAD = "linear_cross_entropy"
integer_loss = optax.softmax_cross_entropy_with_integer_labels


def one_hot_loss(logits, labels):
    return -(jax.nn.one_hot(labels, 8) * jax.nn.log_softmax(logits)).sum(-1)


def gathered_loss(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0]


def smoothed_loss(logits, labels):
    return optax.softmax_cross_entropy(logits, optax.smooth_labels(jax.nn.one_hot(labels, 8), 0.1))


def indexed_loss(logits, labels):
    logits = logits.reshape(12, 8)
    return (jax.nn.logsumexp(logits, -1) - logits[jnp.arange(12), labels.ravel()]).reshape(2, 6)


def own_loss(logits, labels):
    return jaxnorm.cross_entropy(logits, labels, ignore_index=-100)


@each("loss", [integer_loss, one_hot_loss, gathered_loss, smoothed_loss, indexed_loss, own_loss])
def test_each_spelling_with_padding(check, loss):
    def masked(x, kernel):
        return jnp.where(PADDED == LABELS, loss(x @ kernel, PADDED), 0).sum()

    assert check(masked, (X, KERNEL), None)[0].startswith(HEAD)


@each("loss", [one_hot_loss, smoothed_loss, indexed_loss])
def test_a_label_out_of_range_keeps_its_meaning(check, loss):
    assert check(lambda x, w: loss(x @ w, PADDED).mean(), (X, KERNEL), None)[0].startswith(HEAD)


REDUCTIONS = {
    "mean": lambda losses, w: losses.mean(),
    "masked_mean": lambda losses, w: (losses * COUNTS).sum() / jnp.maximum(COUNTS.sum(), 1),
    "where": lambda losses, w: losses.mean(where=COUNTS),
    "learned_weights": lambda losses, w: jnp.average(losses, weights=w * COUNTS),
    "by_sequence": lambda losses, w: ((losses * w).sum(1) / w.sum(1)).mean(),
    "inner_product": lambda losses, w: jnp.vdot(w, losses),
    "some_tokens": lambda losses, w: (1 - losses[:, 2:]).sum(),
}


@each("name", REDUCTIONS)
def test_reductions(check, name):
    def loss(x, kernel, weights):
        return REDUCTIONS[name](integer_loss(x @ kernel, LABELS), weights)

    check(loss, (X, KERNEL, WEIGHTS), HEAD)


PROJECTIONS = {
    "bias": (lambda x, w, b: x @ w + b, ": bias"),
    "table": (lambda x, w, b: x @ w.T, ""),
    "einsum": (lambda x, w, b: jnp.einsum("btd,vd->btv", x, w), ""),
    "flat": (lambda x, w, b: (x.reshape(12, 8) @ w + b).reshape(2, 6, 8), ": bias"),
    "cap": (lambda x, w, b: 3 * jnp.tanh((x @ w + b) / 3), ": bias, soft_cap"),
    "scaled": (lambda x, w, b: (x @ w + b) / 3, ": bias"),
    "padded": (lambda x, w, b: jnp.where(jnp.arange(8) < 6, x @ w.T, -5.0), ": bias"),
    "padded_and_scaled": (lambda x, w, b: jnp.where(BIAS > 1, -9.0, -2 * (x @ w + b)), ": bias"),
    "by_token": (
        jax.vmap(jax.vmap(lambda x, w, b: w @ x + b, (0, None, None)), (0, None, None)),
        ": bias",
    ),
    "shifted": (
        lambda x, w, b: (2 * jnp.tanh(jnp.tile(x, (1, 2, 1)) @ w / 2))[:, 1:7],
        ": soft_cap",
    ),
}


@each("name", PROJECTIONS)
def test_projections(check, name):
    project, neighbors = PROJECTIONS[name]
    check(lambda *a: integer_loss(project(*a), LABELS).mean(), (X, KERNEL, BIAS), HEAD + neighbors)


@each("name", PROJECTIONS)
def test_projections_inside_a_jit(check, name):
    project, neighbors = PROJECTIONS[name]
    model = jax.jit(lambda x, *rest: project(rms(x @ MATRIX) @ MATRIX, *rest))
    expected = ["rms_norm", HEAD + neighbors]
    check(lambda *a: integer_loss(model(*a), LABELS).mean(), (X, KERNEL, BIAS), expected)


def stack(x, kernel):
    return jax.lax.scan(lambda x, _: (rms(x @ kernel), None), x, length=2)[0]


JITTED = {
    "scan": jax.jit(lambda x, w: (stack(x, w) @ w, 0.0)),
    "nested": jax.jit(lambda x, w: (2 * jax.jit(lambda x: stack(x, w) @ w.T)(x), x.sum())),
    "product_after": jax.jit(lambda x, w: ((h := stack(x, w)) @ w, (h @ MATRIX).sum())),
    "head_alone": lambda x, w: (jax.jit(jnp.matmul)(stack(x, w), w), 0.0),
    "vmap": jax.vmap(jax.vmap(jax.jit(lambda x, w: (w @ stack(x, w), x[0])), (0, None)), (0, None)),
}


@each("name", JITTED)
def test_the_head_of_a_jitted_model(check, name):
    def loss(x, kernel):
        logits, other = JITTED[name](x, kernel)
        return integer_loss(logits, LABELS).mean() + jnp.sum(other)

    check(loss, (X, KERNEL), ["rms_norm", HEAD])


def test_the_trunk_of_a_jitted_model_stays_one_call():
    def loss(x, kernel):
        return integer_loss(JITTED["scan"](x, kernel)[0], LABELS).mean()

    first, second = (jax.make_jaxpr(native(loss))(X, KERNEL).eqns[0] for _ in range(2))
    assert first.primitive.name == "jit"
    assert first.params["jaxpr"] is second.params["jaxpr"]


def test_a_jit_with_shardings_stays_whole():
    model = jax.jit(jnp.matmul, out_shardings=jnp.zeros(()).sharding)
    found = sites(lambda x, w: integer_loss(model(x, w), LABELS).mean(), X, KERNEL)
    assert found == ["cross_entropy"]


@each("dtype", [BF16, jnp.float16])
def test_a_tied_flax_embedding(check, dtype):
    def loss(table):
        embed = nn.Embed(8, 8, dtype=dtype).bind({"params": {"embedding": table}})
        return integer_loss(embed.attend(embed(LABELS[::-1])).astype(F32), LABELS).mean()

    check(loss, (KERNEL,), HEAD, tolerance=2e-2)


def with_z_loss(x, kernel, weights):
    logits = x @ kernel
    plain = (one_hot_loss(logits, PADDED) * weights).mean()
    extra = 0.1 * jnp.square(jax.nn.logsumexp(logits, -1)).mean(where=COUNTS)
    return plain + extra, {"plain": plain, "perplexity": jnp.exp(plain), "extra": extra}


def test_a_z_loss_with_its_own_mask_and_metrics(check):
    check(with_z_loss, (X, KERNEL, WEIGHTS), f"{HEAD}: z_loss")
    step = jax.value_and_grad(native(with_z_loss), (0, 1), has_aux=True)
    assert jax.jit(step).lower(X, KERNEL, WEIGHTS).as_text().count("dot_general") == 3


def z_loss_of_t5x(logits):
    total = jax.nn.logsumexp(logits, -1, keepdims=True)
    losses = -(jax.nn.one_hot(PADDED, 8) * (logits - total)).sum(-1)
    return losses + 0.1 * total.squeeze(-1) ** 2


def z_loss_as_a_product(logits):
    total = jax.nn.logsumexp(logits, -1)
    return integer_loss(logits, LABELS) + 0.1 * total * total


@each("loss", [z_loss_of_t5x, z_loss_as_a_product])
def test_a_cap_with_a_z_loss(check, loss):
    def losses(x, kernel):
        return loss(3 * jnp.tanh(x @ kernel / 3))

    check(lambda *a: losses(*a).mean(), (X, KERNEL), f"{HEAD}: z_loss, soft_cap")
    check(losses, (X, KERNEL), "cross_entropy: soft_cap")


@each("filler", [-1e9, -np.inf])
def test_a_padded_vocabulary(check, filler):
    def loss(x, kernel):
        return integer_loss(jnp.where(jnp.arange(8) < 6, x @ kernel, filler), LABELS % 6).mean()

    check(loss, (X, KERNEL), f"{HEAD}: bias")


def test_higher_derivatives():
    got, want = (
        jax.jit(jax.hessian(lambda *a, f=f: f(*a)[0], (1, 2)))(X, KERNEL, WEIGHTS)
        for f in (native(with_z_loss), with_z_loss)
    )
    assert_close(got, want)


STORED = {
    "accuracy": lambda z: (
        integer_loss(z, LABELS).mean(),
        (z.argmax(-1) == LABELS).mean(dtype=F32),
    ),
    "each_token": lambda z: integer_loss(z, LABELS),
    "focal": lambda z: ((1 - jnp.exp(-(losses := integer_loss(z, LABELS)))) * losses).mean(),
    "squared": lambda z: jnp.square(integer_loss(z, LABELS)).mean(),
    "masked_by_token": lambda z: integer_loss(jnp.where(MASK, z, -9.0), LABELS).mean(),
    "by_position": lambda z: integer_loss(z + R[0], LABELS).mean(),
}


@each("name", STORED)
def test_what_needs_the_logits_or_is_not_a_sum(name):
    assert sites(lambda x, w: STORED[name](x @ w), X, KERNEL) == ["cross_entropy"]


@each("dtype, product", [(jnp.float16, jnp.float16), (BF16, F32)])
def test_a_scale_stays_on_the_logits_where_x_would_lose_digits(dtype, product):
    def loss(x, kernel):
        return integer_loss(jnp.dot(x, kernel, preferred_element_type=product) / 3, LABELS).mean()

    assert sites(loss, X.astype(dtype), KERNEL.astype(dtype)) == ["cross_entropy"]


@each(
    "tokens, hidden, classes, op",
    [
        (16384, 768, 50304, HEAD),
        (16384, 768, 1000, "cross_entropy"),
        (256, 768, 262144, "cross_entropy"),
    ],
)
def test_the_default_takes_large_logits(tokens, hidden, classes, op):
    def loss(x, kernel, labels):
        return integer_loss((x @ kernel).astype(F32), labels).mean()

    types = ((tokens, hidden), BF16), ((hidden, classes), BF16), ((tokens,), jnp.int32)
    rows = jaxnorm.explain(jaxnorm.fuse(loss), *(jax.ShapeDtypeStruct(*own) for own in types))
    assert [(row.op, row.reason) for row in rows] == [(op, "")]


SOFT = {
    "optax": optax.softmax_cross_entropy,
    "distillation": lambda z, t: -jnp.sum(jnp.exp(t) * jax.nn.log_softmax(z / 2)) / 12,
    "divergence": lambda z, t: optax.kl_divergence(jax.nn.log_softmax(z), t * t * MASK),
    "two_hot": lambda z, t: (t * (z - jax.nn.logsumexp(z, -1, keepdims=True))).sum(-1),
    "masked": lambda z, t: (-jax.nn.log_softmax(z) * t * COUNTS[..., None]).sum(),
    "einsum": lambda z, t: -jnp.einsum("btv,btv->bt", t * COUNTS[..., None], jax.nn.log_softmax(z)),
    "mixup": lambda z, t: optax.softmax_cross_entropy(
        z, t[0, 0, 0] * jax.nn.one_hot(LABELS, 8) + 0.3 * jax.nn.one_hot(PADDED, 8)
    ),
}


@each("name", SOFT)
def test_soft_labels(check, name):
    check(SOFT[name], (X, R), "cross_entropy: soft_labels")


def test_a_divergence_from_a_teachers_logits(check):
    def loss(student, teacher):
        logs = jax.nn.log_softmax(teacher)
        return (jnp.exp(logs) * (logs - jax.nn.log_softmax(student))).sum(-1).mean()

    assert sorted(check(loss, (X, R), None)) == ["cross_entropy: soft_labels", "log_softmax"]


def test_an_entropy_keeps_its_log_softmax(check):
    check(lambda z: -(jnp.exp(logs := jax.nn.log_softmax(z)) * logs).sum(-1), (X,), "log_softmax")
