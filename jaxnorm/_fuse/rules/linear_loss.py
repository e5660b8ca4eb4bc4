"""A projection whose only use is a cross-entropy that is summed or averaged."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._ops.linear_loss.chunks import default_chunk_size
from ..._ops.linear_loss.primitive import linear_loss as bind
from ..._ops.linear_loss.reference import HeadOptions
from ...primitives.axes import arithmetic_type
from .. import compat
from ..matching import attempt, first, need
from ..node import Node, interior
from ..site import Reader, Search, Site, Terms, TokenLoss
from ..views import view
from .projection import Projection, logits_of, projection_before
from .token_sum import token_sum

_LARGE_LOGITS = 2**24  # Values.


def linear_loss(search: Search, node: Node) -> Site:
    losses = (loss for loss in search.token_losses if loss.like.shape[-1] in node.shape)
    return first(attempt(_site, search, node, loss) for loss in losses)


def calls_with_logits(search: Search) -> list[Node]:
    """The plain `jit`s whose results stand where a summed loss's projection would."""
    calls = (attempt(_call_before, search, loss) for loss in search.token_losses)
    return [call for call in calls if call]


def _call_before(search: Search, loss: TokenLoss) -> Node:
    call = logits_of(search, loss).raw.producer
    need(call.op == "jit" and compat.is_plain_jit(call.eqn))
    token_sum(search, loss)
    return call


def _site(search: Search, product: Node, loss: TokenLoss) -> Site:
    sources = [*loss.losses, *loss.logsumexps]
    projection = projection_before(search, loss)
    need(projection.product is product)
    summed = token_sum(search, loss)
    results = [*dict.fromkeys([summed.root, *sources])]
    operands = [*projection.operands(), *loss.operands, *summed.operands]
    hidden = interior(results, operands)
    need(product in hidden)
    constraints = [node for node in hidden if node.op == "sharding_constraint"]
    real = arithmetic_type(product.dtype)
    options = HeadOptions(
        loss.options._replace(soft_cap=projection.logits.cap),
        projection.is_table,
        product.dtype.name,
        product.params["precision"] or lax.Precision.DEFAULT,
        None,
    )

    def build(read: Reader) -> dict[Node, Array]:
        def value(terms: Terms, square: Array, stopped: Terms) -> Array:
            given = loss.finish(read, terms, stopped)
            given |= {node: factor * square for node, factor in summed.squares.items()}
            return summed.value(read.values, given, real)

        arrays, labels = projection.arrays(read, loss.like, constraints), loss.labels(read)
        zero = jnp.zeros_like(labels, real) + jnp.zeros_like(arrays["x"][..., 0], real)
        zeros = Terms(zero, zero)
        transposed = jax.linear_transpose(
            lambda terms, square: value(terms, square, zeros), zeros, zero
        )
        constant = value(zeros, zero, zeros)
        weights, dsquare = transposed(jnp.ones_like(constant))
        found = bind(
            options,
            read.implementation,
            ["total", *Terms._fields],
            **arrays,
            labels=labels,
            dloss=weights.loss,
            dlogsumexp=weights.logsumexp,
            dsquare=dsquare if summed.squares else None,
        )
        terms = Terms(found["loss"], found["logsumexp"])
        stopped = lax.stop_gradient(terms)
        total = found["total"] + value(zeros, zero, stopped)
        return loss.finish(read, terms, stopped) | {summed.root: total}

    return Site(
        op="linear_cross_entropy",
        anchor=loss.anchor,
        x=view(projection.x)._replace(held=projection.x),
        width=loss.like.shape[-1],
        operands=operands,
        results=results,
        build=build,
        why_slow=_why_slow(projection, loss.like, search.options.platform),
        simpler=loss.site,
        is_listed=False,  # The loss is a site too.
    )


def _why_slow(projection: Projection, logits: Node, platform: str) -> str:
    """For each class, chunks spare the other tokens' logits, and cost a gradient in float32."""
    spared = logits.size // logits.shape[-1] - default_chunk_size(platform, logits.shape[-1])
    saves = spared * projection.product.dtype.itemsize > 4 * projection.x.shape[-1]
    return "" if saves and logits.size >= _LARGE_LOGITS else "the logits are small"
