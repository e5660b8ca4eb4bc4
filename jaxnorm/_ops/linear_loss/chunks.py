"""One device's loop over its tokens."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.export import is_symbolic_dim

from ...primitives.call import Arrays, Call, Launch
from .kernels import WEIGHTS
from .reference import GRADIENTS, SHARED, at_once, total_of

# Each chunk reads the kernel three times, and reads and writes its gradient. A GPU needs this many
# tokens' arithmetic to hide that, and a CPU far fewer. Twice as many gain a GPU a little more, and
# it takes them up to `_MOST_LOGITS`.
_GPU_CHUNK, _CPU_CHUNK = 4096, 512
_MOST_LOGITS = 2**30
_TILE = 128  # Matrix products work on this many tokens at once.


def default_chunk_size(platform: str, classes: Any) -> int:
    if platform == "cpu":
        return _CPU_CHUNK
    has_room = not is_symbolic_dim(classes) and 2 * _GPU_CHUNK * classes <= _MOST_LOGITS
    return 2 * _GPU_CHUNK if has_room else _GPU_CHUNK


def in_chunks(call: Call, arrays: Arrays, launch: Launch, platform: str) -> list[Array]:
    """The call's results, each summed over this device's tokens alone."""
    mapped = call.options.mapped
    if mapped:  # In turn, so that the chunk's size still bounds the memory.
        inner = call.replace(options=call.options._replace(mapped=mapped - 1))
        return lax.map(lambda own: in_chunks(inner, own, launch, platform), arrays)
    tokens = arrays["labels"].shape
    flat = {
        name: array
        if name in SHARED
        else array.reshape(math.prod(tokens), *array.shape[len(tokens) :])
        for name, array in arrays.items()
    }
    scale = _gradient_scale(call, flat)
    scaled = {name: flat[name] * scale for name in WEIGHTS if name in flat}
    classes = arrays["kernel"].shape[int(not call.options.is_table)]
    most = call.options.chunk_size or default_chunk_size(platform, classes)
    found = _loop(lambda chunk: at_once(call, chunk, launch), flat | scaled, most, platform)

    def result(name: str) -> Array:
        if name == "total":
            return total_of(flat | found, 0)
        array = found[name] / scale if name in GRADIENTS else found[name]
        return array if name in SHARED else array.reshape((*tokens, *array.shape[1:]))

    return [result(slot.name) for slot in call.results]


def _gradient_scale(call: Call, arrays: Arrays) -> Array | float:
    """Brings the logits' gradient to the top of float16's range, where a weight of 1 / tokens times
    a probability of 1 / classes would be lost. A loss scale only comes afterwards."""
    half = jnp.finfo(jnp.float16)
    if call.options.product != "float16" or arrays.keys().isdisjoint(WEIGHTS):
        return 1.0
    logit: Array | float = float(half.max)
    if "bias" in arrays:
        logit += _largest(arrays["bias"].astype(jnp.float32))
    logsumexp = jnp.minimum(logit, call.options.loss.soft_cap or math.inf) + math.log(2**31)
    factors: dict[str, Any] = {"dloss": 1, "dlogsumexp": 1, "dsquare": 2 * logsumexp}
    bound = sum(_largest(arrays[name]) * factors[name] for name in WEIGHTS if name in arrays)
    return lax.stop_gradient(float(half.max) / 2 / jnp.maximum(bound, 2.0**-100))


def _largest(array: Array) -> Array:
    return jnp.abs(array).max(initial=0, where=jnp.isfinite(array))


def _chunks(tokens: Any, most: int) -> tuple[Any, Any]:
    """Their number and their size. They are as even as whole tiles allow."""
    count = -(-tokens // most)
    if is_symbolic_dim(tokens):
        return count, jax.core.min_dim(tokens, most)
    return count, min(-(-tokens // (count * _TILE)) * _TILE, most, tokens)


def _loop(step: Callable[[Arrays], Arrays], arrays: Arrays, most: int, platform: str) -> Arrays:
    """Joins the results of `step` for each chunk: those of `SHARED` by their sum."""
    tokens = arrays["labels"].shape[0]
    count, size = _chunks(tokens, most)
    if not is_symbolic_dim(count) and count == 1:
        return step(arrays)

    def chunk_at(start: Any) -> Arrays:
        return {
            name: array if name in SHARED else lax.dynamic_slice_in_dim(array, start, size)
            for name, array in arrays.items()
        }

    # The last chunk overlaps the one before it, and gives their common tokens no weight. It runs
    # first, so that the other overwrites their results.
    def body(index: Array, results: Arrays) -> Arrays:
        own = (jnp.asarray(count, index.dtype) - 1 - index) * size
        start = jnp.minimum(own, tokens - size)
        chunk, is_own = chunk_at(start), lax.iota(index.dtype, size) >= own - start
        chunk |= {name: jnp.where(is_own, chunk[name], 0) for name in WEIGHTS if name in chunk}
        return {
            name: results[name] + found
            if name in SHARED
            else lax.dynamic_update_slice_in_dim(results[name], found, start, 0)
            for name, found in step(chunk).items()
        }

    zeros = {
        name: jnp.zeros_like(
            arrays["labels"],
            like.dtype,
            like.shape if name in SHARED else (tokens, *like.shape[1:]),
        )
        for name, like in jax.eval_shape(lambda: step(chunk_at(0))).items()
    }
    if platform == "cpu":
        return lax.fori_loop(0, count, body, zeros)
    # Outside the loop, XLA drops the zeros, which cost a GPU's few chunks 1.5%. The barrier keeps
    # it from holding two chunks' logits at once.
    results, arrays = lax.optimization_barrier((body(jnp.int32(0), zeros), arrays))
    return lax.fori_loop(jnp.int32(1), jnp.asarray(count, jnp.int32), body, results)
