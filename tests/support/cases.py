"""Each public function beside its textbook formula in jax.numpy, for the tests of transformations.

A case maps arrays to a tuple of arrays. Its first argument has the shape (batch, time, width).
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from harness import F64, normal
from oracle_dropout import mask_of
from oracle_neighbors import biased_gate, sandwich

import jaxnorm


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    ours: Callable  # Takes the keyword `implementation`.
    textbook: Callable
    # One string for each argument: the axes of (b)atch, (t)ime and (w)idth that it has, or 1.
    layouts: tuple[str, ...]
    reduced: str = "w"  # The axes along which values share statistics.
    moves_along_rows: bool = False  # So devices that share a row must exchange its values.

    def __str__(self):
        return self.name

    def arguments(self, shape=(3, 4, 10), dtype=F64):
        sizes = dict(zip("btw1", (*shape, 1), strict=True))
        return tuple(
            normal([sizes[axis] for axis in layout], dtype, seed)
            for seed, layout in enumerate(self.layouts)
        )


def _standardize(x, centered=True):
    mean = x.mean(-1, keepdims=True) * float(centered)
    var = ((x - mean) ** 2).mean(-1, keepdims=True)
    return (x - mean) / jnp.sqrt(var + 0.1), mean[..., 0], var[..., 0]


def _layer_norm(x, scale, bias, **keywords):
    y, stats = jaxnorm.layer_norm(
        x,
        scale,
        bias,
        epsilon=0.1,
        scale_offset=1.0,
        activation="silu",
        return_stats=True,
        **keywords,
    )
    return y, stats.mean, stats.var


def _textbook_layer_norm(x, scale, bias):
    normalised, mean, var = _standardize(x)
    return jax.nn.silu(normalised * (1 + scale) + bias[None, None]), mean, var


DROP = {"rate": 0.25, "key": np.array([7, 11], np.uint32)}


def _dropped(x, broadcast_dims=()):
    return jnp.where(mask_of(x.shape, **DROP, broadcast_dims=broadcast_dims), x / 0.75, 0)


def _add_layer_norm(x, residual, x_bias, gate, scale, **keywords):
    return jaxnorm.add_layer_norm(
        x, residual, scale, x_bias=x_bias, gate=gate, epsilon=0.1, **DROP, **keywords
    )


def _textbook_add_layer_norm(x, residual, x_bias, gate, scale):
    total = residual + gate * _dropped(x + x_bias[None, None])
    return _standardize(total)[0] * scale[None, None], total


def _where(x):
    return jnp.arange(x.shape[-1])[None] % 3 != 1


def _softmax(x, bias, **keywords):
    return (jaxnorm.softmax(x, where=_where(x), bias=bias, scale=0.7, causal=True, **keywords),)


def _textbook_softmax(x, bias):
    kept = np.tri(*x.shape[-2:], dtype=bool) & _where(x)
    return (jax.nn.softmax(jnp.where(kept[None], 0.7 * x + bias, -1e9)),)


def _labels(x):
    return jnp.broadcast_to(jnp.arange(x.shape[1]) % 4 - 1, x.shape[:2])


def _cross_entropy(x, **keywords):
    return jaxnorm.cross_entropy(
        x,
        _labels(x),
        label_smoothing=0.2,
        ignore_index=-1,
        soft_cap=3.0,
        return_logsumexp=True,
        **keywords,
    )


def _textbook_cross_entropy(x):
    z, labels = 3 * jnp.tanh(x / 3), _labels(x)
    targets = 0.8 * jax.nn.one_hot(labels, x.shape[-1], dtype=x.dtype) + 0.2 / x.shape[-1]
    return jnp.where(labels < 0, 0, -(targets * jax.nn.log_softmax(z)).sum(-1)), jax.nn.logsumexp(
        z, -1
    )


def _soft_cross_entropy(x, labels, **keywords):
    options = {"label_smoothing": 0.2, "soft_cap": 3.0, "return_logsumexp": True}
    return jaxnorm.cross_entropy(x, labels, **options, **keywords)


def _textbook_soft_cross_entropy(x, labels):
    z, targets = 3 * jnp.tanh(x / 3), 0.8 * labels + 0.2 / x.shape[-1]
    return -(targets * jax.nn.log_softmax(z)).sum(-1), jax.nn.logsumexp(z, -1)


def _over(x, axes):
    mean = x.mean(axes, keepdims=True)
    var = ((x - mean) ** 2).mean(axes, keepdims=True)
    return (x - mean) / jnp.sqrt(var + 0.1), mean.squeeze(axes), var.squeeze(axes)


def _with_stats(function, **options):
    def ours(x, scale, bias, shortcut=None, **keywords):
        y, stats = function(
            x,
            scale,
            bias,
            shortcut=shortcut,
            epsilon=0.1,
            activation="silu",
            return_stats=True,
            **options,
            **keywords,
        )
        return y, stats.mean, stats.var

    return ours


def _textbook_group_norm(x, scale, bias):
    normalised, *stats = _over(x.reshape(*x.shape[:2], 2, -1), (1, 3))
    return jax.nn.silu(normalised.reshape(x.shape) * scale[:, None] + bias[None, None]), *stats


def _textbook_batch_norm(x, scale, bias, shortcut):
    normalised, *stats = _over(x, (0, 1))
    return jax.nn.silu(normalised * scale[None, None] + bias[None, None] + shortcut), *stats


def _with_given_stats(x, scale, mean, root, **keywords):
    stats = jaxnorm.Stats(mean, root**2)
    return (jaxnorm.instance_norm(x, scale, stats=stats, epsilon=0.1, scale_offset=1, **keywords),)


def _textbook_with_given_stats(x, scale, mean, root):
    return ((x - mean[None, None]) / jnp.sqrt(root**2 + 0.1)[None, None] * (1 + scale[:, None]),)


def _packed_gate(x, up, bias, **keywords):
    # On an explicit mesh, `concatenate` refuses a replicated operand beside a sharded one.
    halves = up + 0 * x, x + 0 * up
    packed, bias = jnp.concatenate(halves, -1), bias[None, None]
    return (biased_gate(packed, None, bias, activation="gelu", up_first=True, **keywords),)


def _textbook_rope(x, scale, cos, sin):
    z = _standardize(x, False)[0] * scale[None, None]
    a, b = z[..., :1], z[..., 1:2]
    return (jnp.concatenate([a * cos - b * sin, b * cos + a * sin, z[..., 2:]], -1),)


def _textbook_sandwich(x, residual, x_scale, scale):
    total = residual + x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 0.2) * (1 + x_scale)
    return _standardize(total, False)[0] * scale[None, None], total


def _textbook_block(x, scale, shortcut):
    return (jax.nn.relu(_over(x, (0, 1))[0] * scale[None, None] + shortcut),)


def _textbook_head(logits, labels):
    total = jax.nn.logsumexp(logits, -1)
    return (
        total + 0.1 * total**2 - jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    ).mean()


CASES = [
    Case("layer_norm", _layer_norm, _textbook_layer_norm, ("btw", "b1w", "w")),
    Case(
        "rms_norm",
        lambda x, scale, **keywords: (jaxnorm.rms_norm(x, scale, epsilon=0.1, **keywords),),
        lambda x, scale: (_standardize(x, False)[0] * scale[None, None],),
        ("btw", "w"),
    ),
    Case(
        "add_layer_norm", _add_layer_norm, _textbook_add_layer_norm, ("btw", "btw", "w", "b1w", "w")
    ),
    Case(
        "add_rms_norm",
        lambda x, residual, scale, **k: jaxnorm.add_rms_norm(x, residual, scale, epsilon=0.1, **k),
        lambda x, r, scale: (_standardize(x + r, False)[0] * scale[None, None], x + r),
        ("btw", "btw", "w"),
    ),
    Case(
        "dropout_add",
        lambda x, r, bias, **k: (
            jaxnorm.dropout_add(x, r, x_bias=bias, broadcast_dims=1, **DROP, **k),
        ),
        lambda x, r, bias: (r + _dropped(x + bias[None, None], (1,)),),
        ("btw", "btw", "w"),
    ),
    Case(
        "bias_act_dropout",
        lambda x, bias, **k: (jaxnorm.bias_act_dropout(x, bias, **DROP, **k),),
        lambda x, bias: (_dropped(jax.nn.gelu(x + bias[None, None])),),
        ("btw", "w"),
    ),
    Case("softmax", _softmax, _textbook_softmax, ("btw", "b1w")),
    Case(
        "log_softmax",
        lambda x, bias, scale, **k: (
            jaxnorm.log_softmax(x, bias=bias, scale=scale[0], soft_cap=2.0, **k),
        ),
        lambda x, bias, scale: (
            jax.nn.log_softmax(2 * jnp.tanh(x * scale[0] / 2) + bias[None, None]),
        ),
        ("btw", "w", "1"),
    ),
    Case("cross_entropy", _cross_entropy, _textbook_cross_entropy, ("btw",)),
    Case("soft_labels", _soft_cross_entropy, _textbook_soft_cross_entropy, ("btw", "btw")),
    Case(
        "group_norm",
        _with_stats(jaxnorm.group_norm, num_groups=2),
        _textbook_group_norm,
        ("btw", "bw", "w"),
        "tw",
    ),
    Case(
        "batch_norm",
        _with_stats(jaxnorm.batch_norm),
        _textbook_batch_norm,
        ("btw", "w", "w", "btw"),
        "bt",
    ),
    Case("given_stats", _with_given_stats, _textbook_with_given_stats, ("btw", "bw", "w", "w"), ""),
    Case(
        "var_mean",
        lambda x, **k: jaxnorm.var_mean(x, 1, ddof=0.5, **k),
        lambda x: (x.var(1) * x.shape[1] / (x.shape[1] - 0.5), x.mean(1)),
        ("btw",),
        "t",
    ),
    Case("std", lambda x, **k: (jaxnorm.std(x, -1, **k),), lambda x: (x.std(-1),), ("btw",)),
    Case(
        "inner_layer_norm",
        lambda x, scale, **k: (jaxnorm.layer_norm(x, scale, axis=1, epsilon=0.1, **k),),
        lambda x, scale: (_over(x, 1)[0] * scale[None, :, None],),
        ("btw", "t"),
        "t",
    ),
    Case(
        "inner_softmax",
        lambda x, **k: (jaxnorm.softmax(x, 1, **k),),
        lambda x: (jax.nn.softmax(x, 1),),
        ("btw",),
        "t",
    ),
    Case(
        "gated_activation",
        lambda x, up, **k: (jaxnorm.gated_activation(x, up, **k),),
        lambda x, up: (jax.nn.silu(x) * up,),
        ("btw", "btw"),
        "",
    ),
    Case(
        "gated_rms_norm",
        lambda x, gate, scale, **k: (jaxnorm.gated_rms_norm(x, gate, scale, epsilon=0.1, **k),),
        lambda x, gate, scale: (_standardize(x, False)[0] * scale[None, None] * jax.nn.silu(gate),),
        ("btw", "btw", "w"),
    ),
    Case(
        "sandwich",
        lambda *args, **k: sandwich(*args, epsilon=0.1, **k),
        _textbook_sandwich,
        ("btw", "btw", "b1w", "w"),
    ),
    Case(
        "no_residual",
        lambda x, scale, **k: jaxnorm.add_layer_norm(x, None, scale, epsilon=0.1, **k),
        lambda x, scale: (_standardize(x)[0] * scale[None, None], x),
        ("btw", "w"),
    ),
    Case(
        "shortcut_relu",
        lambda x, scale, shortcut, **k: (
            jaxnorm.batch_norm(x, scale, shortcut=shortcut, activation="relu", epsilon=0.1, **k),
        ),
        _textbook_block,
        ("btw", "w", "btw"),
        "bt",
    ),
    Case(
        "packed_gate",
        _packed_gate,
        lambda x, up, bias: (jax.nn.gelu(x + bias[None, None]) * up,),
        ("btw", "btw", "w"),
        "",
        moves_along_rows=True,
    ),
    Case(
        "rms_norm_rope",
        lambda *args, **k: (jaxnorm.rms_norm_rope(*args, epsilon=0.1, **k),),
        _textbook_rope,
        ("btw", "w", "bt1", "b11"),
        moves_along_rows=True,
    ),
]

# The targets that no case above calls.
INNER_CASES = [
    Case(
        "inner_rms_norm",
        lambda x, scale, **k: (jaxnorm.rms_norm(x, scale, axis=1, epsilon=0.1, **k),),
        lambda x, scale: (x / jnp.sqrt((x**2).mean(1)[:, None] + 0.1) * scale[None, :, None],),
        ("btw", "t"),
        "t",
    ),
    Case(
        "inner_log_softmax",
        lambda x, **k: (jaxnorm.log_softmax(x, 1, **k),),
        lambda x: (jax.nn.log_softmax(x, 1),),
        ("btw",),
        "t",
    ),
]

HEAD = Case(
    "linear_cross_entropy",
    lambda x, table, **k: (
        jaxnorm.linear_cross_entropy(x, table, _labels(x) + 1, class_axis=0, z_loss=0.1, **k),
    ),
    lambda x, table: (_textbook_head(x @ table.T, _labels(x) + 1),),
    ("btw", "tw"),
)

# One case for each way of binding kernels, where a test of every case would take too long.
FAMILIES = [
    case
    for case in CASES
    if case.name in ("add_layer_norm", "softmax", "cross_entropy", "group_norm", "batch_norm")
]


def scalar(function):
    """A loss in which every result counts."""
    return lambda *args: sum(jnp.sin(result).sum() for result in function(*args))


def gradients(function):
    return lambda *args: jax.grad(scalar(function), tuple(range(len(args))))(*args)


def value_and_gradients(function):
    return lambda *args: (function(*args), gradients(function)(*args))


def with_pullback(function):
    """The same as `value_and_gradients`, with one forward pass and no loss to sum."""

    def both(*args):
        results, pull_back = jax.vjp(function, *args)
        return results, pull_back(jax.tree.map(jnp.cos, results))

    return both


def tangents(function):
    return lambda *args: jax.jvp(function, args, tuple(map(jnp.cos, args)))


def gradient_penalty(function):
    return gradients(gradients(function))


def scanned(function):
    def twice(x, *rest):
        def step(x, _):
            y = function(x, *rest)[0]
            return x + (y if y.ndim == x.ndim else y.mean(1)[:, None, None]), None

        return (jax.lax.scan(step, x, length=2)[0],)

    return twice
