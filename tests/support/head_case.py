"""linear_cross_entropy with every option, beside its formula in jax.numpy."""

import jax
import jax.numpy as jnp
import numpy as np
from harness import F64, normal

import jaxnorm

LABELS = (np.arange(24).reshape(4, 6) * 5 % 13 - 1).astype(np.int32)
# x, an embedding table, a bias, and the logarithms of the weights.
ARGUMENTS = tuple(
    normal(shape, F64, seed) for seed, shape in enumerate([(4, 6, 8), (12, 8), (12,), (4, 6)])
)


def ours(reduction, x, table, bias, weights, labels=LABELS, **keywords):
    options = {"label_smoothing": 0.2, "z_loss": 0.1, "ignore_index": -1, "soft_cap": 3.0}
    keywords |= {"weights": jnp.exp(weights), "reduction": reduction, "chunk_size": 5}
    return (
        jaxnorm.linear_cross_entropy(x, table, labels, bias, class_axis=0, **options, **keywords),
    )


def textbook(reduction, x, table, bias, weights, labels=LABELS):
    z = 3 * jnp.tanh((x @ table.T + bias[None, None]) / 3)
    targets = 0.8 * jax.nn.one_hot(labels, len(table), dtype=x.dtype) + 0.2 / len(table)
    losses = -(targets * jax.nn.log_softmax(z)).sum(-1) + 0.1 * jax.nn.logsumexp(z, -1) ** 2
    weights = jnp.where(labels < 0, 0, jnp.exp(weights))
    return (weights * losses if reduction == "none" else (weights * losses).sum() / weights.sum(),)
