"""The public function of the pass."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from .._ops import arguments as check
from .._ops.arguments import Implementation

P = ParamSpec("P")
T = TypeVar("T")


def fuse(
    fn: Callable[P, T], *, dropout: bool = False, implementation: Implementation = None
) -> Callable[P, T]:
    """`fn`, with its norms, softmaxes and cross-entropies on kernels, however they are written.

    Apply it inside `grad`, and `jit` outside: `jax.jit(jax.grad(jaxnorm.fuse(loss)))`. The result
    has `fn`'s types, shardings, derivatives, state and effects. Only rounding differs. What is not
    recognised stays as it is, and `explain` shows what became of each site.

    Args:
        fn: Any function that `jax.jit` could trace. Its arguments need not be arrays.
        dropout: Whether to replace dropout too, whose masks are then those of `dropout_mask`.
        implementation: None leaves a site as written where XLA is known to be faster. "native"
            replaces every site by a kernel, and "xla" by jaxnorm's plain definition.

    Examples:
        >>> def norm(x, residual):
        ...     x = x + residual
        ...     return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)
        >>> fused = jaxnorm.fuse(norm, implementation="native")
        >>> [row.op for row in jaxnorm.explain(fused, jnp.ones((4, 8)), jnp.ones((4, 8)))]
        ['add_rms_norm']
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}")
    dropout = check.flag("dropout", dropout)
    check.chosen_implementation(implementation)

    @functools.wraps(fn, updated=())
    def fused(*args: P.args, **kwargs: P.kwargs) -> T:
        # Not at the top: the pass needs jax.extend, which would double jaxnorm's import time.
        from .replay import rewrite
        from .tracing import call_through

        chosen = check.chosen_implementation(implementation)
        run = functools.partial(rewrite, dropout=dropout, implementation=chosen)
        return call_through(run, fn, args, kwargs)

    return fused
